//! Builds `proxy-ebpf` for the BPF target, so that the binary can embed it.

mod bpf_target;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

/// What cargo sets for this script, and must not reach a build for another target.
const INHERITED: [&str; 5] = [
    "RUSTFLAGS",
    "RUSTC_WORKSPACE_WRAPPER",
    "CARGO_BUILD_TARGET",
    "CARGO_BUILD_BUILD_DIR",
    "CARGO_INCREMENTAL",
];

fn main() -> ExitCode {
    for input in ["../proxy-ebpf", "../proxy-common", "../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => {
            eprintln!("cannot build the eBPF programs: {cause}");
            eprintln!("They need rust-src and bpf-linker, which `cargo xtask setup` installs.");
            ExitCode::FAILURE
        }
    }
}

fn build() -> Result<(), Box<dyn std::error::Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = shared_target_dir(&out);
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;

    let mut cargo = Command::new(env::var("CARGO")?);
    for name in INHERITED {
        cargo.env_remove(name);
    }
    bpf_target::configure(cargo.arg("build"), &arch, &target_dir);
    let status = cargo.status()?;
    if !status.success() {
        return Err(format!("cargo ended with {status}").into());
    }
    let built = target_dir.join(bpf_target::TARGET).join("ebpf");
    fs::copy(built.join("proxy-ebpf"), out.join("outfall.bpf.o"))?;
    fs::copy(built.join("pod-ebpf"), out.join("pod.bpf.o"))?;
    Ok(())
}

/// One directory for all profiles, so that `core` is compiled once. Cargo tags its own.
fn shared_target_dir(out: &Path) -> PathBuf {
    let root = out
        .ancestors()
        .find(|directory| directory.join("CACHEDIR.TAG").exists());
    root.unwrap_or(out).join("ebpf")
}
