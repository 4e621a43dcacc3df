//! What a member's three threads, and the proxy, have in common.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
    os::unix::net::UnixDatagram,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::sync::watch;

use super::{
    Settings,
    announce::Announcement,
    election::{Audit, Election, Facts, Priority, Replication},
};
use crate::{
    datapath::Replica,
    model::floating::{MoveReason, Rejection},
};

pub struct Shared {
    pub replica: Replica,
    /// Its name in Kubernetes.
    pub node: Option<String>,
    /// The election's duties, for the other two threads.
    pub orders: watch::Sender<Orders>,
    pub announcement: watch::Sender<Option<Announcement>>,
    /// Its second end is readable when the election has news.
    pub bell: (UnixDatagram, UnixDatagram),
    state: Mutex<State>,
}

/// Heartbeats wait for its lock, so nothing slow happens under it.
pub struct State {
    pub settings: Settings,
    /// `None` until this proxy has been listed as a member.
    pub election: Option<Election>,
    pub facts: Facts,
    /// What the proxy says. A fault can lower it in `facts`.
    pub priority: Priority,
    pub is_stopping: bool,
    /// How many flows were live when this member was last done yielding.
    pub moved_flows: u64,
    pub flows: u64,
    pub lags: BTreeMap<IpAddr, Lag>,
    pub moves: BTreeMap<MoveReason, u64>,
    pub rejected: BTreeMap<Rejection, u64>,
    problems: BTreeMap<Part, String>,
}

/// Of one stream.
#[derive(Clone, Copy, Default)]
pub struct Lag {
    /// How long the last confirmation took.
    pub last: Duration,
    /// When the oldest that is still awaited was asked for.
    pub awaited_since: Option<Duration>,
}

/// What can have a problem, the gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Network,
    Lease,
    Listener,
    Announcement,
    Stream,
    Keys,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Orders {
    /// This member's address and port.
    pub local: Option<SocketAddr>,
    pub peers: Vec<IpAddr>,
    pub replication: Replication,
    /// The addresses to ping, and how often.
    pub pings: Option<(Vec<IpAddr>, Duration)>,
    pub audit: Option<Audit>,
    /// While this member owns the flows of a tunnel, the last epoch that it has announced. Its
    /// first keepalives may be lost until the network has followed.
    pub tunnel: Option<u64>,
    pub is_over: bool,
}

impl Shared {
    pub fn new(
        replica: Replica,
        node: Option<String>,
        settings: Settings,
        priority: Priority,
    ) -> io::Result<Self> {
        let bell = UnixDatagram::pair()?;
        bell.0.set_nonblocking(true)?;
        bell.1.set_nonblocking(true)?;
        let state = State {
            settings,
            election: None,
            facts: Facts::default(),
            priority,
            is_stopping: false,
            moved_flows: 0,
            flows: 0,
            lags: BTreeMap::new(),
            moves: MoveReason::ALL.map(|reason| (reason, 0)).into(),
            rejected: Rejection::ALL.map(|reason| (reason, 0)).into(),
            problems: BTreeMap::new(),
        };
        Ok(Self {
            replica,
            node,
            orders: watch::Sender::default(),
            announcement: watch::Sender::default(),
            bell,
            state: Mutex::new(state),
        })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a change that the election must hear of at once.
    pub fn tell<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.ring();
        result
    }

    pub fn ring(&self) {
        // If its queue is full, it has been rung already.
        let _ = self.bell.0.send(&[0]);
    }
}

impl State {
    pub fn reject(&mut self, rejection: Rejection) {
        *self.rejected.entry(rejection).or_default() += 1;
    }

    /// Sets or clears a part's problem, and logs each new one once.
    pub fn note(&mut self, part: Part, problem: Option<String>) {
        match problem {
            Some(problem) if self.problems.get(&part) != Some(&problem) => {
                tracing::warn!("floating addresses: {problem}");
                self.problems.insert(part, problem);
            }
            Some(_) => {}
            None => _ = self.problems.remove(&part),
        }
    }

    pub fn problem(&self) -> Option<&String> {
        self.problems.values().next()
    }
}
