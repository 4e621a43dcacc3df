//! How cargo compiles `proxy-ebpf`, both for the build script and for xtask's lints.

use std::{path::Path, process::Command};

pub const TARGET: &str = "bpfel-unknown-none";

/// Completes a `cargo build` or `cargo clippy`. `arch` is the processor of the kernel that will run
/// the programs.
pub fn configure(cargo: &mut Command, arch: &str, target_dir: &Path) {
    let flags = [
        &format!("--cfg=bpf_target_arch=\"{arch}\""),
        "-Ctarget-cpu=v3",
        "-Clink-arg=--btf",
        // Without this, small copies become calls that loop over bytes.
        "-Clink-arg=--disable-expand-memcpy-in-order",
    ];
    cargo
        // Lets a stable compiler build `core` for a target that has no prebuilt one.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .args(["--package=proxy-ebpf", "--profile=ebpf", "-Zbuild-std=core"])
        .args(["--target", TARGET, "--target-dir"])
        .arg(target_dir);
}
