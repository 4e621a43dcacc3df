//! The agent without Kubernetes, and the plans that it is given.

use std::{
    collections::BTreeMap,
    io::{self, PipeWriter, Write},
    net::IpAddr,
};

use ring::hkdf;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Netns, Process, eventually_some, proxy::binary};

/// The name of the one group in a [`Plan`].
const GROUP: &str = "shared";

/// What an agent is to do on its node.
#[derive(Clone)]
pub struct Plan {
    /// The group's floating addresses.
    pub addresses: Vec<IpAddr>,
    /// A line of the group's key file.
    pub secret: String,
    pub exempt: Vec<String>,
    pub dns_servers: Vec<IpAddr>,
    /// The [`entry`]s that hold for every Pod.
    pub shared: Vec<Value>,
    pods: BTreeMap<String, Value>,
}

impl Plan {
    pub fn new(addresses: &[IpAddr], secret: &str) -> Self {
        Self {
            addresses: addresses.to_vec(),
            secret: secret.to_owned(),
            exempt: Vec::new(),
            dns_servers: Vec::new(),
            shared: Vec::new(),
            pods: BTreeMap::new(),
        }
    }

    /// Gives the Pod with this UID, at its `eth0`, these [`entry`]s.
    pub fn pod(mut self, uid: &str, netns: &Netns, entries: impl Into<Vec<Value>>) -> Self {
        let pod = json!({"netns": netns.path(), "interface": "eth0", "entries": entries.into()});
        self.pods.insert(uid.to_owned(), pod);
        self
    }

    fn to_json(&self) -> Value {
        let mut key = [0; 32];
        let salt = hkdf::Salt::new(hkdf::HKDF_SHA256, b"outfall floating");
        (salt.extract(self.secret.as_bytes()))
            .expand(&[b"tunnel"], hkdf::HKDF_SHA256)
            .and_then(|output| output.fill(&mut key))
            .expect("SHA-256 gives 32 bytes");
        json!({
            "gateways": {GROUP: {"addresses": self.addresses, "key": key[..16]}},
            "exempt": self.exempt,
            "dnsServers": self.dns_servers,
            "shared": self.shared,
            "pods": self.pods,
        })
    }
}

/// An entry that wraps under the policy with this number. `to` is a network, a name or `*.DOMAIN`.
pub fn entry(to: impl ToString, number: u16) -> Value {
    let to = to.to_string();
    let to = match to.strip_prefix("*.") {
        Some(domain) => json!({"domain": domain}),
        None if to.contains('/') => json!({"network": {"cidr": to}}),
        None => json!({"name": to}),
    };
    let action = json!({"policy": {"gateway": GROUP, "number": number}});
    json!({"to": to, "scope": "namespace", "action": action})
}

/// Dropping it kills the process, and leaves its programs in the Pods.
pub struct Agent {
    node: Netns,
    state: TempDir,
    running: Option<(Process, PipeWriter)>,
}

impl Agent {
    /// Its process starts with the first plan.
    pub fn on(node: &Netns) -> Self {
        Self {
            node: node.clone(),
            state: TempDir::with_prefix("outfall-agent-").expect("make a directory"),
            running: None,
        }
    }

    /// Returns once the plan is in force.
    #[track_caller]
    pub fn apply(&mut self, plan: &Plan) {
        let answer = self.try_apply(plan);
        assert_eq!(answer, "applied\n", "{}", self.process().stderr());
    }

    /// Starts a process that adopts this Pod's programs, and has no plan yet.
    pub fn resume(&mut self, pod: &Netns) {
        self.running = Some(self.spawn(&["--known", &format!("{}:eth0", pod.path())]));
    }

    fn spawn(&self, flags: &[&str]) -> (Process, PipeWriter) {
        let mut command = self.node.command(binary());
        command.args(["capture", "--state-dir"]);
        command.arg(self.state.path()).args(flags);
        let (plans, input) = io::pipe().expect("make a pipe");
        (Process::spawn_reading(command, plans), input)
    }

    /// Returns the line that the agent answers with.
    #[track_caller]
    pub fn try_apply(&mut self, plan: &Plan) -> String {
        let running = self.running.take().unwrap_or_else(|| self.spawn(&[]));
        let (process, input) = self.running.insert(running);
        let before = process.stdout().len();
        writeln!(input, "{}", plan.to_json()).expect("send a plan");
        eventually_some("the agent has answered", || {
            assert!(
                process.is_running(),
                "the agent exited: {}",
                process.stderr()
            );
            Some(process.stdout().split_off(before)).filter(|answer| answer.ends_with('\n'))
        })
    }

    /// The next plan starts another process, which adopts the programs.
    pub fn kill(&mut self) {
        self.running = None;
    }

    #[track_caller]
    pub fn process(&self) -> &Process {
        &self.running.as_ref().expect("the agent has had a plan").0
    }
}
