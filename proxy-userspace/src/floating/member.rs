//! This proxy as a member of a group with floating addresses.

use std::{
    io,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
    time::Duration,
};

use proxy_common::floating::Lease;
use tokio::time::sleep;

use super::{
    KeyError, Keys, Priority, driver, election::Refusal, lease::clock, replication, shared::Shared,
    tasks,
};
use crate::{
    datapath::{self, Replica},
    model::{
        floating::{Departure, Floating, FloatingStatus},
        settings::Config,
    },
};

/// How long `outfall move` waits. A cloud can take most of a minute to move an address.
const MOVE_TIME: Duration = Duration::from_secs(120);
const AGES_EVERY: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(250)..=Duration::from_secs(10);

/// A config's `floating`, with its keys read.
#[derive(Clone)]
pub struct Settings {
    pub(super) floating: Floating,
    pub(super) key_path: PathBuf,
    pub(super) keys: Keys,
    pub(super) has_tunnel: bool,
    /// How often the ages of flows are replicated.
    pub(super) ages_every: Duration,
}

impl Settings {
    /// `None` without floating addresses. `file` is the config's path.
    pub fn load(config: &Config, file: &Path) -> Result<Option<Self>, KeyError> {
        let Some(floating) = config.floating.clone() else {
            return Ok(None);
        };
        let key_path = file.with_file_name("").join(&floating.key_file);
        let timeouts = config.timeouts;
        let shortest = (timeouts.udp.min(timeouts.tcp_established)).min(timeouts.tcp_half_closed);
        Ok(Some(Self {
            keys: Keys::load(&key_path)?,
            has_tunnel: config.policies.is_some(),
            ages_every: (shortest / 4).clamp(*AGES_EVERY.start(), *AGES_EVERY.end()),
            floating,
            key_path,
        }))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum MoveError {
    #[error("this proxy has no floating addresses, or is not listed as a member")]
    NoMember,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the move has not ended after {} s; `outfall status` on the members says why", MOVE_TIME.as_secs())]
    TimedOut,
}

/// It does nothing until it is configured. Dropping it leaves the lease to lapse.
pub struct Member {
    replica: Replica,
    node: Option<String>,
    running: Mutex<Option<Running>>,
}

struct Running {
    shared: Arc<Shared>,
    driver: JoinHandle<()>,
    replication: JoinHandle<()>,
}

impl Member {
    pub fn new(replica: Replica, node: Option<String>) -> Self {
        Self {
            replica,
            node,
            running: Mutex::default(),
        }
    }

    /// Call it once the datapath has the same config. It may block.
    pub fn configure(&self, settings: Option<Settings>) -> io::Result<()> {
        let Some(settings) = settings else {
            self.leave();
            return self.clear().map_err(io::Error::other);
        };
        let keys = Some(settings.keys.tunnel_keys());
        (self.replica.set_tunnel_keys(keys)).map_err(io::Error::other)?;
        let mut running = self.running();
        if let Some(Running { shared, .. }) = &*running {
            shared.tell(|state| state.settings = settings);
            return Ok(());
        }
        let (replica, node) = (self.replica.clone(), self.node.clone());
        let shared = Arc::new(Shared::new(replica, node, settings, Priority::Reluctant)?);
        let spawn = |name: &str, work: Box<dyn FnOnce() + Send>| {
            thread::Builder::new().name(name.into()).spawn(work)
        };
        let replication = spawn(
            "replication",
            Box::new(replication::prepare(shared.clone())?),
        )?;
        spawn("announce", Box::new(tasks::prepare(shared.clone())?))?;
        let driver = spawn("heartbeat", Box::new(driver::prepare(shared.clone())?))?;
        *running = Some(Running {
            shared,
            driver,
            replication,
        });
        Ok(())
    }

    /// Drops what an earlier config left in the kernel.
    fn clear(&self) -> Result<(), datapath::Error> {
        self.replica.set_lease(&Lease::default())?;
        self.replica.set_tunnel_keys(None)?;
        if self.replica.globals()?.floating > 0 {
            self.replica.doubt()?;
            self.replica.forget_doubted()?;
        }
        Ok(())
    }

    /// Tells the others that this member goes, and blocks until it has. A standby takes over at
    /// once. An owner that has none keeps its lease.
    pub fn leave(&self) {
        let running = self.running().take();
        if let Some(running) = running {
            running.shared.tell(|state| state.is_stopping = true);
            let _ = (running.driver.join(), running.replication.join());
        }
    }

    pub fn set_priority(&self, priority: Priority) {
        let shared = self
            .shared()
            .filter(|shared| shared.state().priority != priority);
        shared.inspect(|shared| shared.tell(|state| state.priority = priority));
    }

    /// Whether one of its threads has panicked. The process should then end, as in a crash.
    pub fn has_failed(&self) -> bool {
        let has_ended =
            |running: &Running| running.driver.is_finished() || running.replication.is_finished();
        self.running().as_ref().is_some_and(has_ended)
    }

    /// `None` without floating addresses. With `is_leaving`, this also has the addresses moved.
    pub fn departure(&self, is_leaving: bool) -> Option<Departure> {
        if is_leaving {
            self.set_priority(Priority::Leaving);
        }
        let shared = self.shared()?;
        let state = shared.state();
        let moved_flows = state.moved_flows;
        Some(match &state.election {
            Some(election) => election.departure(clock(), is_leaving, moved_flows),
            None => Departure::Free { moved_flows },
        })
    }

    /// `None` without floating addresses.
    pub fn status(&self) -> Option<FloatingStatus> {
        let shared = self.shared()?;
        let (state, now) = (shared.state(), clock());
        let lags = state.lags.values().map(|lag| {
            let awaited = lag.awaited_since.map(|since| now.saturating_sub(since));
            lag.last.max(awaited.unwrap_or_default())
        });
        let election = state.election.as_ref().map(|election| election.status());
        Some(FloatingStatus {
            addresses: state.settings.floating.addresses.clone(),
            flows: state.flows,
            replication_lag_seconds: lags.max().map(|lag| lag.as_micros() as f64 / 1e6),
            moves: state.moves.clone(),
            rejected: state.rejected.clone(),
            problem: state.problem().cloned(),
            ..election.unwrap_or_default()
        })
    }

    /// Has the owner hand over, and waits until the next has announced the addresses.
    pub async fn move_addresses(&self, to: Option<IpAddr>) -> Result<FloatingStatus, MoveError> {
        let shared = self.shared().ok_or(MoveError::NoMember)?;
        let asked = shared.tell(|state| Some(state.election.as_mut()?.request_move(to)));
        let (former, _request) = (asked.ok_or(MoveError::NoMember)??, Request(&shared));
        let began = clock();
        while clock() < began + MOVE_TIME {
            let status = self.status().ok_or(MoveError::NoMember)?;
            let has_moved = |owner| to.map_or(owner != former, |to| to == owner);
            if status.announced && status.owner.is_some_and(has_moved) {
                return Ok(status);
            }
            // A request lapses when the owner announces itself anew.
            shared.tell(|state| match &mut state.election {
                Some(election) if election.status().owner == Some(former) => {
                    election.request_move(to).map(drop)
                }
                _ => Ok(()),
            })?;
            sleep(Duration::from_millis(10)).await;
        }
        Err(MoveError::TimedOut)
    }

    fn running(&self) -> MutexGuard<'_, Option<Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn shared(&self) -> Option<Arc<Shared>> {
        Some(self.running().as_ref()?.shared.clone())
    }
}

/// Withdraws a request for a move when its caller has gone.
struct Request<'a>(&'a Shared);

impl Drop for Request<'_> {
    fn drop(&mut self) {
        self.0.tell(|state| {
            state
                .election
                .iter_mut()
                .for_each(|election| election.withdraw_request())
        });
    }
}
