//! Drains whose streaks also go through the witnesses of `drain.witnesses`.

use fastrand::Rng;

use super::world::{NEVER, World, busy, ends, lost, peer, pick, planned};
use crate::{
    drain::decision::Answer,
    model::{
        drain::{
            Outcome::{Deadline, Idle, Safe},
            Reason::{Routed, Unknown},
        },
        settings::DrainSettings,
    },
};

/// This Pod and witness `a` meet only successors, and `b` meets what `at_b` says.
fn world(at_b: impl Fn(f64, &mut Rng) -> Answer + 'static) -> World {
    listing(World::new(0, move |time, probe, rng| {
        match probe.via.as_ref().and_then(|url| url.host()) {
            Some("b") => at_b(time, rng),
            _ => pick(rng, 3, false),
        }
    }))
}

fn listing(mut world: World) -> World {
    world.settings.witnesses = ["http://a:1", "http://b:1"]
        .map(|url| url.parse().unwrap())
        .into();
    world.configure([planned(0)]);
    world
}

#[test]
fn a_lagging_witness_holds_the_drain_and_then_a_second_of_quiet_is_enough() {
    let mut world = world(|time, rng| pick(rng, 3, time < 50.0));
    world.waits_at(49.0, &[Routed]);
    let report = ends(&mut world, Safe, 51.0..52.5, &[]);
    assert_eq!(
        report.nodes.to_string(),
        "nodes: 2 confirmed (node-a, node-b)"
    );
}

#[test]
fn a_node_that_knows_no_successor_is_stuck_and_not_idle() {
    let report = ends(
        &mut world(|_, _| Answer::Here),
        Deadline,
        300.0..300.1,
        &[Routed],
    );
    assert_eq!(
        report.open[0].to_string(),
        "s0 on node node-b (IPv4): routed: this Pod answers, and no successor does; kube-proxy is absent"
    );
}

#[test]
fn the_last_replica_still_ends_idle() {
    ends(
        &mut listing(World::listed_until(NEVER, 1)),
        Idle,
        30.0..30.5,
        &[Routed; 3],
    );
}

#[test]
fn a_witness_that_is_dead_or_always_busy_ends_it_idle() {
    for answer in [lost, busy] {
        let report = ends(
            &mut world(move |_, _| answer()),
            Idle,
            30.0..31.0,
            &[Unknown],
        );
        assert_eq!(report.nodes.awaited.names, ["b:1"]);
    }
}

#[test]
fn a_rate_limit_slows_a_streak_and_does_not_break_it() {
    let mut world = world(|_, rng| if rng.bool() { busy() } else { peer(1, false) });
    ends(&mut world, Safe, 1.0..8.0, &[]);
}

#[test]
#[ignore = "takes a while"]
fn full_the_longest_list_with_the_most_services_takes_what_the_manual_says() {
    let mut world = World::new(0, |_, _, _| peer(1, false));
    let url = |n| format!("http://w{n}:1").parse().unwrap();
    world.settings.witnesses = (0..DrainSettings::MAX_WITNESSES).map(url).collect();
    world.configure((0..DrainSettings::MAX_WITNESSED / DrainSettings::MAX_WITNESSES).map(planned));
    ends(&mut world, Safe, 55.0..75.0, &[]);
}
