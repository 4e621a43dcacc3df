//! A proxy's Pod, and the `outfall` that runs in it.

mod launch;
mod metrics;
mod usage;

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    ops::Deref,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::ExitStatus,
    thread,
};

pub use launch::{Launch, binary, next_binary, released_binary};
pub use metrics::Metrics;
use serde_json::Value;
use tempfile::TempDir;
pub use usage::Footprint;

use crate::{
    Finished, HTTP_PORT, Host, Process, Signal, eventually,
    http::{Call, Response},
};

const CONFIG_FILE: &str = "config.yaml";

/// All of [`Host`] works on it. Dropping it kills the process and removes the Pod; when a
/// scenario fails, that also prints the log.
pub struct Proxy {
    /// Every `outfall run` that was started here, the latest last.
    runs: Vec<Run>,
    host: Host,
}

struct Run {
    process: Process,
    directory: TempDir,
    http_port: u16,
}

impl Proxy {
    pub(crate) fn new(host: Host) -> Self {
        Self {
            runs: Vec::new(),
            host,
        }
    }

    /// Starts `outfall run` and waits until it is ready.
    #[track_caller]
    pub fn start(&mut self, launch: impl Into<Launch>) {
        self.launch(launch);
        eventually("the proxy is ready", || {
            assert!(self.is_running(), "the proxy exited before it was ready");
            self.try_get("/readyz")
                .is_some_and(|answer| answer.status == 200)
        });
    }

    /// Starts `outfall run`, in a directory of its own, and waits for nothing.
    pub fn launch(&mut self, launch: impl Into<Launch>) {
        let launch = launch.into();
        let directory = TempDir::with_prefix("outfall-lab-").expect("make a directory");
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).expect("open it to all");
        fs::write(directory.path().join(CONFIG_FILE), &launch.config).expect("write the config");
        let process = Process::spawn(launch.command(&self.host, directory.path()));
        self.runs.push(Run {
            process,
            directory,
            http_port: launch.http_port,
        });
    }

    pub fn has_run(&self) -> bool {
        !self.runs.is_empty()
    }

    fn latest(&self) -> &Run {
        self.runs.last().expect("the proxy was never started")
    }

    /// The latest `outfall run`.
    pub fn process(&self) -> &Process {
        &self.latest().process
    }

    pub fn config_path(&self) -> PathBuf {
        self.latest().directory.path().join(CONFIG_FILE)
    }

    /// Replaces the config file by a rename, and waits for nothing.
    pub fn rewrite_config(&self, config: impl ToString) {
        let draft = self.config_path().with_extension("new");
        fs::write(&draft, config.to_string()).expect("write the config");
        fs::rename(draft, self.config_path()).expect("replace the config");
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        self.process().signal(signal);
    }

    pub fn is_running(&self) -> bool {
        self.process().is_running()
    }

    #[track_caller]
    pub fn wait_for_exit(&self) -> ExitStatus {
        self.process().wait().status
    }

    /// SIGKILL, and the wait for it to take effect.
    #[track_caller]
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
        self.wait_for_exit();
    }

    pub fn log(&self) -> String {
        self.process().stderr()
    }

    /// Where other hosts reach its HTTP routes, with [`Netns::http`](crate::Netns::http).
    pub fn http_address(&self) -> SocketAddr {
        self.at(self.latest().http_port)
    }

    fn loopback(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.latest().http_port).into()
    }

    /// Sends a request from its loopback, and does not wait for the answer.
    #[track_caller]
    pub fn begin(&self, method: &str, path: &str) -> Call {
        self.call(method, self.loopback(), path)
            .expect("reach the proxy's HTTP port")
    }

    /// A request from its loopback.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str) -> Response {
        self.http(method, self.loopback(), path)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Response {
        self.request("GET", path)
    }

    /// `None` when nothing answers, as before a start and after an exit.
    pub fn try_get(&self, path: &str) -> Option<Response> {
        self.call("GET", self.loopback(), path)
            .and_then(Call::try_response)
            .ok()
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.get("/status").json()
    }

    /// One scrape.
    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        let response = self.get("/metrics");
        assert_eq!(response.status, 200, "{response:?}");
        Metrics(response.body)
    }

    /// Scrapes, and looks up as [`Metrics::get`] does.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        self.metrics().get(name, labels)
    }

    /// A Service's live TCP connections.
    #[track_caller]
    pub fn active(&self, service: &str) -> u64 {
        let labels = [("service", service), ("protocol", "tcp")];
        self.metrics().count("outfall_connections_active", &labels)
    }

    /// Runs `outfall` with these arguments in the Pod, to its end.
    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> Finished {
        self.spawn_cli(arguments).wait()
    }

    /// Starts `outfall` with these arguments in the Pod. It has the variables that the latest
    /// run has for its `--listen` port, as an `exec` hook would.
    pub fn spawn_cli(&self, arguments: &[&str]) -> Process {
        let mut command = self.command(binary());
        launch::set_environment(
            &mut command,
            self.runs.last().map_or(HTTP_PORT, |run| run.http_port),
        );
        command.args(arguments);
        Process::spawn(command)
    }
}

impl Deref for Proxy {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if thread::panicking() {
            for Run { process, .. } in &self.runs {
                let state = process
                    .exit_status()
                    .map_or("running".into(), |end| end.to_string());
                eprintln!("--- log of {} at {} ({state})", self.name(), self.address());
                eprintln!("{}{}", process.stdout(), process.stderr());
            }
        }
    }
}
