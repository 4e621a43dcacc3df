//! Formatting, lints and tests.

use std::{
    env,
    ffi::OsString,
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use crate::{
    build::{Profile, target_directory},
    dist::{self, Arch},
    next_version, released, setup,
    shell::{Run, as_root, cargo, is_root},
    vm::{self, Kernel},
};

/// The test targets that make network namespaces or load eBPF programs.
const NEED_ROOT: [&str; 2] = ["lab", "cluster"];

#[derive(clap::Args)]
pub struct Options {
    /// Add the long runs and the controls, and the datapath's scenarios on each older kernel
    #[arg(long)]
    full: bool,
    /// Run only the datapath's scenarios, on this kernel in a VM
    #[arg(long, value_name = "VERSION")]
    kernel: Option<Kernel>,
    /// End a VM that still runs after this long
    #[arg(long, value_name = "MINUTES", default_value_t = 60)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    vm_limit: u16,
    /// Test the release profile, which takes twice as long to compile
    #[arg(long)]
    release: bool,
    /// Leave out the tests whose names contain this; repeatable
    #[arg(long, value_name = "TEXT")]
    skip: Vec<String>,
    /// Run only the tests whose names contain this
    filter: Option<String>,
}

impl Options {
    fn profile(&self) -> Profile {
        Profile { dev: !self.release }
    }
}

pub fn all(options: &Options) -> Result<()> {
    if let Some(kernel) = options.kernel {
        setup::compilers()?;
        return in_vm(kernel, options);
    }
    on_this_machine(options)?;
    if options.full {
        for kernel in Kernel::ALL {
            in_vm(kernel, options)?;
        }
    }
    Ok(())
}

fn in_vm(kernel: Kernel, options: &Options) -> Result<()> {
    let choice = vm::Choice {
        filter: options.filter.as_deref(),
        skip: &options.skip,
        long_runs: options.full && options.kernel.is_some(),
        may_be_empty: options.kernel.is_none(),
        limit: Duration::from_secs(60 * u64::from(options.vm_limit)),
    };
    let title = format!("Datapath on Linux {}", kernel.series());
    timed(&title, || vm::test(kernel, options.profile(), &choice))
}

fn on_this_machine(options: &Options) -> Result<()> {
    let profile = options.profile();
    // Made first: a build may replace this program's file, and then its path is lost.
    let tests = tests(options)?;
    setup::everything()?;
    step("Formatting", cargo("fmt --all --check"))?;
    step("Types", profile.cargo("check --all-targets"))?;
    step("Lints", strict(profile.cargo("clippy --all-targets")))?;
    step("Lints of the eBPF programs", strict(ebpf_clippy()))?;
    timed("Image and chart", || dist::make(profile, Arch::HOST))?;
    // With the tests in the same build, the binary shares their compiled dependencies.
    step("Build", profile.cargo("build --bins --tests"))?;
    timed("A version with another layout", || {
        next_version::build(profile)
    })?;
    timed("The last release", || released::build(profile))?;
    step("Tests", tests)
}

fn step(title: &str, mut command: Command) -> Result<()> {
    timed(title, || command.run())
}

fn timed(title: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    eprintln!("==> {title}");
    let start = Instant::now();
    work()?;
    eprintln!("    passed in {:.0?}", start.elapsed());
    Ok(())
}

fn strict(mut clippy: Command) -> Command {
    clippy.args(["--", "-D", "warnings"]);
    clippy
}

fn ebpf_clippy() -> Command {
    let mut command =
        cargo("clippy -p proxy-ebpf --target bpfel-unknown-none -Zbuild-std=core --profile ebpf");
    let flags = format!(
        "--cfg=bpf_target_arch=\"{}\"\x1f-Ctarget-cpu=v3\x1f-Clink-arg=--btf",
        env::consts::ARCH
    );
    command
        .arg("--target-dir")
        .arg(target_directory().join("ebpf"))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags);
    command
}

fn tests(options: &Options) -> Result<Command> {
    let mut command = options.profile().cargo("test --no-fail-fast");
    // Under sudo, the home directory would be root's.
    command.env("OUTFALL_TOOLS", setup::tools_directory()?);
    if !is_root() {
        let xtask = env::current_exe()?;
        command.arg(format!(
            "--config=target.'cfg(unix)'.runner=[{xtask:?}, 'run-test', '--']"
        ));
    }
    command
        .arg("--")
        .args(&options.filter)
        .args(options.skip.iter().map(|text| format!("--skip={text}")))
        .args(options.full.then_some("--include-ignored"));
    Ok(command)
}

/// Becomes one test binary, as root if it is one that needs that.
pub fn run_binary(binary: &Path, arguments: &[OsString]) -> Result<()> {
    let mut command = if needs_root(binary) {
        as_root(binary, "to make network namespaces and load eBPF programs")?
    } else {
        Command::new(binary)
    };
    Err(command.args(arguments).exec()).with_context(|| format!("cannot run {}", binary.display()))
}

/// Cargo names a test binary `TARGET-HASH`.
fn needs_root(binary: &Path) -> bool {
    let name = binary.file_name().unwrap_or_default().to_string_lossy();
    name.rsplit_once('-')
        .is_some_and(|(target, _)| NEED_ROOT.contains(&target))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_listed_test_targets_get_root() {
        assert!(needs_root(Path::new("target/release/deps/lab-c70d5169")));
        assert!(needs_root(Path::new("target/debug/deps/cluster-c70d5169")));
        assert!(!needs_root(Path::new("lab-1/deps/proxy_common-c70d5169")));
        assert!(!needs_root(Path::new("target/release/deps/label-c70d5169")));
    }
}
