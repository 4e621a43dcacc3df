use Health::*;
use proptest::prelude::*;

use super::*;

const ONE: Size = Size::Replicas(1);
const TWO: Size = Size::Replicas(2);
const OLD: Drift = Drift::Template;
const NEW: Drift = Drift::None;

/// Each is named after its ordinal.
fn pods(states: impl IntoIterator<Item = (Drift, Health)>) -> Vec<Member> {
    let member = |(ordinal, (drift, health)): (u32, _)| Member {
        name: ordinal.to_string(),
        ordinal: Some(ordinal),
        drift,
        health,
        duty: Duty::None,
    };
    (0..).zip(states).map(member).collect()
}

fn on_nodes(states: impl IntoIterator<Item = (Drift, Health)>) -> Step {
    let mut members = pods(states);
    members.iter_mut().for_each(|pod| pod.ordinal = None);
    next(Size::Nodes(members.len() as u32), &members)
}

fn failing() -> Health {
    Failing("ImagePullBackOff".into())
}

#[test]
fn an_image_changes_in_place_and_anything_else_takes_a_new_pod() {
    let step = |drift| next(TWO, &pods([(drift, Serving), (drift, Serving)]));
    assert_eq!(step(Drift::Image), Step::Upgrade("1".into()));
    assert_eq!(step(OLD), Step::Replace("1".into()));
    assert_eq!(step(NEW), Step::Done);
}

#[test]
fn the_next_pod_waits_until_the_last_one_serves() {
    let three = Size::Replicas(3);
    for state in [
        (OLD, Leaving),
        (NEW, Restarting),
        (NEW, Starting),
        (NEW, Settling),
    ] {
        let step = next(three, &pods([(OLD, Serving), (OLD, Serving), state]));
        assert!(matches!(step, Step::Wait(_)), "{step:?}");
    }
    let step = next(three, &pods([(OLD, Serving), (OLD, Serving)]));
    assert_eq!(step, Step::Wait("2 of 3 Pods exist".into()));
}

#[test]
fn a_failure_stops_the_roll_and_the_failed_pod_is_the_first_to_be_mended() {
    let step = next(TWO, &pods([(Drift::Image, Serving), (NEW, failing())]));
    let cause = "Pod 1 is not ready: ImagePullBackOff";
    assert_eq!(step, Step::Stalled(cause.into()));
    let mended = pods([(Drift::Image, failing()), (Drift::Image, Serving)]);
    assert_eq!(next(TWO, &mended), Step::Upgrade("0".into()));
}

#[test]
fn a_group_that_never_came_up_takes_a_mended_class() {
    let broken = pods([(OLD, failing()), (OLD, failing())]);
    assert_eq!(next(TWO, &broken), Step::Replace("1".into()));
    let alone = pods([(OLD, failing())]);
    assert_eq!(next(ONE, &alone), Step::Replace("0".into()));
}

#[test]
fn a_group_of_one_has_an_extra_replica_from_before_its_roll_until_after() {
    for (state, step) in [
        (vec![(OLD, Serving)], None),
        (vec![(OLD, Serving), (NEW, Starting)], None),
        (vec![(OLD, Serving), (NEW, Serving)], Some("0")),
        (vec![(OLD, Leaving), (NEW, Serving)], None),
        (vec![(NEW, Settling), (NEW, Serving)], None),
    ] {
        let members = pods(state);
        assert_eq!(needed(ONE, &members), 2, "{members:?}");
        match (next(ONE, &members), step) {
            (Step::Replace(name), Some(wanted)) => assert_eq!(name, wanted),
            (step, wanted) => assert!(matches!(step, Step::Wait(_)) && wanted.is_none()),
        }
    }
    assert_eq!(needed(ONE, &pods([(NEW, Serving), (NEW, Serving)])), 1);
}

#[test]
fn an_extra_replica_stands_in_when_somebody_deletes_every_pod() {
    assert_eq!(needed(ONE, &pods([(NEW, Leaving)])), 2);
    assert_eq!(needed(TWO, &pods([(NEW, Leaving), (NEW, Leaving)])), 3);
    assert_eq!(needed(TWO, &pods([(NEW, Leaving), (NEW, Serving)])), 2);
    assert_eq!(needed(Size::Replicas(0), &pods([(NEW, Leaving)])), 0);
    assert_eq!(needed(TWO, &[]), 2);
}

#[test]
fn a_pod_that_is_scaled_away_stands_in_for_nobody() {
    let members = pods([(OLD, Serving), (NEW, Lost), (NEW, Serving)]);
    assert!(matches!(next(TWO, &members), Step::Stalled(_)));
}

#[test]
fn a_dead_or_cordoned_node_does_not_hold_up_the_others() {
    let step = on_nodes([(OLD, Serving), (NEW, Serving), (NEW, Shedding), (OLD, Lost)]);
    assert_eq!(step, Step::Replace("0".into()));
    let step = on_nodes([(NEW, Serving), (OLD, Lost)]);
    let cause = "the node of Pod 1 does not report";
    assert_eq!(step, Step::Stalled(cause.into()));
}

#[test]
fn the_only_node_s_proxy_is_left_alone() {
    let step = on_nodes([(OLD, Serving)]);
    assert!(matches!(step, Step::Stalled(why) if why.contains("delete the Pod")));
}

#[test]
fn the_owner_of_floating_addresses_goes_last_and_only_with_a_standby_in_sync() {
    let step = |owner, [standby, other]: [(Drift, Health); 2]| {
        let mut members = pods([other, standby, (OLD, Serving)]);
        (members[1].duty, members[2].duty) = (Duty::Standby, owner);
        next(Size::Replicas(3), &members)
    };
    let replace = |name: &str| Step::Replace(name.into());
    let (old, new) = (|| (OLD, Serving), || (NEW, Serving));
    assert_eq!(step(Duty::Owner, [old(), old()]), replace("0"));
    assert_eq!(step(Duty::SoleOwner, [old(), new()]), replace("1"));
    assert_eq!(step(Duty::Owner, [new(), new()]), replace("2"));
    for held in [
        step(Duty::Owner, [(OLD, Leaving), new()]),
        step(Duty::SoleOwner, [new(), new()]),
    ] {
        assert!(matches!(held, Step::Wait(_)), "{held:?}");
    }
}

fn any_state() -> impl Strategy<Value = (Drift, Health)> {
    let healths = [Settling, Shedding, Starting, Restarting, Leaving, Lost];
    let trouble = prop::sample::select([&healths[..], &[failing()]].concat());
    (
        prop::sample::select(&[NEW, Drift::Image, OLD][..]),
        prop_oneof![2 => Just(Serving), 1 => trouble],
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        cases: 2000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_step_takes_the_last_serving_pod_or_a_current_one_or_follows_a_failure(
        replicas in 0..4u32,
        states in prop::collection::vec(any_state(), 0..5),
    ) {
        let (size, members) = (Size::Replicas(replicas), pods(states));
        if let Step::Upgrade(name) | Step::Replace(name) = next(size, &members) {
            let staying = &members[..needed(size, &members) as usize];
            let (picked, others): (Vec<_>, Vec<_>) = staying.iter().partition(|pod| pod.name == name);
            prop_assert_ne!(picked[0].drift, NEW);
            prop_assert!(!picked[0].is_ready() || others.iter().any(|pod| pod.health == Serving));
            prop_assert!(!others.iter().any(|pod| pod.drift == NEW && pod.is_down()));
            prop_assert!(!others.iter().any(|pod| matches!(pod.health, Leaving | Restarting)));
        }
    }
}
