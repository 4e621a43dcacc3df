//! Thousands of connections and UDP flows to an echo server, on one thread, with every byte
//! verified.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use mio::{Events, Poll};

use super::{Census, Kind, connection::Connection, echo::wait};
use crate::{Netns, PATIENCE, eventually, stretched, within};

/// How often the timers are looked at.
const TICK: Duration = Duration::from_millis(10);
/// So many are opened in one tick at most, which spreads their exchanges over time.
const BURST: usize = 25;

/// A crowd's shape. Start from [`Crowd::to`].
#[derive(Clone, Debug)]
pub struct Crowd {
    /// The connections take these in turn.
    pub fronts: Vec<SocketAddr>,
    pub busy: usize,
    pub idle: usize,
    pub udp: usize,
    /// The rate of new short connections.
    pub per_second: u32,
    /// Between the exchanges of a busy connection or a UDP flow, and the two of a short one.
    pub pause: Duration,
    /// A connection that waits this long for an answer is lost.
    pub patience: Duration,
}

/// A crowd under way. Dropping it stops it.
pub struct RunningCrowd {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<Census>>,
}

#[derive(Default)]
struct Shared {
    is_open: AtomicBool,
    is_stopping: AtomicBool,
    short: AtomicU64,
    /// Every exchange that began before this is over.
    progress: Mutex<Option<Instant>>,
}

impl Crowd {
    /// A few of each kind that lasts, and no short connections.
    pub fn to(fronts: impl Into<Vec<SocketAddr>>) -> Self {
        Self {
            fronts: fronts.into(),
            busy: 8,
            idle: 8,
            udp: 4,
            per_second: 0,
            pause: Duration::from_millis(100),
            patience: PATIENCE,
        }
    }

    /// Starts it, and waits until all but the short connections have made an exchange or failed.
    #[track_caller]
    pub fn start(self, client: &Netns) -> RunningCrowd {
        let shared = Arc::<Shared>::default();
        let for_thread = shared.clone();
        let thread = client.spawn(move || self.run(&for_thread).expect("the crowd's sockets"));
        let running = RunningCrowd {
            shared,
            thread: Some(thread),
        };
        eventually("the crowd's connections are open", || {
            running.shared.is_open.load(Relaxed)
        });
        running
    }

    fn run(&self, shared: &Shared) -> io::Result<Census> {
        let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(1024));
        let (mut open, mut fates) = (BTreeMap::<usize, Connection>::new(), Vec::new());
        let mut unopened = [
            vec![Kind::Udp; self.udp],
            vec![Kind::Busy; self.busy],
            vec![Kind::Idle; self.idle],
        ]
        .concat();
        let (start, patience) = (Instant::now(), stretched(self.patience));
        let (mut next_tick, mut is_finishing) = (start, false);

        while !(is_finishing && open.is_empty()) {
            let until_tick = next_tick.saturating_duration_since(Instant::now());
            wait(&mut poll, &mut events, until_tick)?;
            for event in &events {
                if let Some(connection) = open.get_mut(&event.token().0) {
                    connection.on_event();
                }
            }
            let now = Instant::now();
            if now < next_tick {
                continue;
            }
            next_tick = now + TICK;

            if !is_finishing && shared.is_stopping.load(Relaxed) {
                is_finishing = true;
                open.values_mut().for_each(Connection::finish);
            }
            let short_due = ((now - start).as_secs_f64() * f64::from(self.per_second)) as u64;
            for _ in (0..BURST).take_while(|_| !is_finishing) {
                let kind = match unopened.pop() {
                    Some(kind) => kind,
                    None if shared.short.load(Relaxed) < short_due => Kind::Short,
                    None => break,
                };
                shared
                    .short
                    .fetch_add((kind == Kind::Short).into(), Relaxed);
                let serial = open.len() + fates.len();
                let to = self.fronts[serial % self.fronts.len()];
                let pause = (kind != Kind::Idle).then_some(self.pause);
                let connection = Connection::open(kind, to, pause, serial, poll.registry())?;
                open.insert(serial, connection);
            }
            let ended = open.extract_if(.., |_, connection| {
                connection.on_tick(now, patience);
                connection.has_ended()
            });
            fates.extend(ended.map(|(_, connection)| connection.into_fate()));
            let progress = open.values().filter_map(Connection::progress).min();
            *shared.progress.lock().unwrap() = progress.or(Some(now));
            if !shared.is_open.load(Relaxed) && unopened.is_empty() {
                let is_open = !open.values().any(Connection::is_opening);
                shared.is_open.store(is_open, Relaxed);
            }
        }
        Ok(Census(fates))
    }
}

impl RunningCrowd {
    /// Waits until it has opened so many more short connections.
    #[track_caller]
    pub fn await_short(&self, count: u64) {
        let wanted = self.shared.short.load(Relaxed) + count;
        eventually("the crowd opens more connections", || {
            self.shared.short.load(Relaxed) >= wanted
        });
    }

    /// Waits until each exchange that is under way has been answered, or its connection is lost.
    #[track_caller]
    pub fn await_answers(&self) {
        let now = Some(Instant::now());
        within(2 * PATIENCE, "the crowd gets its answers", || {
            (*self.shared.progress.lock().unwrap() > now).then_some(())
        });
    }

    /// Has each connection and flow make one more exchange, and close.
    pub fn stop(mut self) -> Census {
        let thread = self.thread.take().expect("it is stopped only once");
        drop(self);
        thread.join().expect("the crowd's thread")
    }
}

impl Drop for RunningCrowd {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Relaxed);
    }
}
