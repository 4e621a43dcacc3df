//! Drains under Service proxies that differ from kube-proxy's iptables and nftables modes.

use std::time::Duration;

use super::{
    fleet::Fleet,
    world::{NEVER, World, ends},
};
use crate::model::drain::{
    Outcome::{Deadline, Safe},
    ServiceProxy,
};

fn kube_router(nodes: usize) -> Fleet {
    Fleet {
        routes_to_terminating: true,
        ..Fleet::of(nodes)
    }
}

fn unready_at(world: &World) -> f64 {
    world.fleet.as_ref().unwrap().unready_at
}

#[test]
fn probes_veto_the_marker_until_every_node_has_seen_the_pod_stop_serving() {
    for seed in 0..40 {
        let mut fleet = kube_router(3).with(2, |node| node.stuck = 1.0..20.0);
        (fleet.hairpin, fleet.services) = (seed % 2 == 0, 1 + seed as usize % 3);
        let mut world = fleet.world().seed(seed);
        ends(&mut world, Safe, 21.0..23.0, &[]);
        assert!(unready_at(&world) < 12.0, "seed {seed}");
    }
}

#[test]
fn under_kube_proxy_the_pod_keeps_serving() {
    let mut world = Fleet::of(3).world().flow(0.0..30.0);
    ends(&mut world, Safe, 30.0..31.0, &[]);
    assert_eq!(unready_at(&world), NEVER);
}

#[test]
fn a_pod_that_goes_on_answering_is_never_safe_whatever_the_marker_says() {
    let mut world = World::listed_until(NEVER, 3);
    world.fleet = Some(Fleet::of(2));
    assert_eq!(world.finish().outcome, Deadline);
}

#[test]
fn where_turning_unready_resets_connections_it_waits_for_them_or_until_just_before_the_deadline() {
    for (closes_at, stops_at) in [(60.0, 64.0), (NEVER, 294.0)] {
        let mut world = kube_router(2).world().flow(0.0..closes_at);
        let proxy = ServiceProxy {
            routes_to_terminating: true,
            resets_unready: true,
        };
        world.drain.set_service_proxy(Duration::ZERO, proxy);
        world.finish();
        let unready_at = unready_at(&world);
        assert!(
            (stops_at..stops_at + 1.0).contains(&unready_at),
            "{unready_at}"
        );
    }
}

#[test]
fn a_second_marker_outlasts_a_sync_of_any_length() {
    for (node, sync) in [(0, 3.0), (1, 3.0), (1, 45.0)] {
        let mut world = Fleet::of(2).with(node, |node| node.sync = sync).world();
        ends(&mut world, Safe, sync + 1.0..sync + 2.5, &[]);
        assert_eq!(unready_at(&world), NEVER);
    }
}
