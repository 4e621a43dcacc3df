//! `cargo xtask`: sets a machine up, builds, and runs the demo and the tests.

mod arch;
mod build;
mod dist;
mod next_version;
mod released;
mod setup;
mod shell;
mod test;
mod vm;

use std::{ffi::OsString, path::PathBuf};

use anyhow::Result;
use clap::Parser;

use crate::{
    build::Profile,
    shell::{Run, as_root},
};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install the tools that are missing
    Setup,
    /// Build target/release/outfall
    Build(Profile),
    /// Fill target/dist with static binaries, the image and the chart
    Dist(dist::Options),
    /// Roll two proxies under load, and show a connection that outlives its proxy (needs root)
    Demo,
    /// Measure Outfall beside nftables, iptables and HAProxy (needs root)
    Bench {
        #[command(flatten)]
        profile: Profile,
        /// --quick, --runs N, --only ROW, --family 4|6, --rounds N, --hold SECONDS (a load to profile),
        /// --against BINARY (race another build), --json, --plot FILE; or --overload, --drain, --api,
        /// --tunnel or --failover [PART] (that benchmark instead)
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run seeded faults under mixed traffic, and account for every byte (needs root)
    Soak {
        #[command(flatten)]
        profile: Profile,
        /// How long the faults go on
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
        minutes: u16,
        /// Repeats an earlier run's faults [default: a new one]
        #[arg(long)]
        seed: Option<u64>,
        /// Print JSON in place of tables
        #[arg(long)]
        json: bool,
    },
    /// Check formatting and lints, and run the tests (needs root)
    Test(test::Options),
    /// Write the pages of docs/reference that follow from the code and the chart
    Reference,
    /// Build outfall-next, which the tests of upgrades need: this source with another map layout
    NextVersion(Profile),
    /// Build outfall-released, which the tests of upgrades need: the last release
    Released(Profile),
    /// Have a binary load its eBPF programs and forward on another kernel, in a VM
    Verify {
        #[arg(long, value_name = "VERSION")]
        kernel: vm::Kernel,
        /// An `outfall` for amd64 or arm64
        binary: PathBuf,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Setup => {
            setup::everything()?;
            eprintln!("All tools are in place.");
            Ok(())
        }
        Task::Build(profile) => {
            setup::compilers()?;
            profile.build_binaries()?;
            eprintln!("Built {}", profile.binary("outfall").display());
            Ok(())
        }
        Task::Dist(options) => dist::run(&options),
        Task::Demo => {
            // The kernel forwards, so the profile that compiles soonest will do.
            let profile = Profile { dev: true };
            setup::compilers()?;
            setup::lab()?;
            profile.build_binaries()?;
            as_root(profile.binary("outfall-demo"), "to make network namespaces")?.run()
        }
        Task::Bench { profile, arguments } => {
            setup::compilers()?;
            setup::benchmark()?;
            if arguments.iter().any(|argument| argument == "--api") {
                setup::everything()?;
            }
            let is_failover =
                |argument: &OsString| argument.to_string_lossy().starts_with("--failover");
            if arguments.iter().any(is_failover) {
                setup::failover_peer()?;
            }
            profile.build_binaries()?;
            as_root("env", "to make network namespaces")?
                .arg(setup::tools_variable()?)
                .arg(profile.binary("outfall-bench"))
                .args(arguments)
                .run()
        }
        Task::Soak {
            profile,
            minutes,
            seed,
            json,
        } => {
            setup::compilers()?;
            setup::lab()?;
            profile.build_binaries()?;
            next_version::build(profile)?;
            as_root(profile.binary("outfall-soak"), "to make network namespaces")?
                .arg(format!("--minutes={minutes}"))
                .args(seed.map(|seed| format!("--seed={seed}")))
                .args(json.then_some("--json"))
                .run()
        }
        Task::Test(options) => test::all(&options),
        Task::Reference => {
            setup::compilers()?;
            let mut tests = shell::cargo("test --lib -- cli::reference::");
            tests.env("OUTFALL_WRITE_REFERENCE", "1").run()
        }
        Task::NextVersion(profile) => next_version::build(profile),
        Task::Released(profile) => released::build(profile),
        Task::Verify { kernel, binary } => vm::verify(kernel, &binary),
    }
}
