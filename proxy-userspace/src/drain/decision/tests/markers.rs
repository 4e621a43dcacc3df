//! Drains with a marker: what each kind of node does to them, and what they cost.

use super::{
    fleet::Fleet,
    world::{NEVER, World, ends},
};
use crate::{
    drain::decision::nodes::schedule::{BURST, RATE},
    model::{
        Family,
        drain::{
            Outcome::{Deadline, Idle, Safe},
            Reason::{Arrivals, Routed, Unknown},
        },
    },
};

#[test]
fn with_every_node_confirmed_a_second_of_quiet_is_enough() {
    let report = ends(&mut Fleet::of(3).world(), Safe, 1.0..1.5, &[]);
    assert_eq!(report.nodes.to_string(), "nodes: 3 confirmed (n0, n1, n2)");
    assert_eq!(report.witness_calls, 3);
    ends(
        &mut Fleet::of(3).world().flow(0.9..0.91),
        Safe,
        1.9..2.4,
        &[],
    );
}

#[test]
fn a_stuck_node_holds_the_drain_until_it_recovers_or_the_deadline() {
    let stuck = |until| {
        Fleet::of(3)
            .with(2, |node| node.stuck = -1.0..until)
            .world()
    };
    for until in [60.0, 60.3, 60.6, 60.9] {
        let mut world = stuck(until);
        world.waits_at(59.0, &[Routed]);
        assert_eq!(world.drain.progress(world.now).nodes.awaited.names, ["n2"]);
        world.waits_at(until + 0.35, &[Arrivals]);
        ends(&mut world, Safe, until + 1.0..until + 1.7, &[]);
    }
    let report = ends(&mut stuck(NEVER), Deadline, 300.0..300.1, &[Routed]);
    let line = report.open[0].to_string();
    assert!(
        line.starts_with("node n2 (IPv4): routed: ") && line.ends_with("unhealthy"),
        "{line}"
    );
}

#[test]
fn a_dead_or_missing_witness_ends_it_idle_and_is_named() {
    for fleet in [
        Fleet::of(3).with(1, |node| node.dead = 0.0..NEVER),
        Fleet::of(3).with(1, |node| node.no_witness = 0.0..NEVER),
    ] {
        let report = ends(&mut fleet.world(), Idle, 30.0..34.0, &[Unknown]);
        assert_eq!(report.open[0].node.as_deref(), Some("n1"));
        ends(
            &mut fleet.world().flow(20.0..20.1),
            Idle,
            50.0..51.0,
            &[Unknown],
        );
    }
}

#[test]
fn a_dead_witness_does_not_let_a_stuck_node_off() {
    let fleet = Fleet::of(3)
        .with(1, |node| node.dead = 0.0..NEVER)
        .with(2, |node| node.stuck = -1.0..NEVER);
    ends(
        &mut fleet.world(),
        Deadline,
        300.0..300.1,
        &[Routed, Unknown],
    );
}

#[test]
fn a_node_that_cannot_run_a_witness_gets_the_quiet_period() {
    for node in [0, 1] {
        let mut world = Fleet::of(2).with(node, |node| node.exempt = true).world();
        let report = ends(&mut world, Safe, 10.0..11.0, &[]);
        assert_eq!(report.nodes.unconfirmed.names, [format!("n{node}")]);
    }
}

#[test]
fn a_node_that_joins_is_awaited_and_one_that_goes_is_not() {
    let joins = Fleet::of(2).with(1, |node| {
        (node.present, node.no_witness) = (0.5..NEVER, 0.0..7.0)
    });
    ends(&mut joins.world(), Safe, 8.0..8.5, &[]);
    let goes = Fleet::of(2).with(1, |node| {
        (node.present, node.stuck) = (0.0..7.0, -1.0..NEVER)
    });
    assert_eq!(
        ends(&mut goes.world(), Safe, 8.0..8.5, &[])
            .nodes
            .confirmed
            .count,
        1
    );
}

#[test]
fn an_outage_clears_nothing_and_lets_no_stuck_node_off() {
    let outage = |outage, fleet| Fleet { outage, ..fleet }.world();
    ends(&mut outage(0.5..20.0, Fleet::of(2)), Safe, 21.0..21.5, &[]);
    ends(
        &mut outage(0.5..NEVER, Fleet::of(2)),
        Idle,
        30.0..32.0,
        &[Unknown],
    );
    let stuck = Fleet::of(2).with(1, |node| node.stuck = -1.0..NEVER);
    let report = ends(
        &mut outage(5.0..NEVER, stuck),
        Deadline,
        300.0..300.1,
        &[Routed, Unknown],
    );
    assert_eq!(report.open[0].node.as_deref(), Some("n1"));
}

