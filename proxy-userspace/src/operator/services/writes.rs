//! Carries out the differences that a reconcile has found, a few at a time, while the next reconciles run.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    future::pending,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use tokio::task::JoinSet;
use tracing::warn;

use crate::operator::cache::Error;

const AT_ONCE: usize = 16;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
const STUCK_AFTER: u32 = 4;

pub struct Write {
    object: String,
    /// A digest of the object's version and of what is wanted of it; none if it is missing.
    basis: Option<u64>,
    work: BoxFuture<'static, Result<(), Error>>,
}

impl Write {
    /// `work` runs until it has succeeded once for this `version` of the object and this `wish`.
    pub fn new(
        object: String,
        version: Option<&str>,
        wanted: impl Hash,
        work: impl Future<Output = Result<(), Error>> + Send + 'static,
    ) -> Self {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let basis = version.map(|version| hasher.hash_one((version, wanted)));
        Self {
            object,
            basis,
            work: Box::pin(work),
        }
    }
}

enum LastWrite {
    Done(Option<u64>),
    Failed {
        times: u32,
        retry: Instant,
        cause: Option<String>,
    },
}

#[derive(Default)]
pub struct Writes {
    queue: VecDeque<Write>,
    running: JoinSet<(String, Option<u64>, Result<(), Error>)>,
    under_way: HashSet<String>,
    past: HashMap<String, LastWrite>,
}

impl Writes {
    /// Replaces all that has not begun. The most urgent come first.
    pub fn plan(&mut self, mut writes: Vec<Write>) {
        let now = Instant::now();
        let objects: HashSet<_> = writes.iter().map(|write| &write.object).collect();
        self.past.retain(|object, _| objects.contains(object));
        writes.retain(|write| match self.past.get(&write.object) {
            _ if self.under_way.contains(&write.object) => false,
            Some(LastWrite::Done(basis)) => basis.is_none() || *basis != write.basis,
            Some(LastWrite::Failed { retry, .. }) => now >= *retry,
            None => true,
        });
        self.queue = writes.into();
    }

    /// Why the last write of an object failed.
    pub fn failure(&self, object: &str) -> Option<&str> {
        match self.past.get(object)? {
            LastWrite::Failed { cause, .. } => cause.as_deref(),
            LastWrite::Done(_) => None,
        }
    }

    /// Whether an object's writes have been refused for some seconds.
    pub fn is_stuck(&self, object: &str) -> bool {
        matches!(
            self.past.get(object),
            Some(LastWrite::Failed { times, cause: Some(_), .. }) if *times >= STUCK_AFTER
        )
    }

    /// Works through the queue, and never ends. Dropping the future loses nothing.
    pub async fn run(&mut self) {
        loop {
            while self.running.len() < AT_ONCE
                && let Some(Write {
                    object,
                    basis,
                    work,
                }) = self.queue.pop_front()
            {
                self.under_way.insert(object.clone());
                self.running
                    .spawn(async move { (object, basis, work.await) });
            }
            match self.running.join_next().await {
                Some(Ok((object, basis, outcome))) => self.note(object, basis, outcome),
                Some(Err(failure)) => std::panic::resume_unwind(failure.into_panic()),
                None => pending().await,
            }
        }
    }

    fn note(&mut self, object: String, basis: Option<u64>, outcome: Result<(), Error>) {
        self.under_way.remove(&object);
        let past = outcome.map_or_else(
            |error| self.failed(&object, &error),
            |()| LastWrite::Done(basis),
        );
        self.past.insert(object, past);
    }

    fn failed(&self, object: &str, error: &Error) -> LastWrite {
        let cause = (!error.is_stale()).then(|| error.to_string());
        if cause.is_some() && self.failure(object) != cause.as_deref() {
            warn!("cannot write {object}, and will keep trying: {error}");
        }
        let times = match self.past.get(object) {
            Some(LastWrite::Failed { times, .. }) => times.saturating_add(1),
            _ => 1,
        };
        let retry = Instant::now() + (FIRST_RETRY * times).min(LONGEST_RETRY);
        LastWrite::Failed {
            times,
            retry,
            cause,
        }
    }
}
