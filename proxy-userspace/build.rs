//! Builds `proxy-ebpf` for the BPF target, so that the binary can embed it.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

const TARGET: &str = "bpfel-unknown-none";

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
    let flags = [
        &format!("--cfg=bpf_target_arch=\"{arch}\""),
        "-Ctarget-cpu=v3",
        "-Clink-arg=--btf",
        // Without this, small copies become calls that loop over bytes.
        "-Clink-arg=--disable-expand-memcpy-in-order",
    ];

    let mut cargo = Command::new(env::var("CARGO")?);
    for name in INHERITED {
        cargo.env_remove(name);
    }
    let status = cargo
        // Lets a stable compiler build `core` for a target that has no prebuilt one.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .args([
            "build",
            "--package=proxy-ebpf",
            "--profile=ebpf",
            "-Zbuild-std=core",
        ])
        .args(["--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        .status()?;
    if !status.success() {
        return Err(format!("cargo ended with {status}").into());
    }
    fs::copy(
        target_dir.join(TARGET).join("ebpf/proxy-ebpf"),
        out.join("outfall.bpf.o"),
    )?;
    Ok(())
}

/// One directory for all profiles, so that `core` is compiled once. Cargo tags its own.
fn shared_target_dir(out: &Path) -> PathBuf {
    let root = out
        .ancestors()
        .find(|directory| directory.join("CACHEDIR.TAG").exists());
    root.unwrap_or(out).join("ebpf")
}