#[test]
fn a_dead_watch_that_hides_an_undone_withdrawal_holds_the_drain() {
    let fleet = Fleet {
        withdrawn: vec![0.0..5.0, 40.0..NEVER],
        dead_watch: 3.0..NEVER,
        ..Fleet::of(2)
    };
    let mut world = fleet.world().flow(0.0..10.0);
    world.waits_at(20.0, &[Unknown]);
    world.waits_at(39.0, &[Routed]);
    ends(&mut world, Safe, 41.0..42.0, &[]);
}

#[test]
fn a_flow_that_comes_after_a_marker_is_spent_on_verification_takes_a_new_marker() {
    let fleet = Fleet {
        dead_watch: 0.5..5.0,
        ..Fleet::of(2)
    };
    let report = ends(&mut fleet.world().flow(3.0..10.0), Safe, 10.0..10.5, &[]);
    assert_eq!(report.witness_calls, 4);
}

#[test]
fn a_service_that_the_api_still_lists_is_never_safe_whatever_the_probes_say() {
    let mut world = World::listed_until(0.0, 3);
    world.fleet = Some(Fleet {
        withdrawn: Vec::new(),
        ..Fleet::of(2)
    });
    let report = ends(&mut world, Idle, 30.0..31.0, &[Routed]);
    assert_eq!(report.open[0].detail, "this Pod is ready");
}

#[test]
fn the_last_replica_ends_idle_as_soon_as_without_witnesses() {
    let mut world = World::listed_until(NEVER, 1);
    world.fleet = Some(Fleet {
        withdrawn: Vec::new(),
        ..Fleet::of(2)
    });
    ends(&mut world, Idle, 30.0..30.5, &[Routed]);
}

#[test]
fn an_unmatched_service_keeps_its_probes_and_the_quiet_period() {
    let mut world = Fleet {
        services: 2,
        unmatched: 1,
        ..Fleet::of(2)
    }
    .world();
    let report = ends(&mut world, Safe, 10.0..11.0, &[]);
    assert_eq!(report.nodes.note.unwrap(), "no marker speaks for s1: none");
    let late = world.probes.iter().filter(|(time, _)| *time > 1.0);
    let hosts = Vec::from_iter(late.map(|(_, probe)| probe.url.host()));
    assert!(hosts.len() > 30 && hosts.iter().all(|&host| host == Some("s1")));
}

#[test]
fn five_thousand_nodes_and_a_thousand_services_cost_their_sum() {
    let mut fleet = Fleet {
        services: 1000,
        families: vec![Family::V4, Family::V6],
        ..Fleet::of(5000)
    };
    let report = ends(&mut fleet.world(), Safe, 5.0..5.6, &[]);
    assert_eq!(
        (report.witness_calls, report.nodes.confirmed.count),
        (10_000, 5000)
    );
    assert!(report.probes < 200, "{report:?}");

    // All lag together, which is the worst case for the time after the last has cleared.
    fleet.nodes[1..]
        .iter_mut()
        .for_each(|node| node.stuck = -1.0..5.0);
    let mut world = fleet.world();
    let report = ends(&mut world, Safe, 6.0..12.0, &[]);
    assert!(report.witness_calls < 12_500, "{report:?}");
    assert!(
        world
            .calls
            .chunk_by(|a, b| a.floor() == b.floor())
            .all(|second| second.len() as f64 <= RATE + BURST)
    );
}

#[test]
fn hundreds_of_dead_witnesses_do_not_delay_the_news_of_a_lagging_node() {
    let mut fleet = Fleet::of(600).with(1, |node| node.stuck = -1.0..20.0);
    fleet.nodes[2..]
        .iter_mut()
        .for_each(|node| node.dead = 0.0..NEVER);
    let mut world = fleet.world();
    assert_eq!(world.run_until(20.3), None);
    assert_eq!(
        world.drain.progress(world.now).nodes.confirmed.names,
        ["n0", "n1"]
    );
}
