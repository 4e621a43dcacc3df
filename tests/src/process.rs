//! Child processes that never outlive the lab.

use std::{
    env,
    fs::{self, File},
    io::{self, Seek, Write},
    os::unix::{fs::FileExt, process::CommandExt},
    panic,
    process::{Child, Command, ExitStatus, Stdio},
    sync::{LazyLock, Mutex, Once, mpsc},
    thread,
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::{
        prctl,
        signal::{Signal, kill},
        wait::{WaitPidFlag, waitpid},
    },
    unistd::{Pid, getpid, getppid},
};

use crate::{
    PATIENCE,
    wait::{PAUSE, poll_for},
};

type Order = (Command, mpsc::Sender<io::Result<Child>>);

/// The kernel sends the parent-death signal when the *thread* that forked ends, so all
/// children are forked by one thread that lasts as long as the process.
static FORKER: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
    let (orders, inbox) = mpsc::channel::<Order>();
    thread::spawn(move || {
        for (mut command, reply) in inbox {
            let _ = reply.send(command.spawn());
        }
    });
    orders
});

/// A running program, with its output kept. Dropping it kills it.
pub struct Process {
    title: String,
    child: Mutex<Child>,
    stdout: File,
    stderr: File,
}

/// What a program left behind.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: Command) -> Self {
        Self::spawn_with_input(command, "")
    }

    #[track_caller]
    pub fn spawn_with_input(command: Command, input: &str) -> Self {
        let mut stdin = scratch_file();
        stdin.write_all(input.as_bytes()).expect("store the input");
        stdin.rewind().expect("rewind the input");
        Self::spawn_reading(command, stdin)
    }

    #[track_caller]
    pub(crate) fn spawn_reading(command: Command, stdin: impl Into<Stdio>) -> Self {
        Self::start(command, stdin.into(), scratch_file(), scratch_file())
    }

    /// Starts it with both of its outputs in `log`, which must be open for reading too.
    #[track_caller]
    pub(crate) fn spawn_with_log(command: Command, log: File) -> Self {
        Self::start(command, Stdio::null(), share(&log), log)
    }

    #[track_caller]
    fn start(mut command: Command, stdin: Stdio, stdout: File, stderr: File) -> Self {
        let title = format!("{command:?}");
        command
            .stdin(stdin)
            .stdout(share(&stdout))
            .stderr(share(&stderr));

        let parent = getpid();
        let die_with_parent = move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() == parent {
                Ok(())
            } else {
                Err(Errno::ESRCH.into())
            }
        };
        // SAFETY: the hook makes system calls only; it neither allocates nor locks.
        unsafe { command.pre_exec(die_with_parent) };

        let (reply, answer) = mpsc::channel();
        FORKER
            .send((command, reply))
            .expect("the forking thread lives");
        match answer.recv().expect("the forking thread answers") {
            Ok(child) => Self {
                title,
                child: Mutex::new(child),
                stdout,
                stderr,
            },
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                panic!("cannot start {title}: it is not installed; run `cargo xtask setup`")
            }
            Err(error) => panic!("cannot start {title}: {error}"),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        // The lock keeps the child from being reaped, so the id is still its own.
        let mut child = self.child.lock().unwrap();
        let sent = match child.try_wait() {
            Ok(None) => kill(Pid::from_raw(child.id().cast_signed()), signal),
            _ => Err(Errno::ESRCH),
        };
        drop(child);
        assert_eq!(sent, Ok(()), "cannot send {signal} to {}", self.title);
    }

    /// Lets it open no file or socket while `work` runs.
    #[track_caller]
    pub fn without_descriptors(&self, work: impl FnOnce()) {
        let prlimit = |arguments: &[&str]| {
            let mut command = Command::new("prlimit");
            command.arg(format!("--pid={}", self.id())).args(arguments);
            Self::spawn(command).wait().success()
        };
        let usual = prlimit(&["--nofile", "--output=SOFT", "--noheadings"]);
        // Under a lower limit, `poll` would refuse even descriptors that are open.
        prlimit(&["--nofile=3:"]);
        work();
        prlimit(&[&format!("--nofile={}:", usual.trim())]);
    }

    /// Holds its threads of this name still while `work` runs, as a debugger would.
    pub fn with_threads_stopped(&self, name: &str, work: impl FnOnce() + Send) {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.id())).expect("list threads");
        let id_if_named = |task: fs::DirEntry| {
            let found = fs::read_to_string(task.path().join("comm")).ok()?;
            let id: libc::pid_t = task.file_name().to_str()?.parse().ok()?;
            (found.trim_end() == name).then_some(id)
        };
        let ids = Vec::from_iter(tasks.flatten().filter_map(id_if_named));
        assert!(!ids.is_empty(), "{} has no thread {name}", self.title);
        let trace = || {
            for id in ids {
                for request in [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT] {
                    // SAFETY: Neither request takes a pointer.
                    let result = unsafe { libc::ptrace(request, id, 0usize, 0usize) };
                    Errno::result(result).expect("stop a thread");
                }
                waitpid(Pid::from_raw(id), Some(WaitPidFlag::__WALL)).expect("see it stop");
            }
            work();
        };
        // They go on when the thread that traces them ends, also by a panic.
        thread::scope(|scope| drop(scope.spawn(trace)));
    }

    /// `None` while it runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child
            .lock()
            .unwrap()
            .try_wait()
            .expect("ask for a child's status")
    }

    pub fn is_running(&self) -> bool {
        self.exit_status().is_none()
    }

    #[track_caller]
    pub fn wait(&self) -> Finished {
        self.wait_for(PATIENCE)
    }

    /// Waits for an end that must come within `limit`.
    #[track_caller]
    pub fn wait_for(&self, limit: Duration) -> Finished {
        let Some(status) = poll_for(limit, PAUSE, || self.exit_status()) else {
            panic!(
                "{} still runs after {limit:?}\n{}{}",
                self.title,
                self.stdout(),
                self.stderr()
            );
        };
        Finished {
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// Gives it time to end, and does not panic if it does not: for use in a `drop`.
    pub(crate) fn wait_quietly(&self) {
        poll_for(PATIENCE, PAUSE, || self.exit_status());
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(child) = self.child.get_mut() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

fn scratch_file() -> File {
    tempfile::tempfile().expect("make a temporary file")
}

fn share(file: &File) -> File {
    file.try_clone().expect("duplicate a descriptor")
}

/// Reads without moving the offset, which the child shares.
pub(crate) fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().expect("measure the output").len() as usize];
    file.read_exact_at(&mut bytes, 0).expect("read the output");
    String::from_utf8_lossy(&bytes).into_owned()
}

impl Finished {
    /// The standard output of a program that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(
            self.status.success(),
            "{}\n{}{}",
            self.status,
            self.stdout,
            self.stderr
        );
        self.stdout
    }

    /// The JSON printed by a program that must have succeeded.
    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        let text = self.success();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("not JSON ({error}): {text}"))
    }
}

/// Readies this process for scenarios.
pub(crate) fn prepare_process() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        allow_many_sockets();
        announce_panics();
    });
}

/// The test harness shows why a scenario failed only when all have ended, which can take an hour.
/// It captures `eprintln!`, but not a write to the handle.
fn announce_panics() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |cause| {
        if env::var_os("OUTFALL_LAB_ANNOUNCE").is_some() {
            let (thread, cause) = (thread::current(), cause.to_string());
            let name = thread.name().unwrap_or("a scenario's thread");
            let _ = io::stderr().write_all(format!("{name} {cause:.1000}\n").as_bytes());
        }
        usual(cause);
    }));
}

/// Lifts the limit on open files as far as it goes: the usual 1,024 is too few for a scenario.
fn allow_many_sockets() {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: both calls use only the struct that they are given.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}
