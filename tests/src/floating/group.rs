//! The members on a segment, their config, and who holds which role.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{EchoServer, FLOATING};
use crate::{
    Config, LISTEN_PORT, Lab, Launch, PATIENCE, Proxy, Service, Signal, TARGET_PORT, eventually,
    wait::poll_for,
};

/// Where the Service `echo6` listens. `echo`, at [`LISTEN_PORT`], has the target's IPv4 address.
pub const LISTEN_PORT_TO_IPV6: u16 = 10002;
/// The default of `floating.port`.
pub const HEARTBEAT_PORT: u16 = 9005;
/// The key file's line at first.
pub const KEY: &str = "the-key-that-all-members-of-this-lab-share";

/// The members are known by their places in `members`.
pub struct Group {
    pub members: Vec<Proxy>,
    /// The floating addresses, IPv4 and then IPv6.
    pub addresses: [IpAddr; 2],
    /// Between heartbeats. At first it is long enough for a starved machine.
    pub interval: Duration,
    /// At the target's [`TARGET_PORT`].
    pub server: EchoServer,
    pub lab: Lab,
    keys: TempDir,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Roles {
    pub owner: usize,
    pub standby: usize,
}

impl Group {
    /// The default of `floating.interval`.
    pub const DEFAULT_INTERVAL: Duration = Duration::from_millis(100);

    /// So many hosts, with nothing running on them yet.
    pub fn new(members: usize) -> Self {
        let lab = Lab::with_segment();
        let group = Self {
            members: (0..members).map(|_| lab.add_to_segment()).collect(),
            addresses: FLOATING,
            interval: Duration::from_millis(400),
            server: EchoServer::start(&lab.target, TARGET_PORT),
            lab,
            keys: TempDir::with_prefix("outfall-keys-").expect("make a directory"),
        };
        group.write_keys("key", &[KEY]);
        group
    }

    /// Two or more members that run with [`Group::config`], and have settled.
    #[track_caller]
    pub fn started(members: usize) -> Self {
        let mut group = Self::new(members);
        group.start_all(group.config());
        group
    }

    /// Starts every member at once, and waits until they have settled.
    #[track_caller]
    pub fn start_all(&mut self, launch: impl Into<Launch>) -> Roles {
        let launch = launch.into();
        for member in &mut self.members {
            member.launch(launch.clone());
        }
        self.settled()
    }

    /// Replaces a key file by a rename. The one that [`Group::config`] names is `key`.
    pub fn write_keys(&self, name: &str, lines: &[&str]) -> PathBuf {
        let (draft, path) = (self.keys.path().join("draft"), self.keys.path().join(name));
        fs::write(&draft, lines.join("\n") + "\n").expect("write a key file");
        fs::rename(draft, &path).expect("replace a key file");
        path
    }

    /// A Service with no ports yet, which admits the clients and the members.
    pub fn service(name: &str, target: IpAddr) -> Service {
        let allowed = [
            "10.81.0.0/16",
            "10.82.0.0/16",
            "fd00:51::/32",
            "fd00:52::/32",
        ];
        Service::new(name, target).set("allowFrom", json!(allowed))
    }

    /// The Services `echo` and `echo6`, for TCP and UDP, with no `floating`.
    pub fn services(&self) -> Config {
        let echo = |name, target, port| {
            Self::service(name, target)
                .tcp(port, TARGET_PORT)
                .udp(port, TARGET_PORT)
        };
        let target = &self.lab.target;
        Config::default()
            .service(echo("echo", target.address(), LISTEN_PORT))
            .service(echo("echo6", target.address6(), LISTEN_PORT_TO_IPV6))
            .set("drain.deadline", "1m")
    }

    /// [`Group::services`], with all hosts as members.
    pub fn config(&self) -> Config {
        self.config_of(0..self.members.len())
    }

    /// [`Group::services`], with these hosts as members.
    pub fn config_of(&self, members: impl IntoIterator<Item = usize>) -> Config {
        let members = members.into_iter();
        let members: Vec<_> = members.map(|n| self.members[n].address()).collect();
        let floating = json!({
            "addresses": self.addresses,
            "members": members,
            "keyFile": self.keys.path().join("key"),
            "interval": format!("{}ms", self.interval.as_millis()),
        });
        self.services().set("floating", floating)
    }

    /// The IPv4 address, towards the target's IPv4 address.
    pub fn front(&self) -> SocketAddr {
        (self.addresses[0], LISTEN_PORT).into()
    }

    /// Each floating address, towards each of the target's families.
    pub fn fronts(&self) -> Vec<SocketAddr> {
        let ports = |address| [LISTEN_PORT, LISTEN_PORT_TO_IPV6].map(|port| (address, port).into());
        self.addresses.into_iter().flat_map(ports).collect()
    }

