//! Seeded drains with a marker in random fleets, judged against what the nodes really did.

use std::{ops::Range, time::Duration};

use fastrand::Rng;

use super::{
    fleet::{Fleet, Node},
    world::{NEVER, World},
};
use crate::model::drain::Outcome::{Deadline, Idle, Safe};

const DEADLINE: f64 = 70.0;

fn draw(rng: &mut Rng) -> Fleet {
    let mut spell = |one_in: u8, starts: Range<f64>| {
        let start = starts.start + rng.f64() * (starts.end - starts.start);
        match (rng.u8(..one_in), rng.u8(..5)) {
            (0, 0) => start..NEVER,
            (0, _) => start..start + 0.2 + rng.f64() * 20.0,
            _ => 0.0..0.0,
        }
    };
    let first = spell(1, 0.0..3.0).start;
    let back = spell(2, first + 0.2..first + 3.0);
    let withdrawn = match back.is_empty() || back.end == NEVER {
        true => Vec::from_iter(Some(first..NEVER)),
        false => vec![first..back.start, back.end..NEVER],
    };
    let mut fleet = Fleet {
        withdrawn,
        outage: spell(6, 0.0..10.0),
        ..Fleet::of(6)
    };
    for (index, node) in fleet.nodes.iter_mut().enumerate() {
        let joins_or_goes = Some(spell(6, -3.0..3.0)).filter(|life| index > 0 && !life.is_empty());
        *node = Node {
            lag: spell(1, 0.0..2.0).start,
            stuck: spell(4, -1.0..6.0),
            dead: spell(12, -1.0..3.0),
            no_witness: spell(12, -1.0..3.0),
            present: joins_or_goes.unwrap_or(0.0..NEVER),
            exempt: !spell(30, 0.0..1.0).is_empty(),
            sync: 0.0,
        };
        // Nothing can notice an exempt node that lags by more than the quiet period.
        if node.exempt {
            node.stuck = 0.0..0.0;
        }
    }
    fleet
}

/// When the last hindrance ends.
fn calm_from(fleet: &Fleet) -> f64 {
    let of_node = |node: &Node| {
        let hindered = node
            .stuck
            .end
            .max(node.no_witness.end)
            .max(node.dead.end + 3.0);
        hindered.min(node.present.end).max(node.present.start)
    };
    let last_marker = fleet
        .withdrawn
        .iter()
        .map(|spell| spell.start)
        .fold(fleet.outage.end, f64::max);
    fleet
        .nodes
        .iter()
        .map(of_node)
        .fold(last_marker + 2.0, f64::max)
}

/// Runs one drain, and says what it did wrong.
fn fault(seed: u64, spoil: impl Fn(&mut World)) -> Option<String> {
    let fleet = draw(&mut Rng::with_seed(seed));
    let mut world = fleet.world().seed(seed);
    world.drain.cap_deadline(Duration::from_secs_f64(DEADLINE));
    spoil(&mut world);
    let report = world.finish();
    let end = report.duration_seconds;
    let routes = (0..fleet.nodes.len()).any(|node| fleet.routes(node, end));
    let has_exempt = fleet.nodes.iter().any(|node| node.exempt);
    let is_calm = calm_from(&fleet) < 28.0;
    let fault = match report.outcome {
        Safe if routes => "safe while routed",
        Safe if end > calm_from(&fleet) + if has_exempt { 12.0 } else { 2.0 } => "late",
        Idle | Deadline if is_calm => "gave up in a calm cluster",
        Idle | Deadline if report.open.is_empty() => "gave no reason",
        _ => return None,
    };
    Some(format!("{fault}: seed {seed}, {report:?}, {fleet:?}"))
}

#[test]
fn random_fleets_are_never_wrongly_safe_and_never_late() {
    assert_eq!((0..150).find_map(|seed| fault(seed, |_| ())), None);
}

#[test]
fn random_fleets_that_route_to_terminating_pods_are_never_wrongly_safe() {
    let mut safe = 0;
    for seed in 0..100 {
        let mut fleet = draw(&mut Rng::with_seed(seed));
        (fleet.routes_to_terminating, fleet.hairpin) = (true, seed % 2 == 0);
        let mut world = fleet.world().seed(seed);
        world.drain.cap_deadline(Duration::from_secs_f64(DEADLINE));
        let report = world.finish();
        if report.outcome == Safe {
            let (fleet, end) = (world.fleet.unwrap(), report.duration_seconds);
            let routes = (0..fleet.nodes.len()).any(|node| fleet.routes(node, end));
            assert!(!routes, "seed {seed}, {report:?}, {fleet:?}");
            safe += 1;
        }
    }
    assert!(safe > 50, "{safe}");
}

#[test]
#[ignore = "takes a minute"]
fn full_random_fleets_are_never_wrongly_safe_and_never_late() {
    assert_eq!((150..3000).find_map(|seed| fault(seed, |_| ())), None);
}

#[test]
fn with_no_witness_or_a_marker_that_is_never_void_the_simulation_finds_a_wrong_exit() {
    let never_voids = |world: &mut World| world.fleet.as_mut().unwrap().never_voids = true;
    for spoil in [|world: &mut World| world.fleet = None, never_voids] {
        let mut faults = (0..150).filter_map(|seed| fault(seed, spoil));
        assert!(faults.any(|fault| fault.starts_with("safe while routed")));
    }
}
