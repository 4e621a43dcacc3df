//! How `outfall run` is started.

use std::{
    env,
    ffi::{CStr, CString},
    fs::File,
    io,
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, process::CommandExt},
    },
    path::{self, Path, PathBuf},
    process::Command,
};

use nix::{
    errno::Errno,
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::memfd::{MFdFlags, memfd_create},
    unistd::{Gid, Uid, setgid, setgroups, setuid},
};

use super::CONFIG_FILE;
use crate::{Config, HTTP_PORT, Netns};

const NOBODY: u32 = 65534;

/// The `outfall` under test: `$OUTFALL_BIN`, else the one built with this program's profile.
pub fn binary() -> PathBuf {
    let path = env::var_os("OUTFALL_BIN")
        .map(PathBuf::from)
        .unwrap_or_else(|| {
            let mut directory = env::current_exe().expect("this program's path");
            directory.pop();
            if directory.ends_with("deps") {
                directory.pop();
            }
            directory.join("outfall")
        });
    assert!(
        path.is_file(),
        "{} is missing; build it with `cargo build -p outfall`, or set OUTFALL_BIN",
        path.display()
    );
    path::absolute(path).expect("the working directory")
}

/// The same source with another map layout, which lies beside [`binary`].
pub fn next_binary() -> PathBuf {
    let path = binary().with_file_name("outfall-next");
    assert!(
        path.is_file(),
        "{} is missing; build it with `cargo xtask next-version --dev`",
        path.display()
    );
    path
}

/// The last release: `$OUTFALL_RELEASED_BIN`, else the build that lies beside [`binary`].
pub fn released_binary() -> PathBuf {
    let path = env::var_os("OUTFALL_RELEASED_BIN").map_or_else(
        || binary().with_file_name("outfall-released"),
        PathBuf::from,
    );
    assert!(
        path.is_file(),
        "{} is missing; build it with `cargo xtask released --dev`, or set OUTFALL_RELEASED_BIN",
        path.display()
    );
    path::absolute(path).expect("the working directory")
}

/// Shields a command from the caller's own settings for Outfall.
pub(super) fn set_environment(command: &mut Command, http_port: u16) {
    command.env_clear();
    for name in ["PATH", "RUST_LOG", "RUST_BACKTRACE"] {
        command.envs(env::var_os(name).map(|value| (name, value)));
    }
    if http_port != HTTP_PORT {
        command.env("OUTFALL_LISTEN", format!("[::]:{http_port}"));
    }
}

