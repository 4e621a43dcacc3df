//! What the cluster lab runs: Kubernetes, Helm and Prometheus from conda-forge, the rest by apt.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use super::{apt, cache, conda};
use crate::shell::{Run, find};

/// Each program with its Debian package.
pub const SYSTEM_PROGRAMS: [(&str, &str); 12] = [
    ("socat", "socat"),
    ("curl", "curl"),
    ("ping", "iputils-ping"),
    ("containerd", "containerd"),
    ("ctr", "containerd"),
    ("runc", "runc"),
    ("/usr/lib/cni/ptp", "containernetworking-plugins"),
    ("iptables", "iptables"),
    ("openssl", "openssl"),
    ("nsenter", "util-linux"),
    ("busybox", "busybox-static"),
    ("promtool", "prometheus"),
];

/// Each program with its conda-forge package.
const CONDA_PROGRAMS: [(&str, &str); 10] = [
    ("kube-apiserver", "kubernetes-server=1.34"),
    ("kube-controller-manager", "kubernetes-server=1.34"),
    ("kube-scheduler", "kubernetes-server=1.34"),
    ("kubelet", "kubernetes-node=1.34"),
    ("kube-proxy", "kubernetes-node=1.34"),
    ("kubectl", "kubernetes-client=1.34"),
    ("helm", "kubernetes-helm"),
    ("etcd", "etcd"),
    ("coredns", "coredns"),
    // Debian's is built without Kubernetes discovery, and this one comes without promtool.
    ("prometheus", "prometheus"),
];

/// The directory that holds the programs from conda-forge.
fn tools_directory() -> Result<PathBuf> {
    match env::var_os("OUTFALL_TOOLS") {
        Some(chosen) => Ok(std::path::absolute(chosen)?),
        None => Ok(cache()?.join("tools/bin")),
    }
}

/// An argument for `env` that tells a lab of that directory. Under sudo its home would be root's.
pub fn tools_variable() -> Result<OsString> {
    let mut variable = OsString::from("OUTFALL_TOOLS=");
    variable.push(tools_directory()?);
    Ok(variable)
}

/// All but [`SYSTEM_PROGRAMS`].
pub fn cluster_lab() -> Result<()> {
    static_busybox()?;
    kubernetes(&tools_directory()?)
}

/// The lab's image holds busybox and no libraries. `ldd` succeeds only for a program that needs some.
pub fn static_busybox() -> Result<()> {
    let busybox = find("busybox").context("busybox is missing")?;
    if Command::new("ldd").arg(&busybox).read().is_err() {
        return Ok(());
    }
    ensure!(
        find("apt-get").is_some(),
        "{} is linked dynamically; put a static busybox before it on PATH",
        busybox.display()
    );
    apt::install(&["busybox-static"])
}

fn kubernetes(directory: &Path) -> Result<()> {
    let missing = || -> (Vec<_>, Vec<_>) {
        let all = CONDA_PROGRAMS.into_iter();
        all.filter(|(program, _)| !directory.join(program).is_file())
            .unzip()
    };
    let (programs, mut packages) = missing();
    packages.dedup();
    if packages.is_empty() {
        return Ok(());
    }
    let lack = format!("{} lacks {}", directory.display(), programs.join(", "));
    let prefix = directory.parent().filter(|_| directory.ends_with("bin"));
    let prefix = prefix
        .with_context(|| format!("{lack}, and conda installs only to a directory named bin"))?;
    // `create` may clear what it finds, and OUTFALL_TOOLS could be /usr/local/bin.
    ensure!(
        conda::is_environment(prefix) || !prefix.exists(),
        "{lack}. Add them, or set OUTFALL_TOOLS to NEW-DIRECTORY/bin to have them installed"
    );

    eprintln!(
        "Installing {} from conda-forge in {}.",
        packages.join(", "),
        prefix.display()
    );
    conda::install_into(prefix)?.args(packages).run()?;
    let (programs, _) = missing();
    ensure!(
        programs.is_empty(),
        "conda-forge's packages did not bring {}",
        programs.join(", ")
    );
    Ok(())
}
