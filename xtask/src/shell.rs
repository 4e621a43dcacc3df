//! Finding and running other programs.

use std::{
    env,
    ffi::OsStr,
    fs,
    io::{self, BufRead, BufReader},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};

/// Variables that the lab reads, which sudo would drop.
const PASSED_TO_ROOT: [&str; 8] = [
    "OUTFALL_BIN",
    "OUTFALL_DIST",
    "OUTFALL_LAB_SLOWDOWN",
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

fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// A command that runs as root, through sudo if need be. `purpose` completes "needs root".
pub fn as_root(program: impl AsRef<OsStr>, purpose: &str) -> Result<Command> {
    if is_root() {
        return Ok(Command::new(program));
    }
    let sudo = find("sudo")
        .with_context(|| format!("this needs root {purpose}, and sudo is not installed"))?;
    eprintln!("Using sudo {purpose}.");
    let mut command = Command::new(sudo);
    command.arg("env");
    for name in PASSED_TO_ROOT {
        command.args(env::var(name).map(|value| format!("{name}={value}")).ok());
    }
    command.arg(program);
    Ok(command)
}

#[derive(Clone, Copy)]
pub enum Priority {
    Normal,
    /// It gets only the processor time that nothing else wants.
    Idle,
}

/// Runs its arguments at idle priority. Where the kernel shares the processor among sessions first
/// (autogroups), that takes a session of the lowest weight. The kernel lets such a weight be
/// changed only ten times a second, hence the second try. Out of the terminal's session, Ctrl-C no
/// longer reaches the command, so it ends with the thread that started it.
const AT_IDLE_PRIORITY: &str = r#"
    lower() { [ ! -e /proc/self/autogroup ] || echo 19 >/proc/self/autogroup; }
    lower 2>/dev/null || { sleep 0.$(($$ % 8 + 2)); lower; }
    exec setpriv --pdeathsig TERM chrt --idle 0 "$@"
"#;

impl Priority {
    /// The same program, arguments, variables and directory, at this priority.
    pub fn apply(self, command: &Command) -> Command {
        let (program, arguments) = match self {
            Self::Normal => ("env", &[][..]),
            Self::Idle => ("setsid", &["sh", "-c", AT_IDLE_PRIORITY, "sh"][..]),
        };
        let mut wrapper = Command::new(program);
        wrapper.args(arguments).arg(command.get_program());
        wrapper.args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => wrapper.env(name, value),
                None => wrapper.env_remove(name),
            };
        }
        wrapper.current_dir(command.get_current_dir().unwrap_or(Path::new(".")));
        wrapper
    }
}

/// Announces a piece of work, and says how long it took.
pub fn timed(title: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    eprintln!("==> {title}");
    let start = Instant::now();
    work()?;
    eprintln!("    passed in {:.0?}", start.elapsed());
    Ok(())
}

pub trait Run {
    /// Runs it with its output in view. It must succeed.
    fn run(&mut self) -> Result<()>;
    /// Runs it for its output. It must succeed.
    fn read(&mut self) -> Result<String>;
    /// Runs it, and gives each line of both outputs to `output` as it comes. It must succeed.
    fn follow(&mut self, output: &mut dyn FnMut(&str)) -> Result<()>;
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

    fn follow(&mut self, output: &mut dyn FnMut(&str)) -> Result<()> {
        let (reader, writer) = io::pipe()?;
        self.stdin(Stdio::null());
        let child = self.stdout(writer.try_clone()?).stderr(writer).spawn();
        // The pipe ends only when this process has closed its copies too.
        self.stdout(Stdio::null()).stderr(Stdio::null());
        let mut child = child.with_context(|| format!("cannot start `{}`", line(self)))?;
        for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
            output(&String::from_utf8_lossy(&line));
        }
        let status = child.wait()?;
        ensure!(status.success(), "it ended with {status}");
        Ok(())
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
