//! Formatting, lints and tests.
//!
//! Scenarios spend most of their time waiting, but they fail if they are kept from the processor.
//! So the suites run one after another, each with several scenarios at once. The work that has no
//! deadline runs beside them in the time left idle: the builds of other versions, the lints and the
//! emulated VMs.

#[path = "../../../proxy-userspace/bpf_target.rs"]
mod bpf_target;
mod report;
mod suites;

use std::{env, process::Command, thread, time::Duration};

use anyhow::Result;
use report::Report;
use suites::TestBinary;

use crate::{
    arch::Arch,
    build::{Profile, target_directory},
    dist, setup,
    shell::{Priority, Run, as_root, cargo, timed},
    vm::{self, Kernel},
};

#[derive(clap::Args)]
pub struct Options {
    /// Add the long runs and the controls, and the datapath's scenarios on each older kernel
    #[arg(long)]
    full: bool,
    /// Run only the datapath's scenarios, on this kernel in a VM
    #[arg(long, value_name = "VERSION")]
    kernel: Option<Kernel>,
    /// End a VM that still runs after this long
    #[arg(long, value_name = "MINUTES", default_value_t = 180)]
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

    fn kernels(&self) -> &'static [Kernel] {
        if self.full { &Kernel::ALL } else { &[] }
    }

    /// A test binary's arguments for the tests that were asked for.
    fn selection(&self) -> Vec<String> {
        let skips = self.skip.iter().map(|text| format!("--skip={text}"));
        skips
            .chain(self.filter.clone())
            .chain(self.full.then(|| "--include-ignored".into()))
            .collect()
    }
}

pub fn all(options: &Options) -> Result<()> {
    let report = Report::new()?;
    match options.kernel {
        Some(kernel) => {
            setup::compilers()?;
            let binaries = suites::build(options.profile(), "--test lab")?;
            report.step(&title(kernel), |output| {
                in_vm(kernel, options, &binaries, Priority::Normal, output)
            });
        }
        None => run(options, &prepare(options)?, &report),
    }
    report.finish()
}

/// Installs the labs' programs while it compiles. Returns the test binaries.
fn prepare(options: &Options) -> Result<Vec<TestBinary>> {
    // Now, since a prompt for the password would be lost among the compiler's lines.
    as_root("true", "to install packages and to run the labs")?.run()?;
    thread::scope(|scope| {
        let downloads = scope.spawn(|| {
            setup::all_labs()?;
            let mut kernels = options.kernels().iter();
            kernels.try_for_each(|kernel| setup::kernel(kernel.series(), Arch::HOST).map(drop))
        });
        let binaries = compile(options.profile());
        downloads.join().expect("set-up does not panic")?;
        binaries
    })
}

fn compile(profile: Profile) -> Result<Vec<TestBinary>> {
    setup::linters()?;
    timed("Formatting", || cargo("fmt --all --check").run())?;
    setup::compilers()?;
    // First, since this build has the most to do side by side.
    timed("Build", || profile.cargo("build --bins --tests").run())?;
    timed("Image and chart", || dist::make(profile, &[Arch::HOST]))?;
    // This puts the dynamically linked `outfall` back in place of the image's.
    suites::build(profile, "--tests")
}

fn run(options: &Options, binaries: &[TestBinary], report: &Report) {
    // Under KVM a guest's clock is real, so its scenarios cannot wait for idle time.
    let (beside, afterwards) = match vm::has_kvm() {
        true => (&[][..], options.kernels()),
        false => (options.kernels(), &[][..]),
    };
    thread::scope(|scope| {
        for &kernel in beside {
            scope.spawn(move || {
                report.background_step(&title(kernel), |output| {
                    in_vm(kernel, options, binaries, Priority::Idle, output)
                });
            });
        }
        // Only the labs need the other versions.
        let builds = scope.spawn(|| when_idle(other_versions(options), report));
        suites::run_unprivileged(binaries, &options.selection(), report);
        builds.join().expect("no step panics");
        scope.spawn(|| when_idle(checks(options), report));
        suites::run_labs(binaries, &options.selection(), report);
    });
    for &kernel in afterwards {
        report.step(&title(kernel), |output| {
            in_vm(kernel, options, binaries, Priority::Normal, output)
        });
    }
}

fn when_idle(steps: impl IntoIterator<Item = (&'static str, Command)>, report: &Report) {
    for (title, command) in steps {
        let mut command = Priority::Idle.apply(&command);
        report.background_step(title, |output| command.follow(output));
    }
}

/// The builds that the scenarios of upgrades start from or go to.
fn other_versions(options: &Options) -> [(&'static str, Command); 2] {
    let dev = if options.release { "" } else { "--dev" };
    let xtask = |task| cargo(&format!("xtask {task} {dev}"));
    [
        ("A version with another layout", xtask("next-version")),
        ("The last release", xtask("released")),
    ]
}

/// What cargo checks without changing a binary that a scenario runs.
fn checks(options: &Options) -> [(&'static str, Command); 4] {
    let profile = options.profile();
    let mut examples = profile.cargo("test --doc --no-fail-fast --");
    examples.args(options.selection());
    [
        // The lints check the tests' types too.
        ("Types", profile.cargo("check")),
        ("Lints", strict(profile.cargo("clippy --all-targets"))),
        ("Lints of the eBPF programs", strict(ebpf_clippy())),
        ("Examples in comments", examples),
    ]
}

fn strict(mut clippy: Command) -> Command {
    clippy.args(["--", "-D", "warnings"]);
    clippy
}

fn ebpf_clippy() -> Command {
    let (mut command, target_dir) = (cargo("clippy"), target_directory().join("ebpf"));
    bpf_target::configure(&mut command, env::consts::ARCH, &target_dir);
    command
}

fn title(kernel: Kernel) -> String {
    format!("Linux {}", kernel.series())
}

fn in_vm(
    kernel: Kernel,
    options: &Options,
    binaries: &[TestBinary],
    priority: Priority,
    output: &mut dyn FnMut(&str),
) -> Result<()> {
    let choice = vm::Choice {
        filter: options.filter.as_deref(),
        skip: &options.skip,
        long_runs: options.full && options.kernel.is_some(),
        may_be_empty: options.kernel.is_none(),
        limit: Duration::from_secs(60 * u64::from(options.vm_limit)),
        priority,
    };
    let outfall = options.profile().binary("outfall");
    vm::test(kernel, &outfall, suites::lab(binaries)?, &choice, output)
}
