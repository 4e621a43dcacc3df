//! Seeded runs of 2 to 5 members, in three kinds that promise less as more goes wrong.

use std::{ops::Range, time::Duration};

use super::{
    INTERVAL, TICK,
    checks::{Promise, Verdict},
    events::Event,
    host::Host,
    ms,
    world::World,
};
use crate::{floating::election::State, model::floating::Role};

/// How many seeds of each kind run by default.
const QUICK: u64 = 28;

type Spoil = fn(&mut Host);
type Run = fn(u64, Spoil) -> Verdict;

fn settled(seed: u64, promise: Promise, spoil: Spoil) -> Result<World, String> {
    let mut world = World::new(seed, 2 + seed as usize % 4, promise);
    world.copy_time = *world.rng.choice(&[TICK, TICK, ms(200), ms(1500)]).unwrap();
    world.settle()?;
    world.spoil = spoil;
    if world.rng.u8(..5) == 0 {
        world.announce_time = ms(15_000);
    }
    Ok(world)
}

/// Most often the owner or the standby.
fn any_host(world: &mut World) -> usize {
    let role = [Role::Owner, Role::Owner, Role::Standby, Role::Backup][world.rng.usize(..4)];
    let other = world.rng.usize(..world.hosts.len());
    (world.with_role(role).filter(|_| role != Role::Backup)).unwrap_or(other)
}

/// As often about as long as three heartbeats as much longer.
fn any_time(world: &mut World) -> Duration {
    let longest = [500, 500, 2000, 4000, 12_000][world.rng.usize(..5)];
    ms(world.rng.u64(40..longest))
}

fn any_plan(world: &mut World) -> (Event, Duration) {
    let (host, time) = (any_host(world), any_time(world));
    let to = Some(world.rng.usize(..world.hosts.len())).filter(|_| world.rng.bool());
    let event = match world.rng.u8(..4) {
        0 => Event::Drain(host, time),
        1 => Event::Cordon(host, time),
        2 => Event::Request(host, to),
        _ => Event::Unlist(host, time),
    };
    (event, time)
}

fn any_crash(world: &mut World, host: usize, time: Duration) -> Event {
    use Event::*;
    [Kill, Stop, Reboot, Pause, Freeze, LinkDown][world.rng.usize(..6)](host, time)
}

fn any_fault(world: &mut World) -> (Event, Duration) {
    let (host, time) = (any_host(world), any_time(world));
    let event = match world.rng.u8(..10) {
        0..2 => Event::Partition(world.rng.u8(..), time),
        2 => Event::Block(host, any_host(world), time),
        3 => Event::Storm(world.rng.f64(), time),
        4..7 => return any_plan(world),
        _ => any_crash(world, host, time),
    };
    (event, time)
}

/// The events overlap. A drain that has found no successor by the end is called off.
fn overlap(mut world: World, draw: fn(&mut World) -> (Event, Duration)) -> Verdict {
    let mut end = world.now;
    for _ in 0..6 {
        let (event, time) = draw(&mut world);
        world.apply(event);
        end = end.max(world.now + time + ms(500));
        let gap = any_time(&mut world) / 3;
        world.run(gap)?;
    }
    world.run(end.saturating_sub(world.now))?;
    if world.hosts.iter().all(|host| host.drain.is_some()) {
        world.hosts[0].drain = None;
    }
    let has_drained = |world: &World| world.hosts.iter().all(|host| host.drain.is_none());
    world.run_until(
        "the drains",
        ms(20_000) + 4 * world.announce_time,
        has_drained,
    )?;
    world.settle()
}

fn planned_moves(seed: u64, spoil: Spoil) -> Verdict {
    overlap(settled(seed, Promise::Seamless, spoil)?, any_plan)
}

fn chaos(seed: u64, spoil: Spoil) -> Verdict {
    overlap(settled(seed, Promise::Recovers, spoil)?, any_fault)
}

fn single_faults(seed: u64, spoil: Spoil) -> Verdict {
    let mut world = settled(seed, Promise::KeepsFlows, spoil)?;
    for _ in 0..3 {
        let (host, time) = (any_host(&mut world), any_time(&mut world));
        let (standby, end) = (world.with_role(Role::Standby).unwrap(), world.now + time);
        let (was_owner, event) = (
            world.hosts[host].is_owner(),
            any_crash(&mut world, host, time),
        );
        world.apply(event);
        // The last heartbeat takes up to two steps, and the deadline falls within a third.
        let most = 3 * INTERVAL + 3 * TICK;
        if was_owner && time > most {
            world.run_until("a takeover", most, |world| world.hosts[standby].is_owner())?;
        }
        world.run(end.saturating_sub(world.now))?;
        world.settle()?;
    }
    Ok(())
}

fn sweep(run: Run, seeds: Range<u64>) {
    for seed in seeds {
        if let Err(fault) = run(seed, |_| ()) {
            panic!("seed {seed}: {fault}");
        }
    }
}

#[test]
fn planned_moves_drop_no_packet_and_each_has_a_cause() {
    sweep(planned_moves, 0..QUICK);
}

#[test]
fn a_crash_is_taken_over_in_three_heartbeats_and_nobody_returns_with_stale_flows() {
    sweep(single_faults, 0..QUICK);
}

#[test]
fn any_mix_of_faults_ends_with_one_owner_and_a_standby_in_sync() {
    sweep(chaos, 0..QUICK);
}

#[test]
#[ignore = "takes a minute"]
fn full_sweeps_find_no_fault() {
    for run in [planned_moves, single_faults, chaos] {
        sweep(run, QUICK..1000);
    }
}

#[test]
fn the_checks_fail_when_a_rule_is_broken() {
    let controls: [(&str, Run, Spoil); 7] = [
        ("one share for two", chaos, |host| host.lease.share = 0),
        ("nobody forwards", planned_moves, |host| {
            host.lease.forwards &= host.lease.owns;
        }),
        ("free too early", planned_moves, |host| {
            let own = &mut host.process.as_mut().unwrap().election.own;
            if own.state == State::Yielding && host.drain.is_some() {
                own.state = State::Backup;
            }
        }),
        ("stale flows", single_faults, |host| {
            host.lease.is_permanent |= host.lease.owns;
        }),
        ("no cause", planned_moves, |host| {
            let election = &mut host.process.as_mut().unwrap().election;
            if election.own.announced && !election.own.has_doubts {
                _ = election.request_move(None);
            }
        }),
        ("the epoch has fallen", planned_moves, |host| {
            let duties = &mut host.process.as_mut().unwrap().election.duties;
            duties.announce = duties
                .announce
                .map(|epoch| epoch - u64::from(host.lease.share) * 100_000);
        }),
        ("waited in vain for agreement", chaos, |host| {
            host.lease.answers = true
        }),
    ];
    for (expected, run, spoil) in controls {
        let mut faults = (0..QUICK).filter_map(|seed| run(seed, spoil).err());
        assert!(
            faults.any(|fault| fault.starts_with(expected)),
            "{expected}"
        );
    }
}
