//! Requests at a steady pace, none of which is ever tried twice.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::Wire;
use crate::Stats;

const WORKERS: u32 = 8;
const LONGEST: Duration = Duration::from_secs(600);
/// A POST, which no client would repeat by itself.
const LINE: &str = "POST /apis/authentication.k8s.io/v1/selfsubjectreviews";
const BODY: &str = r#"{"apiVersion":"authentication.k8s.io/v1","kind":"SelfSubjectReview"}"#;

/// Each asks the API server who calls, and must get the answer `user`.
#[derive(Clone, Copy)]
pub struct Requests {
    pub user: &'static str,
    pub per_second: u32,
    /// How many a connection carries, unless it is closed sooner.
    pub per_connection: u64,
}

/// Dropping it stops it.
pub struct RunningRequests {
    stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<Vec<Result<(), String>>>>,
}

impl Requests {
    pub fn start(
        self,
        connect: impl Fn() -> io::Result<Wire> + Clone + Send + 'static,
    ) -> RunningRequests {
        let stopping = Arc::<AtomicBool>::default();
        let start = |number| {
            let (connect, stopping) = (connect.clone(), stopping.clone());
            thread::spawn(move || self.work(number, &connect, &stopping))
        };
        let threads = (0..WORKERS).map(start).collect();
        RunningRequests { stopping, threads }
    }

    fn work(
        self,
        number: u32,
        connect: &dyn Fn() -> io::Result<Wire>,
        stopping: &AtomicBool,
    ) -> Vec<Result<(), String>> {
        let (start, mut kept, mut outcomes) = (Instant::now(), None, Vec::new());
        while !stopping.load(Ordering::Relaxed) && start.elapsed() < LONGEST {
            let turn = outcomes.len() as u32 * WORKERS + number;
            thread::sleep(
                (Duration::from_secs(turn.into()) / self.per_second)
                    .saturating_sub(start.elapsed()),
            );
            let wire = kept
                .take()
                .filter(|_| !(outcomes.len() as u64).is_multiple_of(self.per_connection));
            let outcome = wire
                .map_or_else(connect, Ok)
                .and_then(|wire| self.exchange(wire));
            outcomes.push(
                outcome
                    .map(|wire| kept = wire)
                    .map_err(|error| error.to_string()),
            );
        }
        outcomes
    }

    /// Gives the connection back if it stays open.
    fn exchange(self, mut wire: Wire) -> io::Result<Option<Wire>> {
        let length = format!("Content-Length: {}", BODY.len());
        wire.ask(LINE, &[&length, "Content-Type: application/json"])?;
        wire.try_send(BODY)?;
        let answer = wire.response()?;
        if answer.status != 201 || answer.json()["status"]["userInfo"]["username"] != self.user {
            return Err(io::Error::other(format!("status {}", answer.status)));
        }
        Ok((answer.header("connection") != Some("close")).then_some(wire))
    }
}

impl RunningRequests {
    /// The stats counts requests.
    pub fn stop(mut self) -> Stats {
        self.stopping.store(true, Ordering::Relaxed);
        let mut stats = Stats::default();
        for thread in self.threads.drain(..) {
            for outcome in thread.join().expect("a worker's thread") {
                stats.opened += 1;
                stats.record(outcome);
            }
        }
        stats
    }
}

impl Drop for RunningRequests {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
    }
}
