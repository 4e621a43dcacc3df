//! `outfall api-proxy`, run from a folder of its own.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    sync::atomic::{AtomicU16, Ordering},
    thread,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Authority, Caller, Credential, Wire};
use crate::{
    Netns, Process, eventually,
    http::Response,
    proxy::{Metrics, binary},
};

/// Several can share a namespace.
static PORTS: AtomicU16 = AtomicU16::new(18_100);

/// It serves on loopback. Its log is printed if the scenario fails.
pub struct ApiProxy {
    pub process: Process,
    /// Of its certificate, and of its callers'.
    pub authority: Authority,
    pub address: SocketAddr,
    /// What it was started with.
    pub config: Value,
    health: SocketAddr,
    netns: Netns,
    folder: TempDir,
}

impl ApiProxy {
    /// `settings` are keys of the config. Mode `auth` gets what it needs, with `token` as its own.
    pub fn start(
        netns: &Netns,
        upstream: (SocketAddr, &str),
        token: &str,
        settings: Value,
    ) -> Self {
        let (authority, folder) = (
            Authority::new("front"),
            tempfile::tempdir().expect("a folder"),
        );
        let mut config = settings;
        config["version"] = "v1".into();
        config["tls"] = json!({"certFile": "tls.crt", "keyFile": "tls.key"});
        config["upstream"] =
            json!({"url": format!("https://{}", upstream.0), "caFile": "upstream.crt"});
        if config["mode"] != "noauth" {
            config["clientCAFile"] = "clients.crt".into();
            config["upstream"]["tokenFile"] = "token".into();
        }
        authority.server().store(folder.path(), "tls");
        for (name, text) in [
            ("clients.crt", &*authority.pem()),
            ("upstream.crt", upstream.1),
            ("token", token),
            ("config.yaml", &config.to_string()),
        ] {
            store(folder.path(), name, text);
        }
        let port = || (Ipv4Addr::LOCALHOST, PORTS.fetch_add(1, Ordering::Relaxed)).into();
        let (address, health): (SocketAddr, SocketAddr) = (port(), port());
        let mut command = netns.command(binary());
        command.env_clear().arg("api-proxy");
        command
            .arg("--config")
            .arg(folder.path().join("config.yaml"));
        command.args([
            format!("--listen={address}"),
            format!("--health-listen={health}"),
        ]);
        command
            .args(["--pod-ip=192.0.2.1", "--termination-log"])
            .arg(folder.path().join("report"));
        let proxy = Self {
            process: Process::spawn(command),
            netns: netns.clone(),
            authority,
            address,
            config,
            health,
            folder,
        };
        eventually("the API proxy listens", || {
            assert!(proxy.process.is_running(), "it has ended");
            netns.try_connect(health).is_ok()
        });
        proxy
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Replaces one of its files: `config.yaml`, `token`, `clients.crt`, `tls.crt` or `tls.key`.
    pub fn store(&self, name: &str, text: &str) {
        store(self.folder(), name, text);
    }

    #[track_caller]
    pub fn connect(&self, credential: Option<&Credential>) -> Wire {
        Caller::new(&self.authority.pem(), credential).connect(&self.netns, self.address)
    }

    /// A route of its health port.
    #[track_caller]
    pub fn get(&self, path: &str) -> Response {
        self.netns.http("GET", self.health, path)
    }

    pub fn metrics(&self) -> Metrics {
        Metrics(self.get("/metrics").body)
    }

    /// Its audit lines so far.
    pub fn audit(&self) -> Vec<Value> {
        let text = self.process.stdout();
        let whole = text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        whole
            .map(|line| serde_json::from_str(line).expect("a JSON line"))
            .collect()
    }
}

fn store(folder: &Path, name: &str, text: &str) {
    fs::write(folder.join("next"), text).expect("write a file");
    fs::rename(folder.join("next"), folder.join(name)).expect("put a file in place");
}

impl Drop for ApiProxy {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("---- outfall api-proxy\n{}", self.process.stderr());
        }
    }
}
