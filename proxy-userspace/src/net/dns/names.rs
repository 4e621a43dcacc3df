//! Name lookups that nobody waits for.
//!
//! Cluster DNS may be leaving with the very node that is drained. So a caller gets the last
//! answer at once, and each name has a task that sleeps until a newer one is due.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::{Notify, Semaphore},
    task::AbortHandle,
    time::{Instant, sleep_until, timeout},
};
use tracing::{info, warn};

use super::{Found, Resolver, Unresolved};

const MIN_TTL: Duration = Duration::from_secs(1);
const MAX_TTL: Duration = Duration::from_secs(3600);
/// Zones ask for up to hours, and a name that has been mended should not wait for that.
const MAX_NEGATIVE_TTL: Duration = Duration::from_secs(10);
/// The least pause of [`Purpose::Probes`] while nobody asks, after a good lookup and a bad one.
const IDLE: Duration = Duration::from_secs(300);
const IDLE_RETRY: Duration = Duration::from_secs(30);

/// Lookups at once. Names whose last lookup brought nothing have a queue of their own, so that
/// they cannot delay the others.
const LOOKUPS: usize = 32;
const RETRIES: usize = 16;
/// The least time that a fruitless retry keeps its permit, which bounds their rate.
const RETRY_PACE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A name is looked up whenever it expires, and a denial takes its addresses away.
    Targets,
    /// A name follows its TTL only while it is asked for, and no denial takes its addresses away.
    Probes,
}

/// The latest addresses of some names. Clones share them.
#[derive(Clone)]
pub struct Names {
    shared: Arc<Shared>,
    followed: Arc<Mutex<HashMap<String, Followed>>>,
}

struct Shared {
    resolver: Resolver,
    purpose: Purpose,
    lookups: Semaphore,
    retries: Semaphore,
    changes: AtomicU64,
}

struct Followed {
    entry: Arc<Entry>,
    task: AbortHandle,
}

impl Drop for Followed {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Entry {
    state: Mutex<State>,
    wanted: Notify,
}

struct State {
    answer: Result<Vec<IpAddr>, Unresolved>,
    /// `None` while a lookup is queued or under way.
    expires: Option<Instant>,
}

impl Names {
    pub fn new(resolver: Resolver, purpose: Purpose) -> Self {
        let shared = Shared {
            resolver,
            purpose,
            lookups: Semaphore::new(LOOKUPS),
            retries: Semaphore::new(RETRIES),
            changes: AtomicU64::new(0),
        };
        Self {
            shared: Arc::new(shared),
            followed: Arc::default(),
        }
    }

    /// Begins to look `host` up, unless it is known or an address. Needs a tokio runtime.
    pub fn follow(&self, host: &str) {
        let mut followed = lock(&self.followed);
        if followed.contains_key(host) || host.parse::<IpAddr>().is_ok() {
            return;
        }
        let entry = Arc::new(Entry {
            state: Mutex::new(State {
                answer: Err(Unresolved::Pending),
                expires: None,
            }),
            wanted: Notify::new(),
        });
        let task = tokio::spawn(renew(self.shared.clone(), host.to_owned(), entry.clone()));
        let task = task.abort_handle();
        followed.insert(host.to_owned(), Followed { entry, task });
    }

    /// Forgets all other names.
    pub fn keep_only(&self, hosts: &HashSet<&str>) {
        lock(&self.followed).retain(|host, _| hosts.contains(host.as_str()));
    }

    /// The addresses of a followed name, sorted and never none. An address stands for itself.
    pub fn get(&self, host: &str) -> Result<Vec<IpAddr>, Unresolved> {
        if let Ok(address) = host.parse() {
            return Ok(vec![address]);
        }
        let followed = lock(&self.followed);
        let entry = &followed.get(host).ok_or(Unresolved::Pending)?.entry;
        let mut state = lock(&entry.state);
        if state.expires.take_if(|at| *at <= Instant::now()).is_some() {
            entry.wanted.notify_one();
        }
        state.answer.clone()
    }

    /// Grows whenever [`Names::get`] would tell something new.
    pub fn changes(&self) -> u64 {
        self.shared.changes.load(Ordering::Acquire)
    }
}

async fn renew(shared: Arc<Shared>, host: String, entry: Arc<Entry>) {
    let mut history = History::default();
    loop {
        let had_failed = history.failure.is_some();
        let queue = if had_failed {
            &shared.retries
        } else {
            &shared.lookups
        };
        let permit = queue.acquire().await;
        let began = Instant::now();
        // Boxed, so that a sleeping name holds no room for a lookup.
        let result = Box::pin(shared.resolver.look_up(&host, history.good.as_ref())).await;
        let was_stale = history.is_stale();
        let ttl = history.learn(result, shared.purpose);
        match &history.failure {
            Some(cause) if history.is_stale() && !was_stale => {
                warn!(name = host, "keeping the last good addresses: {cause}");
            }
            None if was_stale => info!(name = host, "the name resolves again"),
            _ => {}
        }
        let expires = Instant::now() + ttl;
        shared.publish(&entry, history.answer(), expires);

        if had_failed && history.failure.is_some() {
            sleep_until(began + RETRY_PACE).await;
        }
        drop(permit);
        match shared.purpose {
            Purpose::Targets => sleep_until(expires).await,
            Purpose::Probes => {
                let idle = history.failure.as_ref().map_or(IDLE, |_| IDLE_RETRY);
                let _ = timeout(idle.max(ttl), entry.wanted.notified()).await;
            }
        }
        lock(&entry.state).expires = None;
    }
}

impl Shared {
    fn publish(&self, entry: &Entry, answer: Result<Vec<IpAddr>, Unresolved>, expires: Instant) {
        let mut state = lock(&entry.state);
        state.expires = Some(expires);
        if state.answer != answer {
            state.answer = answer;
            self.changes.fetch_add(1, Ordering::Release);
        }
    }
}

/// What the lookups of one name have brought so far.
#[derive(Default)]
pub(super) struct History {
    good: Option<Found>,
    /// Why the last lookup brought no address.
    failure: Option<Unresolved>,
}

impl History {
    /// Returns how long it is until the next lookup.
    pub fn learn(&mut self, result: Result<Found, Unresolved>, purpose: Purpose) -> Duration {
        match result {
            Ok(found) => {
                self.failure = None;
                self.good.insert(found).ttl.clamp(MIN_TTL, MAX_TTL)
            }
            Err(Unresolved::Denied { exists, ttl }) => {
                self.good.take_if(|_| purpose == Purpose::Targets);
                // A cache counts its TTL down, and that is no news.
                self.failure = Some(Unresolved::Denied {
                    exists,
                    ttl: Duration::ZERO,
                });
                ttl.clamp(MIN_TTL, MAX_NEGATIVE_TTL)
            }
            Err(failure) => {
                self.failure = Some(failure);
                MIN_TTL
            }
        }
    }

    pub fn answer(&self) -> Result<Vec<IpAddr>, Unresolved> {
        match &self.good {
            Some(found) => Ok(found.addresses.clone()),
            None => Err(self.failure.clone().unwrap_or(Unresolved::Pending)),
        }
    }

    fn is_stale(&self) -> bool {
        self.good.is_some() && self.failure.is_some()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
