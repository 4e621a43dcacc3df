//! Finds the targets that are ClusterIPs which only sockets can reach.
//!
//! Cilium's socket load balancer swaps a ClusterIP for a backend in `connect`, and by default then
//! leaves a Pod's packets alone. Forwarded packets have no socket, so they go nowhere. A target is
//! such a black hole if `connect` rewrites it (`sockets`), and a SYN that is made by hand gets no
//! answer where a socket does (`packets`).

mod packets;
mod sockets;

use std::{
    collections::{BTreeSet, HashSet},
    env,
    net::{IpAddr, SocketAddr},
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use super::Plan;
use crate::model::Protocol;

pub const BLACK_HOLE: &str = "is a ClusterIP that this cluster translates only for sockets, and not \
    for forwarded packets; set Cilium's socketLB.hostNamespaceOnly to true";
/// Cilium may learn of a Service later than the proxy does.
const PAUSE: Duration = Duration::from_secs(10);
/// How long a trial by packets stands. Only those send anything.
const TRIAL_STANDS: Duration = Duration::from_secs(300);

type Target = (SocketAddr, Protocol);

/// Dropping it ends its thread.
pub struct SocketLb {
    targets: Sender<BTreeSet<Target>>,
    sent: BTreeSet<Target>,
    findings: Receiver<HashSet<IpAddr>>,
    black_holes: HashSet<IpAddr>,
}

impl SocketLb {
    /// `None` outside Kubernetes.
    pub fn start() -> Option<Self> {
        let host = env::var("KUBERNETES_SERVICE_HOST").ok()?;
        let port = env::var("KUBERNETES_SERVICE_PORT").unwrap_or_default();
        let api = host.parse().ok().zip(port.parse().ok());
        let api = api.map(|(address, port)| SocketAddr::new(address, port));
        let ((targets, wanted), (found, findings)) = (mpsc::channel(), mpsc::channel());
        thread::spawn(move || watch(api, &wanted, &found));
        Some(Self {
            targets,
            sent: BTreeSet::new(),
            findings,
            black_holes: HashSet::new(),
        })
    }

    pub fn is_black_hole(&self, address: IpAddr) -> bool {
        self.black_holes.contains(&address)
    }

    /// Has the plan's targets looked at, each at one of its ports.
    pub fn follow(&mut self, plan: &Plan) {
        let mut targets = BTreeSet::new();
        for planned in &plan.services {
            let (service, addresses) = (&planned.service, planned.addresses.iter().flatten());
            for &address in addresses.filter(|address| service.allows_target(**address)) {
                targets.extend((service.ports.first()).map(|port| {
                    (
                        SocketAddr::new(address, port.target_port.get()),
                        port.protocol,
                    )
                }));
            }
        }
        if targets != self.sent {
            self.sent.clone_from(&targets);
            let _ = self.targets.send(targets);
        }
    }

    /// Takes in the latest finding. True if it is news.
    pub fn update(&mut self) -> bool {
        let latest = self.findings.try_iter().last();
        latest.is_some_and(|found| {
            std::mem::replace(&mut self.black_holes, found) != self.black_holes
        })
    }
}

fn watch(
    api: Option<SocketAddr>,
    wanted: &Receiver<BTreeSet<Target>>,
    found: &Sender<HashSet<IpAddr>>,
) {
    let (mut targets, mut trial) = (BTreeSet::new(), None::<(bool, Instant)>);
    loop {
        match wanted.recv_timeout(PAUSE) {
            Ok(next) => targets = wanted.try_iter().last().unwrap_or(next),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let rewritten = sockets::rewritten(targets.iter().copied());
        if rewritten.is_empty() {
            trial = None;
        } else if trial.is_none_or(|(_, at)| at.elapsed() > TRIAL_STANDS) {
            // Any ClusterIP speaks for all, and the API server's is the likeliest to answer.
            let api = sockets::rewritten(api.map(|address| (address, Protocol::Tcp)));
            let tcp = api
                .iter()
                .chain(&rewritten)
                .filter(|(_, protocol)| *protocol == Protocol::Tcp);
            let verdict = tcp
                .take(3)
                .find_map(|(address, _)| packets::are_translated(*address));
            trial = verdict
                .map(|is_translated| (is_translated, Instant::now()))
                .or(trial);
        }
        let is_untranslated = matches!(trial, Some((false, _)));
        let black_holes = rewritten.iter().filter(|_| is_untranslated);
        let _ = found.send(black_holes.map(|(address, _)| address.ip()).collect());
    }
}