    /// `floating` in a member's `/status`. Null unless it runs and answers.
    pub fn status(&self, member: usize) -> Value {
        let member = &self.members[member];
        let answer = is_awake(member).then(|| member.try_get("/status"));
        let answer = answer.flatten().filter(|answer| answer.status == 200);
        answer.map_or(Value::Null, |answer| answer.json()["floating"].take())
    }

    /// Waits until there is one owner, which has announced itself and whose standby is in sync,
    /// and until no member is yielding.
    #[track_caller]
    pub fn settled(&self) -> Roles {
        self.await_statuses("the group has settled", |statuses| {
            let owner = sole_owner(statuses)?;
            let status = &statuses[owner];
            let is_standby = |other: &Value| {
                other["role"] == "standby"
                    && other["member"] == status["standby"]
                    && other["owner"] == status["member"]
                    && other["inSync"] == true
            };
            let standby = statuses.iter().position(is_standby)?;
            let is_moving = statuses.iter().any(|other| other["role"] == "yielding");
            (status["inSync"] == true && !is_moving).then_some(Roles { owner, standby })
        })
    }

    /// Waits until there is one owner, which has announced itself.
    #[track_caller]
    pub fn owner(&self) -> usize {
        self.await_statuses("there is one owner", sole_owner)
    }

    /// Waits as [`Group::settled`] does.
    #[track_caller]
    pub fn standby(&self) -> usize {
        self.settled().standby
    }

    /// Waits until a member other than `old` has announced itself, whatever `old` believes.
    #[track_caller]
    pub fn successor_of(&self, old: usize) -> usize {
        self.await_statuses("another member has taken over", |statuses| {
            (0..statuses.len()).find(|&n| n != old && has_announced(&statuses[n]))
        })
    }

    /// Waits until a key of a member's status has this value.
    #[track_caller]
    pub fn await_status(&self, member: usize, key: &str, value: impl Into<Value>) {
        let value = value.into();
        let what = format!("member {member} has {key} {value}");
        self.await_statuses(&what, |statuses| {
            (statuses[member][key] == value).then_some(())
        });
    }

    /// Waits until a member hears of an owner other than itself.
    #[track_caller]
    pub fn await_member(&self, member: usize) {
        self.await_statuses("a member has joined", |statuses| {
            let status = &statuses[member];
            (status["owner"].is_string() && status["owner"] != status["member"]).then_some(())
        });
    }

    /// Waits until the standby has as many flows as the owner. No more may be opened meanwhile.
    #[track_caller]
    pub fn replicated(&self) -> Roles {
        let Roles { owner, standby } = self.settled();
        self.await_statuses("the standby has every flow", |statuses| {
            (statuses[owner]["flows"] == statuses[standby]["flows"]).then_some(())
        });
        Roles { owner, standby }
    }

    /// Stops a member's process, until it gets SIGCONT.
    #[track_caller]
    pub fn pause(&self, member: usize) {
        self.members[member].signal(Signal::SIGSTOP);
        eventually("it is paused", || !is_awake(&self.members[member]));
    }

    /// The live TCP connections that a member counts as its own.
    #[track_caller]
    pub fn active(&self, member: usize) -> u64 {
        let metrics = self.members[member].metrics();
        metrics.count("outfall_connections_active", &[("protocol", "tcp")])
    }

    /// The target has seen the floating addresses, and no other.
    #[track_caller]
    pub fn assert_target_saw_only_the_floating_addresses(&self) {
        let sources = self.server.sources();
        let is_floating = |source| self.addresses.contains(source);
        assert!(
            !sources.is_empty() && sources.iter().all(is_floating),
            "the target saw {sources:?}"
        );
    }

    #[track_caller]
    fn await_statuses<T>(&self, what: &str, look: impl Fn(&[Value]) -> Option<T>) -> T {
        let mut statuses = Vec::new();
        let found = poll_for(PATIENCE, Duration::from_millis(50), || {
            statuses = (0..self.members.len()).map(|n| self.status(n)).collect();
            look(&statuses)
        });
        match found {
            Some(found) => found,
            None => panic!("not true after {PATIENCE:?}: {what}\n{}", json!(statuses)),
        }
    }
}

fn has_announced(status: &Value) -> bool {
    status["role"] == "owner" && status["announced"] == true
}

fn sole_owner(statuses: &[Value]) -> Option<usize> {
    let owners = statuses.iter().filter(|status| status["role"] == "owner");
    let announced = statuses.iter().position(has_announced);
    announced.filter(|_| owners.count() == 1)
}

/// A process that SIGSTOP has paused accepts a request, and never answers it.
fn is_awake(member: &Proxy) -> bool {
    member.has_run()
        && member.is_running()
        && fs::read_to_string(format!("/proc/{}/status", member.process().id()))
            .is_ok_and(|status| !status.contains("State:\tT"))
}
