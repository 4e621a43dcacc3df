//! What clients do while the proxies are disturbed: short connections, and long transfers.

use std::{
    io,
    net::{SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{Cluster, Pod, SERVICE};
use crate::{Conversation, HTTP_PORT, Load, Stats, proxy::Metrics, traffic::RunningLoad};

const BLOCK: usize = 8 * 1024;
const BLOCK_INTERVAL: Duration = Duration::from_millis(100);
const MOST_TRANSFERS: usize = 60;

/// Traffic to the Service of [`Cluster::values`], whose target must be an echo server.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// The nodes whose clients take part.
    pub nodes: &'static [usize],
    /// The pace of new connections, over all these nodes.
    pub per_second: u32,
    /// If set, every proxy carries a transfer that lasts at least this long.
    pub transfers: Option<Duration>,
}

/// A workload under way. Dropping it stops it.
pub struct RunningWorkload {
    start: Instant,
    loads: Vec<RunningLoad>,
    transfers: Vec<JoinHandle<io::Result<()>>>,
    transfers_may_end: Arc<AtomicBool>,
}

/// What became of a workload.
#[derive(Debug)]
pub struct Carried {
    /// The short connections of each node.
    pub short: Vec<Stats>,
    /// Short connections opened in a second, on average.
    pub per_second: u64,
    pub transfers: Stats,
}

impl Workload {
    pub fn start(self, cluster: &Cluster) -> RunningWorkload {
        self.start_at(cluster, cluster.front(), SERVICE, &cluster.proxies())
    }

    /// For another Service: its address, its name in the proxies' config, and those proxies.
    pub fn start_at(
        self,
        cluster: &Cluster,
        front: SocketAddr,
        service: &str,
        proxies: &[Pod],
    ) -> RunningWorkload {
        let clients: Vec<_> = self.nodes.iter().map(|&n| cluster.client(n)).collect();
        let transfers_may_end = Arc::new(AtomicBool::new(false));
        let mut transfers = Vec::new();
        if let Some(length) = self.transfers {
            // kube-proxy picks at random, so it takes an unknown number to reach them all.
            while !proxies
                .iter()
                .all(|proxy| carries_a_connection(proxy, service))
            {
                assert!(transfers.len() < MOST_TRANSFERS, "a proxy is not routed");
                for client in &clients {
                    let (stream, may_end) = (client.connect(front), transfers_may_end.clone());
                    transfers.push(thread::spawn(move || transfer(&stream, length, &may_end)));
                }
                thread::sleep(BLOCK_INTERVAL);
            }
        }
        let load = Load {
            workers: 48,
            per_second: Some(self.per_second / clients.len() as u32),
            patience: Duration::from_secs(5),
            most_lost: 1_000,
            ..Load::to(front)
        };
        RunningWorkload {
            start: Instant::now(),
            loads: clients.iter().map(|client| load.start_in(client)).collect(),
            transfers,
            transfers_may_end,
        }
    }
}

fn carries_a_connection(proxy: &Pod, service: &str) -> bool {
    let metrics = Metrics(proxy.http("GET", proxy.at(HTTP_PORT), "/metrics").body);
    let labels = [("service", service), ("protocol", "tcp")];
    metrics.count("outfall_connections_active", &labels) > 0
}

/// Sends seeded blocks without a break, and verifies each as it comes back.
fn transfer(stream: &TcpStream, length: Duration, may_end: &AtomicBool) -> io::Result<()> {
    let start = Instant::now();
    let mut seeds = fastrand::Rng::with_seed(stream.local_addr()?.port().into());
    while start.elapsed() < length || !may_end.load(Ordering::Relaxed) {
        stream.echo(seeds.u64(..), BLOCK)?;
        thread::sleep(BLOCK_INTERVAL);
    }
    stream.finish()
}

impl RunningWorkload {
    /// Lets each transfer end once it has lasted its length. Until this call they all go on.
    pub fn release_transfers(&self) {
        self.transfers_may_end.store(true, Ordering::Relaxed);
    }

    /// Waits for the transfers, and then stops the short connections.
    pub fn finish(mut self) -> Carried {
        self.release_transfers();
        let mut transfers = Stats::default();
        for thread in self.transfers.drain(..) {
            let outcome = thread.join().expect("a transfer's thread");
            transfers.opened += 1;
            transfers.long += 1;
            transfers.record(outcome.map_err(|error| error.kind().to_string()));
        }
        let opened: u64 = self.loads.iter().map(|load| load.stats().opened).sum();
        Carried {
            per_second: (opened as f64 / self.start.elapsed().as_secs_f64()) as u64,
            short: self.loads.drain(..).map(RunningLoad::stop).collect(),
            transfers,
        }
    }
}

impl Drop for RunningWorkload {
    fn drop(&mut self) {
        self.release_transfers();
    }
}

impl Carried {
    pub fn short_lost(&self) -> u64 {
        self.short.iter().map(|stats| stats.lost).sum()
    }

    /// Every node's clients did connect, and all that was opened was completed.
    #[track_caller]
    pub fn assert_nothing_lost(&self) {
        assert!(self.short.iter().all(|stats| stats.opened > 0), "{self:?}");
        for stats in self.short.iter().chain([&self.transfers]) {
            assert_eq!((stats.completed, stats.lost), (stats.opened, 0), "{self:?}");
        }
    }
}
