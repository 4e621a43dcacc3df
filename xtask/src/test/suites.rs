//! The test binaries, and how many tests of each run at once.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result};
use serde_json::Value;

use super::Report;
use crate::{
    build::Profile,
    setup,
    shell::{Run, as_root},
};

/// The test targets that make network namespaces or load eBPF programs, in the order that they run.
const LABS: [&str; 2] = ["lab", "cluster"];
/// In a scenario's name, this asks for a machine with no other scenario on it.
const SERIAL: &str = "serial_";
/// A cluster takes over 1 GB of memory.
const MOST_THREADS: usize = 8;

pub struct TestBinary {
    /// The name of its cargo target.
    name: String,
    path: PathBuf,
    /// The directory of its package, in which cargo would run it.
    package: PathBuf,
}

/// Builds the programs, and the tests of these targets.
pub fn build(profile: Profile, targets: &str) -> Result<Vec<TestBinary>> {
    let arguments = format!("build --bins {targets} --message-format json-render-diagnostics");
    let messages = profile.cargo(&arguments).stderr(Stdio::inherit()).read()?;
    let mut binaries: Vec<_> = messages.lines().filter_map(TestBinary::parse).collect();
    binaries.sort_by_key(|binary| (binary.lab_index(), binary.path.clone()));
    Ok(binaries)
}

/// The namespace lab's binary.
pub fn lab(binaries: &[TestBinary]) -> Result<&Path> {
    let lab = binaries.iter().find(|binary| binary.name == "lab");
    Ok(&lab.context("cargo built no test binary named lab")?.path)
}

/// Runs the tests that `selection` picks outside the labs.
pub fn run_unprivileged(binaries: &[TestBinary], selection: &[String], report: &Report) {
    for binary in binaries.iter().filter(|binary| !binary.is_lab()) {
        report.step(&format!("Tests of {}", binary.name), |output| {
            binary.command()?.args(selection).follow(output)
        });
    }
}

/// Runs the scenarios that `selection` picks. The serial ones come last, when the machine is quietest.
pub fn run_labs(binaries: &[TestBinary], selection: &[String], report: &Report) {
    let labs = binaries.iter().filter(|binary| binary.is_lab());
    for binary in labs.clone() {
        report.step(&format!("Tests of {}", binary.name), |output| {
            let mut command = binary.command()?;
            command.args([
                "--skip",
                SERIAL,
                "--test-threads",
                &scenarios_at_once(binary),
            ]);
            command.args(selection).follow(output)
        });
    }
    for binary in labs {
        report.step(&format!("Serial tests of {}", binary.name), |output| {
            let mut list = Command::new(&binary.path);
            let listing = list.arg("--list").args(selection).read()?;
            let names = serial_tests(&listing);
            // With no name, it would run everything.
            if names.is_empty() {
                return Ok(());
            }
            let mut command = binary.command()?;
            command.args(["--test-threads=1", "--exact"]).args(names);
            let flags = selection.iter().filter(|word| word.starts_with("--"));
            command.args(flags).follow(output)
        });
    }
}

/// Two for each core, since a scenario waits for about half of its time. Clusters get three for two
/// cores, because with no processor to spare kubelet's probes time out.
fn scenarios_at_once(lab: &TestBinary) -> String {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let scenarios = match &*lab.name {
        "cluster" => cores + cores / 2,
        _ => 2 * cores,
    };
    env::var("RUST_TEST_THREADS").unwrap_or(scenarios.min(MOST_THREADS).to_string())
}

/// Of the names in a test binary's `--list`.
fn serial_tests(listing: &str) -> Vec<&str> {
    let lines = listing.lines();
    let names = lines.filter_map(|line| line.strip_suffix(": test"));
    names.filter(|name| name.contains(SERIAL)).collect()
}

impl TestBinary {
    /// `None` for a message of cargo's that tells of anything else.
    fn parse(message: &str) -> Option<Self> {
        let message: Value = serde_json::from_str(message).ok()?;
        let binary = Self {
            name: message["target"]["name"].as_str()?.to_owned(),
            path: message["executable"].as_str()?.into(),
            package: Path::new(message["manifest_path"].as_str()?)
                .parent()?
                .into(),
        };
        (message["profile"]["test"] == true).then_some(binary)
    }

    fn lab_index(&self) -> Option<usize> {
        LABS.iter().position(|name| *name == self.name)
    }

    fn is_lab(&self) -> bool {
        self.lab_index().is_some()
    }

    fn command(&self) -> Result<Command> {
        let mut command = match self.lab_index() {
            Some(_) => as_root("env", "to make network namespaces and load eBPF programs")?,
            None => Command::new("env"),
        };
        command
            .arg(setup::tools_variable()?)
            .arg("OUTFALL_LAB_ANNOUNCE=1")
            .arg(&self.path)
            .current_dir(&self.package);
        Ok(command)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn built(name: &str, is_test: bool) -> Option<TestBinary> {
        let message = json!({
            "target": {"name": name},
            "profile": {"test": is_test},
            "executable": "/w/target/debug/deps/lab-c70d5169",
            "manifest_path": "/w/tests/Cargo.toml",
        });
        TestBinary::parse(&message.to_string())
    }

    #[test]
    fn programs_are_not_run_as_tests_and_only_the_labs_get_root() {
        assert!(built("outfall", false).is_none());
        let indices =
            ["lab", "cluster", "label"].map(|name| built(name, true).unwrap().lab_index());
        assert_eq!(indices, [Some(0), Some(1), None]);
    }

    #[test]
    fn the_serial_pass_has_the_tests_that_the_first_pass_skips() {
        let listing = "a::full_serial_scale: test\na::full_roll: test\n\n2 tests, 0 benchmarks";
        assert_eq!(serial_tests(listing), ["a::full_serial_scale"]);
    }
}
