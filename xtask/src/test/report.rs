//! A run goes on after a failure, so what failed is collected and listed at its end.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    sync::Mutex,
    time::Instant,
};

use anyhow::{Result, ensure};

use crate::{build::target_directory, shell::timed};

pub struct Report {
    /// It has a file with the output of each step.
    logs: PathBuf,
    failures: Mutex<Vec<String>>,
    start: Instant,
}

/// A step gives each line of its output to this.
type Output<'a> = &'a mut dyn FnMut(&str);

impl Report {
    pub fn new() -> Result<Self> {
        let logs = target_directory().join("test-logs");
        fs::create_dir_all(&logs)?;
        Ok(Self {
            logs,
            failures: Mutex::default(),
            start: Instant::now(),
        })
    }

    /// Runs a step with its output in view.
    pub fn step(&self, title: &str, work: impl FnOnce(Output) -> Result<()>) {
        let outcome = timed(title, || {
            self.record(title, work, |line| println!("{line}"))
        });
        if let Err(error) = outcome {
            eprintln!("    FAILED: {error:#}");
        }
    }

    /// Runs a step beside others. Only its tests' results show as they come, and if it fails,
    /// all of its output follows in one piece.
    pub fn background_step(&self, title: &str, work: impl FnOnce(Output) -> Result<()>) {
        let (start, mut whole) = (Instant::now(), String::new());
        let outcome = self.record(title, work, |line| {
            if line.starts_with("test ") {
                println!("[{title}] {line}");
            }
            whole.extend([line, "\n"]);
        });
        match outcome {
            Ok(()) => println!("[{title}] passed in {:.0?}", start.elapsed()),
            Err(error) => println!("[{title}] FAILED:\n{whole}[{title}] {error:#}"),
        }
    }

    fn record(
        &self,
        title: &str,
        work: impl FnOnce(Output) -> Result<()>,
        mut show: impl FnMut(&str),
    ) -> Result<()> {
        let name = format!("{}.log", title.to_lowercase().replace(' ', "-"));
        let mut results = Results::default();
        let outcome = File::create(self.logs.join(name))
            .map_err(Into::into)
            .and_then(|mut log| {
                work(&mut |line| {
                    results.read(line);
                    show(line);
                    // A full disk is no reason to end the tests.
                    let _ = writeln!(log, "{line}");
                })
            });
        let mut failed = results.failed;
        if let Err(error) = &outcome
            && (failed.is_empty() || !results.is_complete)
        {
            failed.extend(error.to_string().lines().next().map(String::from));
        }
        let mut failures = self.failures.lock().expect("no step panics");
        failures.extend(failed.iter().map(|what| format!("{title}: {what}")));
        outcome
    }

    pub fn finish(self) -> Result<()> {
        let failures = self.failures.into_inner().expect("no step panics");
        let took = self.start.elapsed();
        ensure!(
            failures.is_empty(),
            "after {took:.0?}, these have failed; their output is in {}\n    {}",
            self.logs.display(),
            failures.join("\n    ")
        );
        eprintln!("All passed in {took:.0?}.");
        Ok(())
    }
}

/// What a test binary's output has said so far.
#[derive(Default)]
struct Results {
    /// With one thread, a test's name is printed at its start, and other lines can come before
    /// its result.
    latest: String,
    failed: Vec<String>,
    is_complete: bool,
}

impl Results {
    fn read(&mut self, line: &str) {
        self.is_complete |= line.starts_with("test result: ");
        let test = line.strip_prefix("test ");
        let result = match test.and_then(|test| test.split_once(" ... ")) {
            Some((name, result)) => {
                self.latest = name.to_owned();
                result
            }
            None => line,
        };
        if result == "FAILED" {
            self.failed.push(self.latest.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn each_failed_test_is_listed_and_so_is_a_step_that_ends_early() {
        let logs = std::env::temp_dir().join(format!("outfall-report-{}", std::process::id()));
        fs::create_dir(&logs).unwrap();
        let report = Report {
            logs: logs.clone(),
            failures: Mutex::default(),
            start: Instant::now(),
        };
        let fail_after = |title, lines: &str| {
            let work = |output: Output| {
                lines.lines().for_each(output);
                bail!("it has exited\nwith details")
            };
            report.record(title, work, |_| ()).unwrap_err();
        };
        fail_after(
            "whole",
            "test a ... ok\ntest b ... FAILED\ntest c ... noise\nFAILED\ntest result: FAILED.",
        );
        fail_after("cut", "test d ... FAILED");
        fs::remove_dir_all(logs).unwrap();

        assert_eq!(
            *report.failures.lock().unwrap(),
            ["whole: b", "whole: c", "cut: d", "cut: it has exited"]
        );
        assert!(report.finish().is_err());
    }
}
