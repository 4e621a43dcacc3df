//! One proxy under traffic, and the record of what is done to it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{
    clients::Clients,
    lanes::{CLOSING_PORT, Shape},
    report::Report,
    setup::Setup,
};
use crate::{
    Behaviour, Config, Lab, Launch, Load, Proxy, Server, TARGET_PORT, Wiring, eventually,
    wait::{PAUSE, poll_for},
};

pub(super) const READY: &str = " ready services=";
/// On a busy machine the verifier's one thread competes with all the clients'.
pub(super) const START_PATIENCE: Duration = Duration::from_secs(180);

/// The totals that live in the datapath, and so outlast a process.
const LASTING_TOTALS: [&str; 6] = [
    "outfall_connections_total{",
    "outfall_packets_total{",
    "outfall_bytes_total{",
    "outfall_drops_total{",
    "outfall_flows_expired_total{",
    "outfall_connect_failures_total{",
];

/// The processor time that the proxy last took for each job. A kill is timed by the proxy's
/// own clock, so that it falls into the job however busy the machine is.
#[derive(Default)]
pub(super) struct Costs {
    pub start: Duration,
    pub migration: Duration,
    pub reload: Duration,
}

pub struct Rig {
    pub(super) clients: Clients,
    pub(super) proxy: Proxy,
    _servers: [Server; 2],
    pub(super) lab: Lab,
    pub(super) setup: Setup,
    pub(super) random: Rng,
    pub(super) costs: Costs,
    pub(super) began: Instant,
    pub(super) report: Report,
    /// The ids of all eBPF maps that a proxy has held.
    pub(super) maps: BTreeSet<u64>,
    totals: BTreeMap<String, f64>,
    own_binaries: bool,
}

impl Rig {
    /// Returns once every lasting stream is open. Each proxy runs in a mount namespace of its
    /// own, and with `own_binaries` from its own copy of the binary.
    pub fn start(setup: Setup, seed: u64, own_binaries: bool) -> Self {
        let lab = Lab::wired(Wiring {
            dual_stack: true,
            ..Wiring::default()
        });
        let closing = Behaviour::EchoOnly(Load::MESSAGE);
        let servers = [
            lab.target.echo(TARGET_PORT),
            lab.target.serve(CLOSING_PORT, closing),
        ];
        let mut proxy = lab.add_proxy();
        let start = start(&mut proxy, launch(setup.config(&lab), own_binaries));
        lab.balancer.route(&[&proxy]);
        let mut random = Rng::with_seed(seed);
        let mut rig = Self {
            clients: Clients::start(&lab, &setup.lanes, &mut random),
            proxy,
            _servers: servers,
            lab,
            setup,
            random,
            costs: Costs {
                start,
                migration: start,
                ..Costs::default()
            },
            began: Instant::now(),
            report: Report {
                seed,
                ..Report::default()
            },
            maps: BTreeSet::new(),
            totals: BTreeMap::new(),
            own_binaries,
        };
        eventually("the lasting streams are open", || {
            let mut lanes = rig.setup.lanes.iter().zip(rig.clients.lane_counts());
            lanes.all(|(lane, counts)| {
                lane.shape != Shape::Streams(None) || counts.open == u64::from(lane.clients)
            })
        });
        rig.reload();
        rig
    }

    pub(super) fn config(&self) -> Config {
        self.setup.config(&self.lab)
    }

    pub(super) fn launch(&self) -> Launch {
        let launch = launch(self.config(), self.own_binaries);
        match self.setup.next_layout {
            true => launch.binary(&crate::proxy::next_binary()),
            false => launch,
        }
    }

    /// Starts a successor, and returns the processor time that it took to get ready.
    pub(super) fn start_successor(&mut self) -> Duration {
        let launch = self.launch();
        start(&mut self.proxy, launch)
    }

    /// Rewrites the config, and returns a test for whether the proxy has logged `answer` since.
    pub(super) fn edit(
        &self,
        config: &Config,
        answer: &'static str,
    ) -> impl Fn(&Proxy) -> bool + use<> {
        let known = self.proxy.log().len();
        self.proxy.rewrite_config(config);
        move |proxy| proxy.log()[known..].contains(answer)
    }

    pub(super) fn fail(&mut self, failure: String) {
        let time = self.began.elapsed();
        self.report.failures.push(format!("{time:.0?}: {failure}"));
    }

    /// Checks that no total of a lane's has gone back or vanished since the last look.
    pub(super) fn compare_totals(&mut self) {
        let scrape = self.proxy.metrics().0;
        let lanes = self.setup.lanes.iter();
        let labels: Vec<_> = lanes
            .map(|lane| format!("service=\"{}\"", lane.name))
            .collect();
        let totals: BTreeMap<String, f64> = scrape
            .lines()
            .filter(|line| LASTING_TOTALS.iter().any(|name| line.starts_with(name)))
            .filter(|line| labels.iter().any(|label| line.contains(label)))
            .filter_map(|line| line.rsplit_once(' '))
            .map(|(series, value)| (series.to_owned(), value.parse().expect("a number")))
            .collect();
        assert!(!totals.is_empty(), "no totals in:\n{scrape}");
        for (series, before) in std::mem::replace(&mut self.totals, totals) {
            let now = self.totals.get(&series).copied();
            if now.is_none_or(|now| now < before) {
                self.fail(format!("{series} went back from {before} to {now:?}"));
            }
        }
    }
}

fn start(proxy: &mut Proxy, launch: Launch) -> Duration {
    proxy.launch(launch);
    let is_ready = || {
        assert!(proxy.is_running(), "the proxy exited before it was ready");
        let answer = proxy.log().contains(READY).then(|| proxy.get("/readyz"));
        answer.filter(|answer| answer.status == 200)
    };
    poll_for(START_PATIENCE, PAUSE, is_ready).expect("the proxy gets ready");
    proxy.processor_time()
}

fn launch(config: Config, own_binary: bool) -> Launch {
    let launch = Launch::new(config).flags(&["--keep-dataplane"]);
    match own_binary {
        true => launch.with_own_binary(),
        false => launch.with_own_files(),
    }
}
