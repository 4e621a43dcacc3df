//! Installs what is missing, and nothing else.

mod apt;
mod cluster;
mod conda;
mod debs;
mod kernels;

use std::{
    env, fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
pub use cluster::tools_variable;
pub use kernels::{foreign_programs, kernel};

use crate::{
    build::target_directory,
    shell::{Run, as_root, cargo, find},
};

/// This version links with rustc's own LLVM. Later ones need one from the system.
const BPF_LINKER: &str = "0.10.3";

/// The programs that the namespace lab runs, each with its Debian package.
pub const LAB_PROGRAMS: [(&str, &str); 9] = [
    ("ip", "iproute2"),
    ("tc", "iproute2"),
    ("ss", "iproute2"),
    ("prlimit", "util-linux"),
    ("unshare", "util-linux"),
    ("nft", "nftables"),
    ("ethtool", "ethtool"),
    ("bpftool", "bpftool"),
    ("conntrack", "conntrack"),
];

/// What announces a floating address by BGP. No scenario in a VM needs it.
const ROUTING_DAEMON: [(&str, &str); 1] = [("bird", "bird2")];

/// What the benchmarks compare Outfall with, and their clients.
const PEERS: [(&str, &str); 4] = [
    ("iptables", "iptables"),
    ("haproxy", "haproxy"),
    ("openssl", "openssl"),
    ("pgbench", "postgresql"),
];

pub fn everything() -> Result<()> {
    compilers()?;
    linters()?;
    all_labs()
}

pub fn linters() -> Result<()> {
    component("rustfmt", "fmt")?;
    component("clippy", "clippy")
}

pub fn all_labs() -> Result<()> {
    // In one go, since each run of apt takes a while to begin.
    system_packages(
        &[
            &LAB_PROGRAMS[..],
            &ROUTING_DAEMON,
            &PEERS,
            &cluster::SYSTEM_PROGRAMS,
        ]
        .concat(),
    )?;
    cluster::cluster_lab()
}

/// What a build of `outfall` needs.
pub fn compilers() -> Result<()> {
    rust_src()?;
    bpf_linker()
}

pub fn benchmark() -> Result<()> {
    lab()?;
    system_packages(&PEERS)
}

/// The peer of `bench --failover`, which no test needs.
pub fn failover_peer() -> Result<()> {
    system_packages(&[("keepalived", "keepalived"), ("conntrackd", "conntrackd")])
}

pub fn lab() -> Result<()> {
    system_packages(&LAB_PROGRAMS)
}

/// Where all that is fetched for this user goes.
fn cache() -> Result<PathBuf> {
    let home = env::home_dir().context("there is no home directory; set HOME")?;
    Ok(std::path::absolute(home)?.join(".cache/outfall"))
}

fn rustc(arguments: &[&str]) -> Result<String> {
    Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(arguments)
        .read()
}

fn rustup_add(component: &str) -> Result<()> {
    Command::new("rustup")
        .args(["component", "add", component])
        .read()
        .map(drop)
}

fn component(name: &str, subcommand: &str) -> Result<()> {
    if cargo(subcommand).arg("--version").read().is_ok() {
        return Ok(());
    }
    eprintln!("Installing {name} with rustup.");
    rustup_add(name).with_context(|| format!("{name} is missing; install it for this toolchain"))
}

/// The source of `core`, which has to be compiled for the BPF target.
fn rust_src() -> Result<()> {
    const PLACE: &str = "lib/rustlib/src/rust";
    let home = PathBuf::from(rustc(&["--print", "sysroot"])?).join(PLACE);
    let is_there = || home.join("library/core/Cargo.toml").is_file();
    if is_there() {
        return Ok(());
    }
    eprintln!("Installing rust-src with rustup.");
    // rustup also succeeds when only its own records have the component.
    if let Err(refusal) = rustup_add("rust-src") {
        eprintln!("{refusal}");
    }
    if is_there() {
        return Ok(());
    }
    let banner = rustc(&["--version"])?;
    let version = banner
        .split(' ')
        .nth(1)
        .context("rustc printed no version")?;
    eprintln!("Installing rust-src {version} from conda-forge.");
    let download = target_directory().join("rust-src");
    if download.exists() {
        fs::remove_dir_all(&download)?;
    }
    let fetch = || {
        let package = format!("rust-src={version}");
        conda::install_into(&download)?
            .args(["--no-deps", &package])
            .run()
    };
    fetch().with_context(|| {
        format!(
            "rust-src is missing; put the source of this toolchain's standard library in {}",
            home.display()
        )
    })?;
    copy_tree(&download.join(PLACE), &home)?;
    Ok(fs::remove_dir_all(download)?)
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    let mut copy = match fs::create_dir_all(to) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let purpose = "to write to the toolchain's directory";
            as_root("mkdir", purpose)?.arg("-p").arg(to).run()?;
            as_root("cp", purpose)?
        }
        made => made.map(|()| Command::new("cp"))?,
    };
    copy.arg("-RLT").args([from, to]).run()
}

fn bpf_linker() -> Result<()> {
    let wanted = format!("bpf-linker {BPF_LINKER}");
    let installed = || Command::new("bpf-linker").arg("--version").read().ok();
    match installed() {
        Some(found) if found == wanted => return Ok(()),
        Some(found) => eprintln!("Installing {wanted} with cargo, in place of {found}."),
        None => eprintln!("Installing {wanted} with cargo."),
    }
    cargo("install --locked bpf-linker --version")
        .arg(BPF_LINKER)
        // LLVM does all of its work, so optimising it would only take time.
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
        .run()?;
    ensure!(
        installed() == Some(wanted),
        "bpf-linker is installed but PATH does not lead to it; put cargo's bin directory first"
    );
    Ok(())
}

pub fn system_packages(programs: &[(&str, &str)]) -> Result<()> {
    let (missing, mut packages): (Vec<_>, Vec<_>) = programs
        .iter()
        .copied()
        .filter(|(program, _)| find(program).is_none())
        .unzip();
    packages.sort_unstable();
    packages.dedup();
    if packages.is_empty() {
        return Ok(());
    }
    if find("apt-get").is_none() {
        bail!(
            "these programs are missing: {}. Install them with this system's package manager; \
             Debian has them in: {}",
            missing.join(", "),
            packages.join(", ")
        );
    }
    apt::install(&packages)
}
