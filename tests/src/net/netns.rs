//! A network namespace with no name.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::process::CommandExt},
    panic,
    path::Path,
    process::{self, Command},
    sync::Arc,
    thread::{self, JoinHandle},
};

use nix::sched::{CloneFlags, setns, unshare};

use crate::Process;

/// A handle on a network namespace, which lasts while a handle, socket or process is in it.
#[derive(Clone)]
pub struct Netns(Arc<File>);

impl Netns {
    /// A new namespace with only loopback, which is up.
    pub fn create() -> Self {
        let file = on_own_thread(|| {
            if let Err(error) = unshare(CloneFlags::CLONE_NEWNET) {
                panic!(
                    "the lab needs root to make network namespaces ({error}); \
                     `cargo xtask test` runs it through sudo"
                );
            }
            File::open("/proc/thread-self/ns/net").expect("open the new namespace")
        });
        let netns = Self(Arc::new(file));
        // Addresses are usable at once, and no setting is inherited that would hide a fault.
        for (key, value) in [
            ("ipv4/ip_forward", "0"),
            ("ipv4/conf/all/send_redirects", "0"),
            ("ipv4/conf/default/send_redirects", "0"),
            ("ipv4/conf/all/rp_filter", "0"),
            ("ipv4/conf/default/rp_filter", "0"),
            ("ipv6/conf/default/accept_dad", "0"),
        ] {
            netns.set_sysctl(key, value);
        }
        netns.ip("link set lo up");
        netns
    }

    /// The namespace that a file stands for, such as one under `/run/netns`.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let netns = Self(Arc::new(File::open(path)?));
        on_own_thread(|| netns.enter())?;
        Ok(netns)
    }

    /// A file by which another process can enter it, while this handle lasts.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }

    fn enter(&self) -> nix::Result<()> {
        setns(&*self.0, CloneFlags::CLONE_NEWNET)
    }

    /// Runs `work` inside. Sockets and threads that it makes stay inside.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            self.enter().expect("enter a namespace");
            work()
        })
    }

    /// Starts a thread inside.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        self.run(|| thread::spawn(work))
    }

    /// A command that will run inside. Start it with [`Process::spawn`].
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let netns = self.clone();
        // SAFETY: the hook makes one system call; it neither allocates nor locks.
        unsafe { command.pre_exec(move || Ok(netns.enter()?)) };
        command
    }

    /// Runs a command line, split at spaces, that must succeed. Returns its output.
    #[track_caller]
    pub fn exec(&self, line: &str) -> String {
        self.exec_with_input(line, "")
    }

    #[track_caller]
    fn exec_with_input(&self, line: &str, input: &str) -> String {
        let mut words = line.split_whitespace();
        let mut command = self.command(words.next().expect("a program's name"));
        command.args(words);
        let end = Process::spawn_with_input(command, input).wait();
        assert!(
            end.status.success(),
            "`{line}` failed: {}\n{input}",
            end.stderr
        );
        end.stdout
    }

    /// Runs `ip` commands, one on each line.
    #[track_caller]
    pub fn ip(&self, lines: &str) -> String {
        self.exec_with_input("ip -batch -", &format!("{lines}\n"))
    }

    /// Applies an nftables script as one transaction.
    #[track_caller]
    pub fn nft(&self, script: &str) {
        self.exec_with_input("nft -f -", &format!("{script}\n"));
    }

    /// Makes a veth pair from `name` here to `peer_name` in `peer`. Both ends are up.
    pub fn veth(&self, name: &str, peer: &Netns, peer_name: &str) {
        let path = peer.path();
        self.ip(&format!(
            "link add {name} up type veth peer name {peer_name} netns {path}"
        ));
        peer.ip(&format!("link set {peer_name} up"));
    }

    /// With offloads off a veth finishes and verifies checksums, and carries no packet
    /// larger than its MTU.
    pub fn set_interface_offloads(&self, interface: &str, on: bool) {
        let state = if on { "on" } else { "off" };
        let features = ["rx", "tx", "sg", "tso", "gso"].map(|name| format!("{name} {state}"));
        self.exec(&format!("ethtool -K {interface} {}", features.join(" ")));
    }

    /// Reads a setting under `/proc/sys/net`, such as `ipv4/ip_forward`.
    pub fn sysctl(&self, key: &str) -> String {
        self.read(&format!("/proc/sys/net/{key}")).trim().to_owned()
    }

    /// Writes a setting under `/proc/sys/net`.
    pub fn set_sysctl(&self, key: &str, value: &str) {
        self.run(|| fs::write(format!("/proc/sys/net/{key}"), value))
            .unwrap_or_else(|error| panic!("cannot set {key} to {value}: {error}"));
    }

    /// One of the kernel's counters, named as `nstat` does: `TcpRetransSegs`, `Udp6InCsumErrors`.
    pub fn counter(&self, name: &str) -> u64 {
        let text = self.proc_net("snmp") + &self.proc_net("netstat");
        let lines: Vec<_> = text
            .lines()
            .filter_map(|line| line.split_once(": "))
            .collect();
        lines
            .chunks_exact(2)
            .find_map(|pair| {
                let ((group, names), (_, values)) = (pair[0], pair[1]);
                let wanted = name.strip_prefix(group)?;
                let column = names.split(' ').position(|name| name == wanted)?;
                values.split(' ').nth(column)?.parse().ok()
            })
            .or_else(|| {
                let table = self.proc_net("snmp6");
                let mut rows = table.lines().filter_map(|line| line.strip_prefix(name));
                rows.find_map(|value| value.trim().parse().ok())
            })
            .unwrap_or_else(|| panic!("the kernel has no counter {name}"))
    }

    /// A file of this namespace's `/proc/net`.
    pub fn proc_net(&self, file: &str) -> String {
        self.read(&format!("/proc/thread-self/net/{file}"))
    }

    fn read(&self, path: &str) -> String {
        self.run(|| fs::read_to_string(path))
            .unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}
