//! What the cluster lab runs: Kubernetes, Helm and Prometheus from conda-forge, the rest by apt.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use super::apt;
use crate::shell::{Run, find};

/// Each program with its Debian package.
pub const SYSTEM_PROGRAMS: [(&str, &str); 13] = [
    ("socat", "socat"),
    ("curl", "curl"),
    ("ping", "iputils-ping"),
    ("containerd", "containerd"),
    ("ctr", "containerd"),
    ("runc", "runc"),
    ("/usr/lib/cni/ptp", "containernetworking-plugins"),
    ("iptables", "iptables"),
    ("conntrack", "conntrack"),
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
pub fn tools_directory() -> Result<PathBuf> {
    let chosen = env::var_os("OUTFALL_TOOLS").map(PathBuf::from);
    let directory = chosen
        .or_else(|| Some(env::home_dir()?.join(".cache/outfall/tools/bin")))
        .context("there is no home directory; set OUTFALL_TOOLS")?;
    Ok(std::path::absolute(directory)?)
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
    let installer = ["micromamba", "mamba", "conda"].into_iter().find_map(find);
    let installer = installer.with_context(|| {
        format!(
            "{lack}. Put micromamba, mamba or conda on PATH to have them installed from \
             conda-forge, or set OUTFALL_TOOLS to a directory that has them"
        )
    })?;
    let prefix = directory.parent().filter(|_| directory.ends_with("bin"));
    let prefix = prefix
        .with_context(|| format!("{lack}, and conda installs only to a directory named bin"))?;
    let is_environment = prefix.join("conda-meta").is_dir();
    // `create` may clear what it finds, and OUTFALL_TOOLS could be /usr/local/bin.
    ensure!(
        is_environment || !prefix.exists(),
        "{lack}. Add them, or set OUTFALL_TOOLS to NEW-DIRECTORY/bin to have them installed"
    );

    eprintln!(
        "Installing {} from conda-forge in {}.",
        packages.join(", "),
        prefix.display()
    );
    Command::new(installer)
        .arg(if is_environment { "install" } else { "create" })
        .args("--yes --quiet --override-channels --channel conda-forge --prefix".split(' '))
        .arg(prefix)
        .args(packages)
        .run()?;
    let (programs, _) = missing();
    ensure!(
        programs.is_empty(),
        "conda-forge's packages did not bring {}",
        programs.join(", ")
    );
    Ok(())
}
