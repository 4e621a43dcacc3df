//! A cluster on virtual time, which carries out the machine's actions.

use std::{collections::BTreeMap, net::Ipv4Addr, ops::Range, time::Duration};

use fastrand::Rng;

use super::fleet::{Epoch, Fleet};
use crate::{
    drain::decision::{
        Action, Answer, Drain, Event, HealthCheck, Probe, ServicePlan, TICK, WitnessInfo,
        cluster_view::MarkerRequest,
    },
    model::{
        Family, ServiceName,
        drain::{Outcome, Reason, Report},
        settings::DrainSettings,
        traffic::{Census, Work},
    },
};

pub const NEVER: f64 = 1e9;
/// From the first failure of `/servingz` until the API shows it.
const READINESS_LAG: f64 = 4.0;
/// From a write that does not come back until the watch is replaced.
const WATCH_DELAY_LIMIT: f64 = 15.0;

/// Says who answers a probe sent at a time, in seconds.
type Balancer = Box<dyn FnMut(f64, &Probe, &mut Rng) -> Answer>;

pub struct World {
    pub drain: Drain,
    pub settings: DrainSettings,
    pub now: Duration,
    /// The lives of TCP flows and the times of UDP packets, all of Service `s0`.
    pub flows: Vec<Range<f64>>,
    pub datagrams: Vec<f64>,
    pub unreadable: Range<f64>,
    /// Answers of this Pod take this much longer than others'.
    pub own_delay: Duration,
    /// Every probe, with the time it was sent.
    pub probes: Vec<(f64, Probe)>,
    pub closes: Vec<(f64, BTreeMap<ServiceName, Duration>)>,
    pub most_under_way: usize,
    pub fleet: Option<Fleet>,
    /// Probes meet the rules of its first node, in place of the balancer.
    pub rules: Option<Fleet>,
    /// When each witness call was made.
    pub calls: Vec<f64>,
    viewed: Option<Epoch>,
    counted: Vec<ServiceName>,
    balancer: Balancer,
    rng: Rng,
    due: Vec<(Duration, Event)>,
}

pub fn name(index: usize) -> ServiceName {
    ServiceName::new(&format!("s{index}")).unwrap()
}

pub fn planned(index: usize) -> ServicePlan {
    ServicePlan {
        name: name(index),
        check: Some(HealthCheck {
            url: format!("http://s{index}/healthz").parse().unwrap(),
            families: vec![Family::V4],
        }),
        close_idle_after: None,
    }
}

pub fn peer(index: u32, draining: bool) -> Answer {
    let pod = Ipv4Addr::from_bits(0x0a00_0000 + index).into();
    Answer::Elsewhere { pod, draining }
}

/// A probe that hangs until its time limit.
pub fn lost() -> Answer {
    Answer::Lost("timed out".into())
}

/// A probe that its witness declines.
pub fn busy() -> Answer {
    Answer::Lost("busy".into())
}

/// Random balancing over `backends`, of which this Pod is one if it is `listed`.
pub fn pick(rng: &mut Rng, backends: u32, listed: bool) -> Answer {
    match rng.u32(u32::from(!listed)..backends) {
        0 => Answer::Here,
        other => peer(other, false),
    }
}

#[track_caller]
pub fn ends(world: &mut World, outcome: Outcome, within: Range<f64>, open: &[Reason]) -> Report {
    let report = world.finish();
    assert_eq!(report.outcome, outcome, "{report:?}");
    assert!(within.contains(&report.duration_seconds), "{report:?}");
    assert_eq!(
        Vec::from_iter(report.open.iter().map(|wait| wait.reason)),
        open,
        "{report:?}"
    );
    report
}

impl World {
    pub fn new(
        services: usize,
        balancer: impl FnMut(f64, &Probe, &mut Rng) -> Answer + 'static,
    ) -> Self {
        let settings = DrainSettings::default();
        let mut world = Self {
            drain: Drain::new(settings.clone()),
            settings,
            now: Duration::ZERO,
            flows: Vec::new(),
            datagrams: Vec::new(),
            unreadable: 0.0..0.0,
            own_delay: Duration::ZERO,
            probes: Vec::new(),
            closes: Vec::new(),
            most_under_way: 0,
            fleet: None,
            rules: None,
            calls: Vec::new(),
            viewed: None,
            counted: Vec::new(),
            balancer: Box::new(balancer),
            rng: Rng::with_seed(1),
            due: Vec::new(),
        };
        world.configure((0..services).map(planned));
        world
    }

    /// One Service of `backends`, which lists this Pod for the first `until` seconds.
    pub fn listed_until(until: f64, backends: u32) -> Self {
        Self::new(1, move |time, _, rng| pick(rng, backends, time < until))
    }

    pub fn seed(mut self, seed: u64) -> Self {
        self.rng = Rng::with_seed(seed);
        self
    }

    pub fn flow(mut self, life: Range<f64>) -> Self {
        self.flows.push(life);
        self
    }

    pub fn configure(&mut self, services: impl IntoIterator<Item = ServicePlan>) {
        let services = Vec::from_iter(services);
        self.counted
            .extend(services.iter().map(|service| service.name.clone()));
        self.drain
            .configure(self.now, self.settings.clone(), services);
    }

