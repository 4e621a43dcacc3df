//! Finding and running other programs.

use std::{
    env,
    ffi::OsStr,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// Variables that the lab reads, which sudo would drop.
const PASSED_TO_ROOT: [&str; 7] = [
    "OUTFALL_BIN",
    "OUTFALL_DIST",
    "OUTFALL_RELEASED_BIN",
    "OUTFALL_TOOLS",
    "RUST_BACKTRACE",
    "RUST_LOG",
    "RUST_TEST_THREADS",
];

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask lies in the workspace")
}

/// Looks on `PATH`, and where root's programs are.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .map(|directory| directory.join(program))
        .find(|candidate| candidate.is_file())
}

/// Cargo in the workspace, with these arguments, split at spaces.
pub fn cargo(arguments: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command
        .current_dir(workspace())
        .args(arguments.split_whitespace());
    // `cargo run` set these for xtask. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// A command that runs as root, through sudo if need be. `purpose` completes "needs root".
pub fn as_root(program: impl AsRef<OsStr>, purpose: &str) -> Result<Command> {
    if is_root() {
        return Ok(Command::new(program));
    }
    let name = Path::new(&program)
        .file_name()
        .unwrap_or_default()
        .display()
        .to_string();
    let sudo = find("sudo")
        .with_context(|| format!("{name} needs root {purpose}, and sudo is not installed"))?;
    eprintln!("Running {name} through sudo, {purpose}.");
    let mut command = Command::new(sudo);
    command.arg("env");
    for name in PASSED_TO_ROOT {
        command.args(env::var(name).map(|value| format!("{name}={value}")).ok());
    }
    command.arg(program);
    Ok(command)
}

pub trait Run {
    /// Runs it with its output in view. It must succeed.
    fn run(&mut self) -> Result<()>;
    /// Runs it for its output. It must succeed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self
            .status()
            .with_context(|| format!("cannot start `{}`", line(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", line(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot start `{}`", line(self)))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "`{}` failed: {}",
            line(self),
            stderr.trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

fn line(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name();
    let words = program.into_iter().chain(command.get_args());
    words
        .map(OsStr::to_string_lossy)
        .collect::<Vec<_>>()
        .join(" ")
}
