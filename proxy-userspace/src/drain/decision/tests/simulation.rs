//! Seeded drains in random clusters, judged against what was true in them.

use std::{ops::Range, time::Duration};

use fastrand::Rng;

use super::world::{NEVER, World, lost, pick, planned};
use crate::{
    drain::decision::{Answer, probes::threshold},
    model::drain::Outcome,
};

const QUIET: f64 = 10.0;
const DEADLINE: f64 = 90.0;

#[derive(Clone, Debug)]
struct Cluster {
    backends: u32,
    /// When this node routes here: from the start, and perhaps once more.
    listed: [Range<f64>; 2],
    /// How much later the slowest other node stops.
    lag: f64,
    /// Until `lossy_until`, the chances of losing a probe meant for this Pod, and for another.
    loss: (f64, f64),
    lossy_until: f64,
    own_delay: Duration,
    flows: Vec<Range<f64>>,
}

impl Cluster {
    fn draw(rng: &mut Rng) -> Self {
        let most = if rng.bool() { 6 } else { 100 };
        let leaves = if rng.u8(..10) == 0 {
            NEVER
        } else {
            rng.f64() * 20.0
        };
        // A return begins before any exit is possible, and lasts long enough to matter.
        let returns = leaves + rng.f64() * (QUIET - 4.0);
        let stays = if rng.u8(..4) == 0 {
            12.0 + rng.f64() * 5.0
        } else {
            0.0
        };
        let mut cluster = Self {
            backends: rng.u32(2..=most),
            listed: [0.0..leaves, returns..returns + stays],
            lag: rng.f64() * QUIET,
            loss: [(0.0, 0.0), (0.002, 0.002), (0.2, 0.2), (1.0, 0.0)][rng.usize(..4)],
            lossy_until: rng.f64() * 20.0,
            own_delay: Duration::from_millis(if rng.bool() { 0 } else { rng.u64(..1500) }),
            flows: Vec::new(),
        };
        // Clients are often silent, so that only probes can show the routing.
        for _ in 0..rng.usize(..3) * rng.usize(..10) {
            let start = rng.f64() * 50.0 - 5.0;
            if start < 0.0 || cluster.is_routed(start) {
                cluster.flows.push(start..start + rng.f64().powi(3) * 35.0);
            }
        }
        cluster
    }

    /// Whether any node sends new connections here.
    fn is_routed(&self, time: f64) -> bool {
        let mut spells = self.listed.iter().filter(|spell| !spell.is_empty());
        spells.any(|spell| (spell.start..spell.end + self.lag).contains(&time))
    }

    fn world(&self) -> World {
        let cluster = self.clone();
        let mut world = World::new(0, move |time, _, rng| {
            let listed = cluster.listed.iter().any(|spell| spell.contains(&time));
            let answer = pick(rng, cluster.backends, listed);
            let loss = if answer == Answer::Here {
                cluster.loss.0
            } else {
                cluster.loss.1
            };
            if time < cluster.lossy_until && rng.f64() < loss {
                lost()
            } else {
                answer
            }
        });
        world.flows = self.flows.clone();
        world.own_delay = self.own_delay;
        world.settings.deadline = Duration::from_secs_f64(DEADLINE);
        world
    }

    /// A second after the last condition, where clearing takes the time that its probes need.
    fn latest_exit(&self) -> f64 {
        let spells = self.listed.iter().filter(|spell| !spell.is_empty());
        let unlisted =
            spells.map(|spell| spell.end).fold(0.0, f64::max) + self.own_delay.as_secs_f64();
        let reliable = if self.loss.0 > 0.0 {
            unlisted.max(self.lossy_until) + 2.0
        } else {
            unlisted
        };
        let streak = threshold::streak_length(threshold::RISK, 200, self.backends as usize - 1);
        let rest = 1.2;
        let cleared = reliable + rest + streak as f64 / 1000.0;
        let ends = self
            .flows
            .iter()
            .map(|flow| flow.end.max(flow.start + QUIET));
        ends.fold(cleared + QUIET, f64::max) + 1.0
    }
}

/// Runs one drain, and says what it did wrong.
fn fault(seed: u64, risk: f64) -> Option<String> {
    let cluster = Cluster::draw(&mut Rng::with_seed(seed));
    let mut world = cluster.world().seed(!seed);
    world.drain.risk = risk;
    world.configure([planned(0)]);
    let report = world.finish();
    let end = report.duration_seconds;
    let fault = match report.outcome {
        Outcome::Safe if cluster.is_routed(end) => "safe while routed",
        Outcome::Safe if cluster.flows.iter().any(|flow| flow.contains(&end)) => "safe with a flow",
        _ if end > cluster.latest_exit() => "late",
        Outcome::Idle => "gave up beside a successor",
        _ => return None,
    };
    Some(format!("{fault}: seed {seed}, {report:?}, {cluster:?}"))
}

fn assert_faultless(seeds: Range<u64>) {
    assert_eq!(
        seeds.filter_map(|seed| fault(seed, threshold::RISK)).next(),
        None
    );
}

#[test]
fn random_drains_are_never_wrongly_safe_and_never_late() {
    assert_faultless(0..100);
}

#[test]
#[ignore = "takes minutes"]
fn full_random_drains_are_never_wrongly_safe_and_never_late() {
    assert_faultless(100..3000);
}

#[test]
fn with_streaks_that_are_too_short_the_simulation_finds_a_wrong_exit() {
    let mut faults = (0..100).filter_map(|seed| fault(seed, 1e9));
    assert!(faults.any(|fault| fault.starts_with("safe while routed")));
}

/// One in a million cannot be observed, so this checks the same rule at a risk that can.
#[test]
fn over_many_rounds_a_routed_proxy_is_cleared_less_often_than_the_risk_allows() {
    let (risk, drains) = (0.5, 400);
    let cleared = (0..drains).filter(|&seed| {
        let mut world = World::listed_until(NEVER, 2 + seed as u32 % 8).seed(seed);
        world.drain.risk = risk;
        world.configure([]);
        world.configure([planned(0)]);
        (1..100).any(|step| {
            world.run_until(f64::from(step) * 0.05);
            let waiting = world.drain.progress(world.now).waiting;
            waiting.iter().all(|wait| wait.family.is_none())
        })
    });
    // The first streak of one family has a quarter of the risk.
    let cleared = cleared.count();
    assert!(
        (1..=(drains as f64 * risk / 4.0) as usize).contains(&cleared),
        "{cleared}"
    );
}
