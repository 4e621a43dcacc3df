//! The three tests and the four outcomes.

use std::time::Duration;

use super::world::{NEVER, World, ends, lost, name, peer, pick, planned};
use crate::{
    drain::decision::{Answer, ServicePlan},
    model::{
        Family,
        drain::{
            Outcome::{Cancelled, Deadline, Idle, Safe},
            Reason::{Arrivals, Connections, Routed, Unknown},
        },
    },
};

#[test]
fn with_no_service_and_no_flow_it_is_safe_at_once() {
    ends(&mut World::new(0, |_, _, _| lost()), Safe, 0.0..0.2, &[]);
}

#[test]
fn it_waits_for_routing_then_quiet_then_the_last_connection() {
    let mut world = World::listed_until(60.0, 3).flow(-5.0..90.0);
    world.waits_at(59.0, &[Routed, Connections]);
    world.waits_at(69.0, &[Arrivals, Connections]);
    world.waits_at(89.0, &[Connections]);
    ends(&mut world, Safe, 90.0..91.0, &[]);
}

#[test]
fn the_deadline_leaves_time_to_reset_the_connections_that_are_still_open() {
    let world = World::listed_until(0.0, 2).flow(0.0..100.0);
    let mut world = world.flow(0.0..NEVER).flow(0.0..NEVER);
    world.drain.allow_for_resets(Duration::from_secs(10), None);
    ends(&mut world, Deadline, 280.0..280.5, &[Connections]);
}

#[test]
fn with_a_window_the_drain_ends_once_the_resets_would_not_fit_it() {
    let world = World::listed_until(0.0, 2).flow(0.0..NEVER);
    let mut world = world.flow(0.0..NEVER).flow(5.0..NEVER);
    let [cost, window] = [1, 2].map(Duration::from_secs);
    world.drain.allow_for_resets(cost, Some(window));
    ends(&mut world, Deadline, 5.0..5.5, &[Arrivals, Connections]);
}

#[test]
fn a_late_arrival_starts_the_quiet_period_again() {
    ends(
        &mut World::listed_until(0.0, 2).flow(8.0..8.01),
        Safe,
        18.0..19.0,
        &[],
    );
}

#[test]
fn a_flow_that_comes_during_the_final_streak_is_seen() {
    let undisturbed = World::listed_until(0.0, 30).finish().duration_seconds;
    let arrival = undisturbed - 0.1;
    let mut world = World::listed_until(0.0, 30).flow(arrival..arrival + 0.01);
    ends(&mut world, Safe, arrival + 10.0..arrival + 11.0, &[]);
}

#[test]
fn routing_that_comes_back_just_before_the_exit_is_caught_by_the_final_streak() {
    let balancer = |time, _: &_, rng: &mut _| pick(rng, 10, (39.99..50.0).contains(&time));
    ends(
        &mut World::new(1, balancer).flow(0.0..40.0),
        Safe,
        60.0..62.0,
        &[],
    );
}

#[test]
fn routing_that_comes_back_for_a_while_and_leaves_starts_the_quiet_period_again() {
    for seed in 0..30 {
        let balancer = |time, _: &_, rng: &mut _| pick(rng, 15, (5.0..15.0).contains(&time));
        let mut world = World::new(1, balancer).flow(0.0..16.0).seed(seed);
        ends(&mut world, Safe, 23.0..27.0, &[]);
    }
}

#[test]
fn a_slow_answer_of_this_pod_is_not_outrun_by_quick_ones() {
    let mut sent = 0;
    let mut world = World::new(1, move |_, _, _| {
        sent += 1;
        if sent == 30 {
            Answer::Here
        } else {
            peer(1, false)
        }
    });
    world.own_delay = Duration::from_millis(1900);
    world.waits_at(1.5, &[Routed]);
    ends(&mut world, Safe, 12.0..13.0, &[]);
}

#[test]
fn the_last_replica_ends_idle_once_no_flow_has_come_for_long() {
    ends(
        &mut World::listed_until(NEVER, 1),
        Idle,
        30.0..31.0,
        &[Routed],
    );
    let mut used = World::listed_until(NEVER, 1).flow(20.0..21.0);
    used.waits_at(45.0, &[Routed, Arrivals]);
    assert!(!used.drain.successor_answers());
    ends(&mut used, Idle, 50.0..51.0, &[Routed]);
}

#[test]
fn answers_of_draining_peers_alone_never_make_it_safe() {
    let mut world = World::new(1, |_, _, rng| peer(rng.u32(1..4), true));
    let report = ends(&mut world, Idle, 30.0..31.0, &[Routed]);
    assert_eq!(report.open[0].detail, "only draining proxies answer");
}

#[test]
fn a_successor_that_begins_to_drain_takes_the_clearance_back() {
    ends(
        &mut World::new(1, |time, _, _| peer(1, time > 5.0)),
        Idle,
        35.0..37.0,
        &[Routed],
    );
}

#[test]
fn the_last_one_standing_ends_idle_among_the_dead_endpoints_of_its_peers() {
    let mut world = World::new(1, |time, _, rng| match rng.u32(0..3) {
        0 => Answer::Here,
        _ if time > 10.0 => lost(),
        other => peer(other, true),
    });
    assert_eq!(world.finish().outcome, Idle);
}

#[test]
fn a_service_with_no_evidence_makes_it_idle_and_is_the_only_one_named() {
    let mut world = World::new(3, |_, probe, rng| match probe.url.host() {
        Some("s1") => lost(),
        _ => pick(rng, 2, false),
    });
    let report = ends(&mut world, Idle, 30.0..31.0, &[Unknown]);
    assert_eq!(report.open[0].service, Some(name(1)));
}

