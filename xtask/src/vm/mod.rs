//! The datapath on other kernels, in a VM.

mod guest;
mod suite;

use std::{path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use guest::Guest;
pub use guest::has_kvm;

use crate::{
    arch::Arch,
    setup,
    shell::{Priority, Run, find},
};

const VERIFY_LIMIT: Duration = Duration::from_secs(1200);
/// What `verify.sh` runs besides busybox, each with its Debian package.
const VERIFY_PROGRAMS: [(&str, &str); 3] = [
    ("ip", "iproute2"),
    ("ethtool", "ethtool"),
    ("socat", "socat"),
];
/// How many times longer the lab waits on an emulated processor.
const EMULATED_SLOWDOWN: u32 = 4;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kernel {
    /// The oldest that Outfall runs on; it has no TCX
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
}

impl Kernel {
    pub const ALL: [Self; 2] = [Self::Linux6_1, Self::Linux6_12];

    pub fn series(self) -> &'static str {
        match self {
            Self::Linux6_1 => "6.1",
            Self::Linux6_12 => "6.12",
        }
    }

    /// A guest for the processor of `outfall`, with these programs of these packages.
    fn guest(self, outfall: &Path, programs: &[(&str, &str)]) -> Result<Guest> {
        let arch = Arch::of_program(outfall)?;
        let kernel = setup::kernel(self.series(), arch)?;
        let guest = if arch == Arch::HOST {
            setup::system_packages(programs)?;
            let guest = Guest::new(&kernel, self.series(), arch, None)?;
            for (name, _) in programs {
                let program = find(name).with_context(|| format!("{name} is missing"))?;
                guest.add_program(&program, name)?;
            }
            guest
        } else {
            let packages = programs.iter().map(|(_, package)| *package);
            let packages = Vec::from_iter(packages.chain(["busybox-static"]));
            let root = setup::foreign_programs(&packages, arch)?;
            Guest::new(&kernel, self.series(), arch, Some(&root))?
        };
        guest.add_program(outfall, "outfall")?;
        Ok(guest)
    }
}

/// Has `outfall` load its programs on a kernel, and forward TCP and UDP in and between the families.
pub fn verify(kernel: Kernel, outfall: &Path) -> Result<()> {
    let guest = kernel.guest(outfall, &VERIFY_PROGRAMS)?;
    let script = include_str!("verify.sh");
    guest.run(script, VERIFY_LIMIT, Priority::Normal, &mut |line| {
        println!("{line}")
    })
}

/// Which scenarios to run, and how.
pub struct Choice<'a> {
    pub filter: Option<&'a str>,
    pub skip: &'a [String],
    pub long_runs: bool,
    /// The filter may be meant for other tests of the same run.
    pub may_be_empty: bool,
    pub limit: Duration,
    pub priority: Priority,
}

/// Runs the datapath's scenarios.
pub fn test(
    kernel: Kernel,
    outfall: &Path,
    lab: &Path,
    choice: &Choice,
    output: &mut dyn FnMut(&str),
) -> Result<()> {
    let listing = Command::new(lab)
        .arg("--list")
        .args(choice.skip.iter().map(|text| format!("--skip={text}")))
        .read()?;
    let (names, left_out) = suite::choose(&listing, choice.filter, kernel != Kernel::Linux6_1);
    for name in left_out {
        output(&format!(
            "test {name} ... left out, Linux {} has no TCX",
            kernel.series()
        ));
    }
    // With no name, the lab would run everything.
    if names.is_empty() {
        let news = "the filter leaves no scenario of the datapath to run";
        ensure!(choice.may_be_empty, news);
        output(news);
        return Ok(());
    }
    let guest = kernel.guest(outfall, &setup::LAB_PROGRAMS)?;
    guest.add_program(lab, "lab")?;
    let slowdown = if has_kvm() { 1 } else { EMULATED_SLOWDOWN };
    let ignored = if choice.long_runs {
        "--include-ignored"
    } else {
        ""
    };
    let script = format!(
        "export OUTFALL_LAB_ANNOUNCE=1 OUTFALL_LAB_SLOWDOWN={slowdown}
         lab --color never {ignored} --exact {}",
        names.join(" ")
    );
    guest.run(&script, choice.limit, choice.priority, output)
}
