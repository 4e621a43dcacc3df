//! Many connections to an echo server, each one verified and accounted for.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{Conversation, Stats};
use crate::{
    Host, Netns,
    net::{anywhere, dial},
};

/// The time between the exchanges of a long connection.
const HEARTBEAT: Duration = Duration::from_millis(100);

/// The side that sends the first FIN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closer {
    Client,
    /// For a server with [`Behaviour::EchoOnly`](super::Behaviour::EchoOnly)`(Load::MESSAGE)`.
    Target,
}

/// A load's shape. Start from [`Load::to`].
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub to: SocketAddr,
    /// It ends by itself after this many short connections.
    pub count: u64,
    /// Short connections at a time. Each makes one exchange.
    pub workers: u32,
    /// The pace of short connections, as far as the workers can keep it.
    pub per_second: Option<u32>,
    /// Long connections at a time. Each keeps making exchanges, and another follows it.
    pub long: u32,
    /// A long connection lasts between half of this and all of it.
    pub long_for: Duration,
    pub closer: Closer,
    /// A connection that is silent for this long is lost.
    pub patience: Duration,
    /// It ends early once this many are lost.
    pub most_lost: u64,
}

/// A load under way. Dropping it stops it.
pub struct RunningLoad {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    load: Load,
    sources: Vec<IpAddr>,
    start: Instant,
    tickets: AtomicU64,
    stopping: AtomicBool,
    stats: Mutex<Stats>,
}

impl Load {
    /// The bytes in one exchange.
    pub const MESSAGE: usize = 256;

    /// Short connections from four workers, as fast as they go, up to a million.
    pub fn to(to: SocketAddr) -> Self {
        Self {
            to,
            count: 1_000_000,
            workers: 4,
            per_second: None,
            long: 0,
            long_for: Duration::from_secs(2),
            closer: Closer::Client,
            patience: Duration::from_secs(10),
            most_lost: 20,
        }
    }

    /// Starts it, from all of `client`'s addresses of the right family in turn.
    pub fn start(self, client: &Host) -> RunningLoad {
        let mut sources = client.addresses().to_vec();
        sources.retain(|source| source.is_ipv4() == self.to.is_ipv4());
        assert!(!sources.is_empty(), "the client cannot reach {}", self.to);
        self.start_from(client, sources)
    }

    /// Starts it in any namespace, such as a Pod's, from the address that the routes pick.
    pub fn start_in(self, client: &Netns) -> RunningLoad {
        self.start_from(client, vec![anywhere(self.to).ip()])
    }

    fn start_from(self, client: &Netns, sources: Vec<IpAddr>) -> RunningLoad {
        let shared = Arc::new(Shared {
            load: self,
            sources,
            start: Instant::now(),
            tickets: AtomicU64::new(0),
            stopping: AtomicBool::new(false),
            stats: Mutex::default(),
        });
        let start = |n: u32| {
            let shared = shared.clone();
            client.spawn(move || {
                if n < self.workers {
                    shared.open_short()
                } else {
                    shared.open_long(n)
                }
            })
        };
        let threads = (0..self.workers + self.long).map(start).collect();
        RunningLoad { shared, threads }
    }

    /// Runs it until `count` is reached.
    pub fn run(self, client: &Host) -> Stats {
        self.start(client).join()
    }
}

impl RunningLoad {
    pub fn stats(&self) -> Stats {
        self.shared.stats.lock().unwrap().clone()
    }

    /// Opens no more connections, and brings the open ones to an orderly end.
    pub fn stop(self) -> Stats {
        self.shared.stop();
        self.join()
    }

    /// Waits until it ends by itself.
    pub fn join(mut self) -> Stats {
        for thread in self.threads.drain(..) {
            thread.join().expect("a load's worker");
        }
        self.stats()
    }
}

impl Drop for RunningLoad {
    fn drop(&mut self) {
        self.shared.stop();
    }
}

impl Shared {
    fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
    }

    fn running(&self) -> bool {
        !self.stopping.load(Ordering::Relaxed)
    }

    fn open_short(&self) {
        let Load {
            per_second, count, ..
        } = self.load;
        while self.running() {
            let ticket = self.tickets.fetch_add(1, Ordering::Relaxed);
            if ticket >= count {
                break;
            }
            // A timetable spreads them evenly, and makes up for a stall of the machine.
            if let Some(rate) = per_second {
                let due = Duration::from_secs(ticket) / rate;
                thread::sleep(due.saturating_sub(self.start.elapsed()));
            }
            self.converse(Duration::ZERO);
        }
        self.stop();
    }

    fn open_long(&self, seed: u32) {
        let mut random = fastrand::Rng::with_seed(seed.into());
        while self.running() {
            self.converse(self.load.long_for.mul_f64(0.5 + random.f64() / 2.0));
            thread::sleep(HEARTBEAT);
        }
    }

    fn converse(&self, length: Duration) {
        let serial = {
            let mut stats = self.stats.lock().unwrap();
            stats.opened += 1;
            stats.long += u64::from(!length.is_zero());
            stats.opened
        };
        let source = self.sources[serial as usize % self.sources.len()];
        let outcome = dial((source, 0).into(), self.load.to, self.load.patience)
            .map_err(|error| cause("connecting", &error))
            .and_then(|stream| {
                self.exchange(&stream, serial, length)
                    .map_err(|error| cause("in use", &error))
            });
        let mut stats = self.stats.lock().unwrap();
        stats.record(outcome);
        if stats.lost >= self.load.most_lost {
            self.stop();
        }
    }

    fn exchange(&self, stream: &TcpStream, serial: u64, length: Duration) -> io::Result<()> {
        let start = Instant::now();
        let mut seeds = fastrand::Rng::with_seed(serial);
        stream.echo(seeds.u64(..), Load::MESSAGE)?;
        while start.elapsed() < length && self.running() {
            thread::sleep(HEARTBEAT);
            stream.echo(seeds.u64(..), Load::MESSAGE)?;
        }
        match self.load.closer {
            Closer::Client => stream.finish(),
            Closer::Target => stream.expect_end(),
        }
    }
}

fn cause(stage: &str, error: &io::Error) -> String {
    let what = match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => "timed out".to_owned(),
        ErrorKind::InvalidData => "wrong bytes".to_owned(),
        other => other.to_string(),
    };
    format!("{what} while {stage}")
}