#[test]
fn beside_a_successor_a_routed_proxy_holds_to_the_deadline_however_soon_it_would_give_up() {
    let mut world = World::listed_until(NEVER, 2).flow(-1.0..NEVER);
    let report = ends(&mut world, Deadline, 300.0..300.1, &[Routed, Connections]);
    assert_eq!(report.open[1].detail, "1 open TCP connection");

    let mut world = World::listed_until(NEVER, 2);
    world.settings.give_up_after = Duration::from_millis(100);
    world.configure([planned(0)]);
    ends(&mut world, Deadline, 300.0..300.1, &[Routed]);
}

#[test]
fn each_family_is_cleared_by_itself() {
    let mut world = World::new(0, |time, probe, rng| {
        pick(rng, 2, probe.family == Some(Family::V6) && time < 40.0)
    });
    let mut both = planned(0);
    both.check.as_mut().unwrap().families.push(Family::V6);
    world.configure([both]);
    world.waits_at(20.0, &[Routed]);
    assert_eq!(
        world.drain.progress(world.now).waiting[0].family,
        Some(Family::V6)
    );
    // A lookup that loses a family does not excuse it.
    world.configure([planned(0)]);
    ends(&mut world, Safe, 50.0..51.5, &[]);
}

#[test]
fn a_table_that_cannot_be_read_is_not_empty() {
    let mut world = World::listed_until(0.0, 2);
    world.unreadable = 5.0..100.0;
    world.waits_at(99.0, &[Unknown]);
    ends(&mut world, Safe, 100.0..101.0, &[]);

    let mut world = World::new(0, |_, _, _| lost());
    world.unreadable = 0.0..NEVER;
    ends(&mut world, Deadline, 300.0..300.1, &[Unknown]);
}

#[test]
fn a_service_with_no_health_check_only_has_to_be_quiet_and_empty() {
    let mut world = World::new(0, |_, _, _| lost());
    world.configure([ServicePlan {
        check: None,
        ..planned(0)
    }]);
    let report = ends(&mut world, Safe, 10.0..11.0, &[]);
    assert_eq!((report.unchecked, report.probes), (vec![name(0)], 0));
}

#[test]
fn an_added_service_is_tested_and_a_removed_one_counts_by_its_flows_alone() {
    let balancer = |_, probe: &crate::drain::decision::Probe, rng: &mut _| {
        pick(rng, 2, probe.url.host() == Some("s0"))
    };
    let mut world = World::new(1, balancer).flow(-1.0..50.0);
    world.waits_at(20.0, &[Routed, Connections]);
    world.configure([]);
    world.waits_at(45.0, &[Connections]);
    world.configure([planned(1)]);
    ends(&mut world, Safe, 55.0..56.0, &[]);
}

#[test]
fn idle_connections_are_closed_only_once_routing_has_left() {
    let mut world = World::listed_until(20.0, 2).flow(-9.0..NEVER);
    let own = Duration::from_secs(7);
    world.settings.close_idle_after = Some(Duration::from_secs(60));
    world.configure([ServicePlan {
        close_idle_after: Some(own),
        ..planned(0)
    }]);
    assert_eq!(ends(&mut world, Safe, 30.0..31.5, &[]).closed_idle, 1);
    let (time, limits) = &world.closes[0];
    assert!((20.0..21.0).contains(time));
    assert_eq!(limits[&name(0)], own);
}

#[test]
fn udp_is_shed_when_it_outlasts_routing_by_a_quiet_period_and_a_successor_answers() {
    let mut world = World::new(1, |time, _, rng| match time {
        20.0..25.0 => Answer::Here,
        _ => pick(rng, 2, false),
    });
    world.datagrams = (0..40).map(f64::from).collect();
    for (time, shed) in [(9.0, false), (11.0, true), (24.9, false), (27.0, true)] {
        assert_eq!(world.run_until(time), None);
        assert_eq!(world.drain.should_shed_udp(), shed, "at {time} s");
    }
    ends(&mut world, Safe, 49.0..50.0, &[]);
}

#[test]
fn a_reopened_drain_waits_for_flows_alone_and_keeps_its_deadline() {
    for (close, outcome, end, open) in [
        (40.0, Safe, 40.0, &[][..]),
        (NEVER, Deadline, 300.0, &[Connections]),
    ] {
        let mut world = World::listed_until(0.0, 2);
        let probes = world.finish().probes;
        world.flows.push(world.now.as_secs_f64()..close);
        world.drain.reopen(world.now);
        assert_eq!(
            ends(&mut world, outcome, end..end + 0.5, open).probes,
            probes
        );
    }
}

#[test]
fn a_deadline_can_be_brought_forward_but_not_put_off() {
    let mut world = World::listed_until(NEVER, 2);
    world.drain.cap_deadline(Duration::from_secs(7));
    world.drain.cap_deadline(Duration::from_secs(900));
    ends(&mut world, Deadline, 7.0..7.1, &[Routed]);
}

#[test]
fn a_cancelled_drain_does_nothing_more() {
    let mut world = World::listed_until(NEVER, 2);
    world.waits_at(3.0, &[Routed]);
    let report = world.drain.cancel(world.now).unwrap();
    assert_eq!(report.outcome, Cancelled);
    assert_eq!(world.run_until(400.0), None);
    assert_eq!(world.probes.len() as u64, report.probes);
}
