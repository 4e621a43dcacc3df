//! Name lookups that nobody waits for.
//!
//! Cluster DNS may be leaving with the very node that is drained. So a caller gets the last good
//! answer at once, and a newer one is fetched behind its back.

use std::{
    collections::{HashMap, VecDeque},
    io,
    net::{IpAddr, ToSocketAddrs},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

/// The most lookups under way at once.
const THREADS: usize = 16;
/// The pause before a name that has never resolved is tried again.
const RETRY: Duration = Duration::from_secs(1);

type Resolve = dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync;

/// Why a name has no address yet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unresolved {
    #[error("the name lookup has not answered")]
    Pending,
    #[error("the name does not resolve: {0}")]
    Failed(String),
}

/// The last good addresses of some names. Clones share them.
#[derive(Clone)]
pub struct Names {
    resolve: Arc<Resolve>,
    table: Arc<Mutex<Table>>,
}

#[derive(Default)]
struct Table {
    entries: HashMap<String, Entry>,
    queue: VecDeque<String>,
    threads: usize,
}

struct Entry {
    answer: Result<Vec<IpAddr>, Unresolved>,
    /// When its last lookup ended; `None` while one is queued or under way.
    looked_up: Option<Instant>,
}

impl Names {
    /// Looks names up as the system does, by `/etc/hosts` and `/etc/resolv.conf`.
    pub fn system() -> Self {
        Self::with(|host| Ok((host, 0).to_socket_addrs()?.map(|a| a.ip()).collect()))
    }

    /// Looks names up with `resolve`, which may block.
    pub fn with(resolve: impl Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync + 'static) -> Self {
        Self {
            resolve: Arc::new(resolve),
            table: Arc::default(),
        }
    }

    /// The last good addresses of `host`, never none. Starts a lookup if the last one is older
    /// than `max_age`. An address stands for itself.
    pub fn get(&self, host: &str, max_age: Duration) -> Result<Vec<IpAddr>, Unresolved> {
        if let Ok(address) = host.parse() {
            return Ok(vec![address]);
        }
        let mut table = self.lock();
        let answer = match table.entries.get(host) {
            Some(Entry { answer, looked_up }) => {
                let max_age = if answer.is_ok() { max_age } else { RETRY };
                if looked_up.is_none_or(|at| at.elapsed() < max_age) {
                    return answer.clone();
                }
                answer.clone()
            }
            None => Err(Unresolved::Pending),
        };
        let mut entry = Entry {
            answer: answer.clone(),
            looked_up: None,
        };
        table.queue.push_back(host.to_owned());
        if table.threads < THREADS {
            // Not tokio's blocking pool: a runtime waits for that when the process exits.
            let names = self.clone();
            let thread = std::thread::Builder::new().name("lookup".into());
            match thread.spawn(move || names.work()) {
                Ok(_) => table.threads += 1,
                Err(_) => {
                    table.queue.pop_back();
                    entry.looked_up = Some(Instant::now());
                }
            }
        }
        table.entries.insert(host.to_owned(), entry);
        answer
    }

    /// Forgets the names that `keep` rejects.
    pub fn retain(&self, keep: impl Fn(&str) -> bool) {
        let mut table = self.lock();
        table.entries.retain(|host, _| keep(host));
        table.queue.retain(|host| keep(host));
    }

    fn work(&self) {
        let mut table = self.lock();
        while let Some(host) = table.queue.pop_front() {
            drop(table);
            let answer = match (self.resolve)(&host) {
                Ok(found) if found.is_empty() => Err(Unresolved::Failed("no address".into())),
                Ok(found) => Ok(found),
                Err(error) => Err(Unresolved::Failed(error.to_string())),
            };
            table = self.lock();
            if let Some(entry) = table.entries.get_mut(&host) {
                entry.looked_up = Some(Instant::now());
                if answer.is_ok() || entry.answer.is_err() {
                    entry.answer = answer;
                }
            }
        }
        table.threads -= 1;
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