/// A config's text, with flags and surroundings. A [`Config`] or a text converts into one.
#[derive(Clone, Debug)]
pub struct Launch {
    pub(super) config: String,
    pub(super) http_port: u16,
    binary: Option<PathBuf>,
    flags: Vec<String>,
    variables: Vec<(String, String)>,
    own_files: bool,
    own_binary: bool,
    /// Folders, and the places that they take.
    mounts: Vec<(CString, &'static str)>,
    unprivileged: bool,
}

impl Launch {
    pub fn new(config: impl ToString) -> Self {
        Self {
            config: config.to_string(),
            http_port: HTTP_PORT,
            binary: None,
            flags: Vec::new(),
            variables: Vec::new(),
            own_files: false,
            own_binary: false,
            mounts: Vec::new(),
            unprivileged: false,
        }
    }

    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(|&flag| flag.to_owned()));
        self
    }

    /// Runs another build than the one under test.
    pub fn binary(mut self, path: &Path) -> Self {
        self.binary = Some(path.to_owned());
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Serves HTTP on another port, which the proxy's handle then uses.
    pub fn listen(mut self, port: u16) -> Self {
        self.http_port = port;
        self.flags(&["--listen", &format!("[::]:{port}")])
    }

    /// Runs as in a fresh container: `/tmp`, `/run`, `/var/tmp`, `/dev/shm` and `/sys` are its own.
    pub fn with_own_files(mut self) -> Self {
        self.own_files = true;
        self
    }

    /// As [`Launch::with_own_files`], and from a copy of the binary that no other process has.
    pub fn with_own_binary(mut self) -> Self {
        self.own_binary = true;
        self.with_own_files()
    }

    /// Runs with this folder as `/etc`.
    pub fn with_etc(self, folder: &Path) -> Self {
        self.with_folder(folder, "/etc")
    }

    /// Runs with this folder in `place`, which no other process sees.
    pub fn with_folder(mut self, folder: &Path, place: &'static str) -> Self {
        let folder = CString::new(folder.as_os_str().as_bytes()).expect("a path");
        self.mounts.push((folder, place));
        self
    }

    /// Runs as `nobody`, with no capability.
    pub fn unprivileged(mut self) -> Self {
        self.unprivileged = true;
        self
    }

    pub(super) fn command(&self, netns: &Netns, directory: &Path) -> Command {
        let Self {
            own_files,
            unprivileged,
            ..
        } = *self;
        // Once confined, the child may have no path to the binary but this descriptor.
        let binary = self.binary.clone().unwrap_or_else(binary);
        let program = File::open(&binary).expect("open the binary");
        let program = if self.own_binary {
            copy_in_memory(program).expect("copy the binary")
        } else {
            program
        };
        let mut command = if own_files || unprivileged {
            netns.command(format!("/proc/self/fd/{}", program.as_raw_fd()))
        } else {
            netns.command(binary)
        };
        let home = if own_files {
            Path::new("/tmp")
        } else {
            directory
        };
        command
            .arg0("outfall")
            .args(["run", "--config"])
            .arg(home.join(CONFIG_FILE));
        command.args(&self.flags).current_dir(directory);
        set_environment(&mut command, self.http_port);
        command.envs(self.variables.iter().cloned());

        let directory = CString::new(directory.as_os_str().as_bytes()).expect("a path");
        let mounts = self.mounts.clone();
        let confine = move || {
            let _open_until_exec = &program;
            for (folder, place) in &mounts {
                mount_privately(folder, place)?;
            }
            if own_files {
                mount_own_files(&directory)?;
            }
            if unprivileged {
                setgroups(&[])?;
                setgid(Gid::from_raw(NOBODY))?;
                setuid(Uid::from_raw(NOBODY))?;
            }
            io::Result::Ok(())
        };
        // SAFETY: the hook makes system calls only; it neither allocates nor locks.
        unsafe { command.pre_exec(confine) };
        command
    }
}

fn copy_in_memory(mut original: File) -> io::Result<File> {
    let mut copy = File::from(memfd_create("outfall", MFdFlags::MFD_CLOEXEC)?);
    io::copy(&mut original, &mut copy)?;
    Ok(copy)
}

const NONE: Option<&str> = None;

fn mount_privately(directory: &CStr, place: &str) -> nix::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    // First, so that no mount below reaches the machine.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
    mount(Some(directory), place, NONE, MsFlags::MS_BIND, NONE)
}

fn mount_own_files(directory: &CStr) -> nix::Result<()> {
    mount_privately(directory, "/tmp")?;
    for (kind, place) in [
        ("tmpfs", "/run"),
        ("tmpfs", "/var/tmp"),
        ("tmpfs", "/dev/shm"),
        ("sysfs", "/sys"),
    ] {
        match mount(Some(kind), place, Some(kind), MsFlags::empty(), NONE) {
            Ok(()) | Err(Errno::ENOENT) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl<T: AsRef<str> + ?Sized> From<&T> for Launch {
    fn from(config: &T) -> Self {
        Self::new(config.as_ref())
    }
}

impl From<Config> for Launch {
    fn from(config: Config) -> Self {
        Self::new(config)
    }
}

impl From<&Config> for Launch {
    fn from(config: &Config) -> Self {
        Self::new(config)
    }
}
