//! The programs and artifacts that a cluster is made of.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    path::{self, Path, PathBuf},
    process::Command,
    thread,
};

use super::CLUSTER_PATIENCE;
use crate::{Netns, Process};

/// A file that `cargo xtask dist` made, in `$OUTFALL_DIST` or else in `target/dist`.
#[track_caller]
pub fn dist(name: &str) -> PathBuf {
    let directory = env::var_os("OUTFALL_DIST").map_or_else(
        || {
            let program = env::current_exe().expect("this program's path");
            let target = program.ancestors().nth(3);
            target.expect("target/PROFILE/deps/TEST").join("dist")
        },
        PathBuf::from,
    );
    let file = directory.join(name);
    assert!(
        file.is_file(),
        "{} is missing; make it with `cargo xtask dist`",
        file.display()
    );
    path::absolute(file).expect("the working directory")
}

/// The packaged chart.
#[track_caller]
pub fn chart() -> PathBuf {
    dist(concat!("outfall-", env!("CARGO_PKG_VERSION"), ".tgz"))
}

/// Where `cargo xtask setup` puts Kubernetes, then the caller's `PATH`, then root's programs.
fn search_path() -> Vec<PathBuf> {
    let tools = env::var_os("OUTFALL_TOOLS")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache/outfall/tools/bin")));
    let inherited = env::var_os("PATH").unwrap_or_default();
    tools
        .into_iter()
        .chain(env::split_paths(&inherited))
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .collect()
}

#[track_caller]
pub(super) fn find(program: &str) -> PathBuf {
    let mut candidates = search_path().into_iter().map(|place| place.join(program));
    let found = candidates.find(|candidate| candidate.is_file());
    found.unwrap_or_else(|| panic!("{program} is not installed; run `cargo xtask setup`"))
}

/// A command that sees none of the caller's settings, so it can reach no cluster but the lab's.
pub(super) fn command(netns: &Netns, home: &Path, program: impl AsRef<OsStr>) -> Command {
    let mut command = netns.command(program);
    command
        .current_dir(home)
        .env_clear()
        .env("PATH", env::join_paths(search_path()).expect("a PATH"))
        .env("HOME", home)
        .env("KUBECONFIG", home.join("kubeconfig"));
    command
}

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub(super) fn succeed(command: Command, input: &str) -> String {
    let words: Vec<_> = command.get_args().collect();
    let title = format!("{:?} {words:?}", command.get_program());
    let end = Process::spawn_with_input(command, input).wait_for(CLUSTER_PATIENCE);
    let (status, output, errors) = (end.status, end.stdout, end.stderr);
    assert!(status.success(), "{title}: {status}\n{output}{errors}");
    output
}

#[track_caller]
pub(super) fn write(path: &Path, text: impl ToString) {
    fs::write(path, text.to_string())
        .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
}

pub(super) fn print_tail(title: &str, text: &str, count: usize) {
    let lines: Vec<_> = text.lines().collect();
    let tail = &lines[lines.len().saturating_sub(count)..];
    eprintln!("---- {title}\n{}", tail.join("\n"));
}

/// A part of Kubernetes, with its log in a file. Its last lines are shown if it goes in a failure.
pub(super) struct Daemon {
    pub process: Process,
    log: PathBuf,
}

impl Daemon {
    #[track_caller]
    pub fn start(command: Command, log: PathBuf) -> Self {
        let file = File::create_new(&log).expect("make a log file");
        let process = Process::spawn_with_log(command, file);
        Self { process, log }
    }

    #[track_caller]
    pub fn assert_running(&self) {
        let log = self.log.display();
        let cause = || self.crash().unwrap_or_default();
        assert!(
            self.process.is_running(),
            "the writer of {log} has exited {}",
            cause()
        );
    }

    /// Why a Go program has crashed. It says so first, and then prints pages of stacks.
    pub fn crash(&self) -> Option<String> {
        let log = (!self.process.is_running()).then(|| self.process.stderr())?;
        let is_cause = |line: &&str| {
            ["fatal error: ", "panic: ", "SIG"]
                .iter()
                .any(|start| line.starts_with(start))
        };
        log.lines().find(is_cause).map(str::to_owned)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if thread::panicking() {
            let count = if self.process.is_running() { 4 } else { 20 };
            print_tail(&self.log.to_string_lossy(), &self.process.stderr(), count);
        }
    }
}