    pub fn finish(&mut self) -> Report {
        self.run_until(1000.0)
            .expect("the drain passed its deadline")
    }

    /// Runs until `time`, and asserts that the drain then waits for just these reasons.
    #[track_caller]
    pub fn waits_at(&mut self, time: f64, reasons: &[Reason]) {
        assert_eq!(self.run_until(time), None);
        let waiting = self.drain.progress(self.now).waiting;
        let found = Vec::from_iter(waiting.iter().map(|wait| wait.reason));
        assert_eq!(found, reasons, "{waiting:?}");
    }

    pub fn run_until(&mut self, time: f64) -> Option<Report> {
        while self.now.as_secs_f64() < time {
            self.now += TICK;
            let time = self.now.as_secs_f64();
            self.play_kubelet_and_publisher(time);
            if let Some(fleet) = &self.fleet
                && self.viewed.replace(fleet.epoch(time)) != self.viewed
            {
                self.drain
                    .handle(self.now, Event::ClusterChanged(fleet.view(time)));
            }
            for (_, event) in self.due.extract_if(.., |(at, _)| *at <= self.now) {
                self.drain.handle(self.now, event);
            }
            for action in self.drain.poll(self.now) {
                let (delay, event) = match action {
                    Action::Probe(probe) => self.probe(probe),
                    Action::Call(call) => {
                        self.calls.push(time);
                        let (delay, answer) = self.fleet.as_ref().unwrap().answer(&call, time);
                        (
                            Duration::from_secs_f64(delay),
                            Event::Called(call.id, answer),
                        )
                    }
                    Action::Scan { udp_window } => (
                        Duration::from_millis(50),
                        Event::Scanned(self.census(udp_window)),
                    ),
                    Action::CloseIdle(limits) => {
                        self.closes.push((self.now.as_secs_f64(), limits));
                        (TICK, Event::Closed(std::mem::take(&mut self.flows).len()))
                    }
                    Action::Finish(report) => return Some(report),
                };
                self.due.push((self.now + delay, event));
            }
            let probes = self
                .due
                .iter()
                .filter(|(_, event)| matches!(event, Event::Probed(..)));
            self.most_under_way = self.most_under_way.max(probes.count());
        }
        None
    }

    fn play_kubelet_and_publisher(&mut self, time: f64) {
        let is_failing = self.drain.is_routed_while_serving() && self.drain.may_withdraw();
        for fleet in self.fleet.iter_mut().chain(&mut self.rules) {
            if is_failing {
                fleet.unready_at = fleet.unready_at.min(time + READINESS_LAG);
            }
            match self.drain.marker_request() {
                Some(MarkerRequest::Replace(_)) => {
                    fleet.superseded_at = fleet.superseded_at.min(time + 1.0)
                }
                Some(MarkerRequest::Verify(_)) if fleet.dead_watch.contains(&time) => {
                    fleet.dead_watch.end = fleet.dead_watch.end.min(time + WATCH_DELAY_LIMIT);
                }
                Some(MarkerRequest::Verify(token)) => fleet.verified = Some(token),
                None => {}
            }
        }
    }

    fn probe(&mut self, probe: Probe) -> (Duration, Event) {
        let time = self.now.as_secs_f64();
        let answer = match &self.rules {
            Some(rules) => match pick(&mut self.rng, 3, rules.routes(0, time)) {
                Answer::Here if !rules.hairpin => lost(),
                answer => answer,
            },
            None => (self.balancer)(time, &probe, &mut self.rng),
        };
        let latency = Duration::from_micros(self.rng.u64(200..15_000));
        let delay = match answer {
            Answer::Here => latency + self.own_delay,
            Answer::Elsewhere { .. } => latency,
            _ if answer == busy() => latency,
            Answer::Lost(_) => probe.time_limit,
        };
        let event = match (probe.via.as_ref().and_then(|url| url.host()), answer) {
            (_, answer) if answer == busy() => Event::Declined(probe.id),
            (None, answer) | (_, answer @ Answer::Lost(_)) => Event::Probed(probe.id, answer),
            (Some(host), answer) => {
                let (node, kube_proxy) = (format!("node-{host}"), "kube-proxy is absent".into());
                Event::Relayed(probe.id, answer, WitnessInfo { node, kube_proxy })
            }
        };
        self.probes.push((time, probe));
        (delay, event)
    }

    fn census(&self, udp_window: Duration) -> Result<Census, String> {
        let time = self.now.as_secs_f64();
        if self.unreadable.contains(&time) {
            return Err("out of memory".into());
        }
        let ages = self.flows.iter().map(|flow| time - flow.start);
        let since_arrival = ages.filter(|&age| age >= 0.0).reduce(f64::min);
        let busy = |sent: &f64| (0.0..udp_window.as_secs_f64()).contains(&(time - sent));
        let mut census = Census::from_iter(
            self.counted
                .iter()
                .map(|name| (name.clone(), Work::default())),
        );
        if let Some(work) = census.get_mut(&name(0)) {
            *work = Work {
                live_tcp: self
                    .flows
                    .iter()
                    .filter(|flow| flow.contains(&time))
                    .count() as u64,
                busy_udp: self.datagrams.iter().any(busy).into(),
                since_arrival: since_arrival.map(Duration::from_secs_f64),
            };
        }
        Ok(census)
    }
}
