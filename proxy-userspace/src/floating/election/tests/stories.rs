//! Cases that random events seldom bring about. Each runs with several timings of the heartbeats.

use super::{
    TICK, address,
    checks::{Promise, Verdict},
    events::Event::*,
    ms,
    world::World,
};
use crate::{floating::election::Advert, model::floating::MoveReason};

/// Host 0 begins as the owner, and host 1 as its standby. The story must leave them able to settle.
fn tell(hosts: usize, promise: Promise, story: impl Fn(&mut World) -> Verdict) {
    for seed in 0..5 {
        let mut world = World::settled(seed, hosts, promise);
        let told = (world.run(TICK * seed as u32))
            .and_then(|()| story(&mut world))
            .and_then(|()| world.settle());
        told.unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
    }
}

fn until_owner(world: &mut World, host: usize) -> Verdict {
    world.run_until("a move", ms(2000), |world| world.hosts[host].is_owner())
}

fn took_over(world: &World, expected: &[(usize, MoveReason)]) -> Verdict {
    let takeovers = &world.judge.takeovers[1..];
    world.require(takeovers == expected, || {
        format!("the moves were {takeovers:?}")
    })
}

#[test]
fn an_owner_that_comes_back_does_not_take_the_addresses_back() {
    for fault in [Kill, Stop, Reboot, Pause, Freeze, LinkDown] {
        tell(2, Promise::KeepsFlows, |world| {
            world.apply(fault(0, ms(1000)));
            world.run(ms(1000))?;
            world.settle()?;
            took_over(world, &[(1, MoveReason::Failover)])
        });
    }
}

#[test]
fn an_owner_frozen_until_its_stream_has_ended_still_waits_for_its_standby() {
    tell(2, Promise::KeepsFlows, |world| {
        world.apply(Freeze(0, ms(6000)));
        world.run(ms(6000))
    });
}

#[test]
fn an_owner_that_has_slept_through_two_moves_outranks_nobody() {
    tell(3, Promise::KeepsFlows, |world| {
        world.apply(Freeze(0, ms(2500)));
        world.apply(Block(2, 0, ms(3200)));
        world.run(ms(600))?;
        world.apply(Request(1, Some(2)));
        world.run(ms(3000))?;
        let moves = [(1, MoveReason::Failover), (2, MoveReason::Request)];
        world.require(world.hosts[2].is_owner(), || "it was outranked".into())?;
        took_over(world, &moves)
    });
}

#[test]
fn a_pause_of_all_members_moves_nothing() {
    tell(3, Promise::KeepsFlows, |world| {
        (0..3).for_each(|host| world.apply(Freeze(host, ms(1000))));
        world.run(ms(1300))?;
        world.require(world.hosts[0].answers(world.now), || {
            "it has not resumed".into()
        })?;
        took_over(world, &[])
    });
}

#[test]
fn a_standby_that_has_dropped_its_flows_does_not_take_over_when_its_link_returns() {
    tell(2, Promise::KeepsFlows, |world| {
        world.apply(LinkDown(1, ms(100)));
        world.apply(Block(0, 1, ms(500)));
        world.run(ms(1000))?;
        took_over(world, &[])
    });
}

#[test]
fn an_owner_with_no_standby_keeps_the_addresses_while_its_process_is_dead() {
    tell(2, Promise::KeepsFlows, |world| {
        world.apply(Stop(1, ms(500)));
        world.run(ms(200))?;
        world.apply(Kill(0, ms(3000)));
        world.run(ms(3000))?;
        took_over(world, &[])
    });
}

#[test]
fn the_winner_announces_again_though_it_never_heard_the_loser_as_an_owner() {
    tell(2, Promise::Recovers, |world| {
        // The one that announces last is given the lower epoch, as a slow clock can bring about.
        world.apply(Partition(1, ms(1000)));
        world.apply(Block(1, 0, ms(1400)));
        world.run(ms(800))?;
        let epoch = world.election(1).advert().epoch + 1;
        let winner = world.process(0);
        (winner.election.own.epoch, winner.election.highest_epoch) = (epoch, epoch);
        (winner.election.duties.announce, winner.announcing) = (Some(epoch), Some(epoch));
        winner.facts.announced = epoch;
        world.run(ms(1000))
    });
}

#[test]
fn a_request_for_a_member_that_then_drains_holds_up_no_other_move() {
    tell(3, Promise::Seamless, |world| {
        world.apply(Request(0, Some(1)));
        world.apply(Drain(1, ms(3000)));
        world.apply(Cordon(0, ms(3000)));
        until_owner(world, 2)
    });
}

#[test]
fn a_hand_over_is_not_turned_to_another_member_or_taken_back() {
    for event in [
        Request(0, Some(2)),
        Configure(0, 1, false),
        Cordon(0, ms(0)),
    ] {
        tell(3, Promise::Seamless, |world| {
            world.apply(Cordon(0, ms(3000)));
            let hands_over = |world: &World| world.election(0).advert().hand_over.is_some();
            world.run_until("a hand-over", ms(1000), hands_over)?;
            world.apply(Block(1, 0, ms(80)));
            world.apply(event);
            world.run(ms(500))?;
            world.apply(Configure(0, 1, true));
            took_over(world, &[(1, MoveReason::Cordon)])
        });
    }
}

#[test]
fn an_owner_that_hears_of_a_higher_epoch_first_waits_for_its_owner() {
    tell(3, Promise::KeepsFlows, |world| {
        let (now, epoch) = (world.now, world.election(0).advert().epoch);
        let hearsay = Advert {
            epoch: epoch + 1,
            owner: Some(address(0)),
            ..world.election(2).advert().clone()
        };
        world.process(2).election.highest_epoch = hearsay.epoch;
        world.process(0).election.hear(now, address(2), hearsay);
        world.run(ms(200))?;
        let has_waited = world.election(0).advert().epoch == epoch;
        world.run(ms(300))?;
        let has_risen = world.election(0).advert().epoch > epoch + 1;
        world.require(has_waited && has_risen, || {
            format!("{has_waited}, {has_risen}")
        })
    });
}

#[test]
fn a_member_that_is_no_longer_listed_forwards_through_a_second_slow_move() {
    tell(3, Promise::Seamless, |world| {
        world.announce_time = ms(5000);
        (0..3).for_each(|host| world.apply(Configure(host, 0, false)));
        until_owner(world, 1)?;
        world.apply(Kill(2, ms(40)));
        world.run(ms(500))?;
        world.apply(Cordon(1, ms(10_000)));
        until_owner(world, 2)?;
        world.run(ms(2000))?;
        (0..3).for_each(|host| world.apply(Configure(host, 0, true)));
        Ok(())
    });
}
