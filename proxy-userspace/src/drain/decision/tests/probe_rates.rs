//! What a drain costs the cluster, and how it shares its probes out.

use super::world::{NEVER, World, lost, name, pick};
use crate::{
    drain::decision::probes::schedule::{BURST, RATE, REFRESH_RATE, SLOTS},
    model::drain::Outcome,
};

/// Probes a second between two times.
fn rate(world: &World, from: f64, to: f64) -> f64 {
    let sent = world
        .probes
        .iter()
        .filter(|(time, _)| (from..to).contains(time));
    sent.count() as f64 / (to - from)
}

#[test]
fn many_services_share_a_capped_rate_evenly() {
    let mut world = World::new(200, |_, _, rng| pick(rng, 50, false));
    assert_eq!(world.run_until(5.0), None);
    for second in [0.0, 1.0, 2.0, 3.0, 4.0] {
        assert!((RATE - BURST..=RATE + BURST).contains(&rate(&world, second, second + 1.0)));
    }
    for host in (0..200).map(name) {
        let own = world
            .probes
            .iter()
            .filter(|(_, probe)| probe.url.host() == Some(host.as_str()));
        assert!((24..=26).contains(&own.count()), "{host}");
    }
}

#[test]
fn hundreds_of_hanging_urls_do_not_hold_up_one_that_answers() {
    let mut world = World::new(500, |_, probe, rng| match probe.url.host() {
        Some("s0") => pick(rng, 20, false),
        _ => lost(),
    });
    assert_eq!(world.run_until(1.0), None);
    let cleared = |world: &World| {
        let waiting = world.drain.progress(world.now).waiting;
        waiting
            .iter()
            .all(|wait| wait.service != Some(name(0)) || wait.family.is_none())
    };
    assert!(cleared(&world));
    assert_eq!(world.run_until(9.0), None);
    assert!(cleared(&world));
    assert!(world.most_under_way <= SLOTS);
    let hosts = world.probes.iter().map(|(_, probe)| probe.url.host());
    assert_eq!(hosts.collect::<std::collections::HashSet<_>>().len(), 500);
}

#[test]
fn a_long_wait_costs_few_probes_and_still_ends_within_a_second() {
    for (services, backends, most) in [
        (1, 3, 6.0),
        (3, 3, 18.0),
        (20, 5, REFRESH_RATE),
        (1, 100, REFRESH_RATE),
    ] {
        let mut world =
            World::new(services, move |_, _, rng| pick(rng, backends, false)).flow(0.0..60.0);
        let report = world.finish();
        assert_eq!(report.outcome, Outcome::Safe);
        assert!(
            (60.0..61.0).contains(&report.duration_seconds),
            "{report:?}"
        );
        assert!(rate(&world, 20.0, 60.0) <= most, "{services} of {backends}");
    }
}

#[test]
fn a_proxy_that_stays_routed_rests_between_streaks() {
    for (backends, most) in [(1, 5.0), (3, 20.0), (100, 200.0)] {
        let mut world = World::listed_until(NEVER, backends).flow(0.0..NEVER);
        assert_eq!(world.run_until(60.0), None);
        assert!(rate(&world, 0.0, 60.0) <= most, "{backends} backends");
    }
}

#[test]
fn streaks_too_long_to_be_refreshed_delay_the_exit_and_are_not_cut_short() {
    let mut world = World::new(50, |_, _, rng| pick(rng, 10, false)).flow(0.0..40.0);
    assert_eq!(world.finish().outcome, Outcome::Safe);
    assert!(rate(&world, 20.0, 40.0) <= REFRESH_RATE + 3.0);
    let fresh = world.probes.iter().filter(|(time, _)| *time >= 30.0);
    assert!(fresh.count() >= 50 * 166);
}
