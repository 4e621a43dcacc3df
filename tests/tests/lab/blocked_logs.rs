//! Programs whose stdout and stderr are a pipe that nobody reads.

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::Ipv4Addr,
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use nix::{sys::stat::Mode, unistd::mkfifo};
use outfall_tests::{proxy::binary, *};
use tempfile::TempDir;

/// A named pipe, in a folder for the program's files.
pub struct Pipe {
    folder: TempDir,
    ends: File,
}

impl Pipe {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("pipe");
        mkfifo(&path, Mode::S_IRWXU).unwrap();
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK);
        let ends = options.open(path).unwrap();
        Self { folder, ends }
    }

    pub fn beside(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn fill(&self) {
        while (&self.ends).write(b"\n").is_ok() {}
    }

    /// Adds what the pipe holds to `text`.
    pub fn read_into(&self, text: &mut String) {
        let mut bytes = Vec::new();
        // It ends with an error when the pipe is empty, and keeps what it has read.
        let _ = (&self.ends).read_to_end(&mut bytes);
        text.push_str(&String::from_utf8_lossy(&bytes));
    }

    /// Starts `outfall` with the rest of a shell's line, in which the pipe is `pipe`.
    pub fn run(&self, netns: &Netns, line: &str) -> Process {
        let mut command = netns.command("sh");
        command.args(["-c", &format!("exec \"$0\" {line}")]);
        command.arg(binary()).current_dir(&self.folder);
        Process::spawn(command)
    }

    fn store_config(&self, config: impl ToString) {
        fs::write(self.beside("next"), config.to_string()).unwrap();
        fs::rename(self.beside("next"), self.beside("config")).unwrap();
    }
}

fn get(netns: &Netns, port: u16, path: &str) -> Option<http::Response> {
    let call = netns.call("GET", (Ipv4Addr::LOCALHOST, port).into(), path);
    call.and_then(|call| call.try_response()).ok()
}

#[test]
fn a_flow_log_that_fills_the_logs_pipe_stops_no_reload_check_drain_or_exit() {
    let lab = Lab::new();
    let (pipe, pod) = (Pipe::new(), lab.add_proxy());
    let _target = lab.target.echo(11_000);
    let config = lab.config().set("drain.deadline", "2s");
    pipe.store_config(&config);
    let process = pipe.run(&pod, "run --config config --flow-log >pipe 2>&1");
    let status = |path| get(&pod, HTTP_PORT, path).map(|answer| answer.status);
    eventually_eq("it is ready", Some(200), || status("/readyz"));

    eventually("lines are dropped and counted", || {
        crate::flow_log::knock(&lab, &pod, 2000);
        let metrics = proxy::Metrics(get(&pod, HTTP_PORT, "/metrics").unwrap().body);
        metrics.count("outfall_flow_log_lost_total", &[]) > 0
    });
    pipe.fill();
    for port in [11_001, 11_002] {
        pipe.store_config(config.clone().service(lab.service("new").tcp(port, 11_000)));
        eventually("the edit applies", || {
            lab.client.try_connect(pod.at(port)).is_ok()
        });
        assert_eq!(status("/livez"), Some(200));
    }

    process.signal(Signal::SIGTERM);
    assert!(process.wait().status.success());
    assert!(lab.client.try_connect(pod.at(11_002)).is_err());
}

#[test]
fn a_log_that_is_read_again_has_its_newest_lines_and_counts_the_others() {
    const SERVICES: usize = 4000;
    let lab = Lab::new();
    let (pipe, pod) = (Pipe::new(), lab.add_proxy());
    // With no resolver in reach, each is worth a long warning.
    let target = format!("{}invalid.", format!("{}.", "x".repeat(59)).repeat(4));
    let service = |n| Service::new(&format!("s{n:0>120}"), &target).tcp(11_000 + n as u16, 1);
    pipe.store_config(
        (0..SERVICES)
            .map(service)
            .fold(Config::default(), Config::service),
    );
    pipe.fill();
    let _process = pipe.run(&pod, "run --config config 2>pipe");
    eventually("it is ready", || {
        get(&pod, HTTP_PORT, "/readyz").is_some_and(|answer| answer.status == 200)
    });

    let mut log = String::new();
    eventually("the log catches up", || {
        pipe.read_into(&mut log);
        log.contains("INFO ready")
    });
    let (_, rest) = log.split_once("the log has a gap lost=").expect("a gap");
    let lost: usize = rest.lines().next().unwrap().parse().unwrap();
    let kept = rest.matches("WARN").count();
    assert!(kept > 1000 && kept + lost >= SERVICES, "{kept} and {lost}");
}

#[test]
fn a_witness_serves_and_exits_with_its_log_blocked() {
    let (pipe, netns) = (Pipe::new(), Netns::create());
    pipe.fill();
    let witness = pipe.run(
        &netns,
        "witness --node-name n --marker http://127.0.0.1:1 2>pipe",
    );

    eventually("it lives", || {
        get(&netns, 9003, "/livez").is_some_and(|answer| answer.status == 200)
    });
    witness.signal(Signal::SIGTERM);
    assert!(witness.wait().status.success());
}
