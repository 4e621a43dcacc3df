//! What the status, a drain and `outfall move` are told.

use super::{TICK, address, checks::Promise, events::Event, ms, world::World};
use crate::{
    floating::election::Refusal,
    model::floating::{Departure, Role},
};

fn group(hosts: usize) -> World {
    World::settled(1, hosts, Promise::Recovers)
}

fn after(world: &mut World, event: Event) {
    world.apply(event);
    world.run(ms(500)).unwrap();
}

fn departure(world: &World, host: usize) -> Departure {
    world.election(host).departure(world.now, true, 7)
}

#[test]
fn every_member_names_the_same_owner_and_standby() {
    let world = group(3);
    let epoch = world.election(0).advert().epoch;
    for (host, role) in [Role::Owner, Role::Standby, Role::Backup]
        .into_iter()
        .enumerate()
    {
        let status = world.election(host).status();
        assert_eq!(
            (status.member, status.role, status.epoch),
            (Some(address(host)), role, epoch)
        );
        assert_eq!(
            (status.owner, status.standby),
            (Some(address(0)), Some(address(1)))
        );
        assert!(status.in_sync && status.announced);
    }
}

#[test]
fn a_standby_that_is_getting_its_copy_is_named_but_not_in_sync() {
    let mut world = group(3);
    world.copy_time = ms(5000);
    after(&mut world, Event::Configure(1, 1, false));
    let status = world.election(0).status();
    assert_eq!((status.standby, status.in_sync), (Some(address(2)), false));
    assert_eq!(world.election(1).status().member, None);
    let waits = "192.0.2.2 has yet to get the flows of the floating addresses";
    assert_eq!(departure(&world, 0), Departure::Moving(waits.into()));
}

#[test]
fn a_move_that_cannot_happen_is_refused_with_its_reason() {
    let ask = |world: &mut World, to: Option<usize>| {
        world.process(0).election.request_move(to.map(address))
    };
    let mut world = World::new(1, 2, Promise::Recovers);
    world.run(TICK).unwrap();
    assert_eq!(ask(&mut world, None), Err(Refusal::NoOwner));

    let mut world = group(2);
    assert_eq!(ask(&mut world, Some(9)), Err(Refusal::NoMember(address(9))));
    assert_eq!(ask(&mut world, Some(0)), Ok(address(0)));
    after(&mut world, Event::Cordon(1, ms(5000)));
    assert_eq!(ask(&mut world, Some(1)), Err(Refusal::Unable(address(1))));
    assert_eq!(ask(&mut world, None), Err(Refusal::NoSuccessor));
    assert_eq!(world.election(0).advert().request, None);
}

#[test]
fn any_member_can_ask_for_a_move_and_can_withdraw_that() {
    let mut world = group(3);
    world.copy_time = ms(1000);
    after(&mut world, Event::Request(1, Some(2)));
    world.process(1).election.withdraw_request();
    world.run(ms(2000)).unwrap();
    assert_eq!(world.with_role(Role::Owner), Some(0));

    after(&mut world, Event::Request(1, Some(2)));
    world.run(ms(2000)).unwrap();
    assert_eq!(world.with_role(Role::Owner), Some(2));
    assert_eq!(world.election(1).advert().request, None);
}

#[test]
fn a_departing_owner_says_at_each_stage_what_it_waits_for() {
    let (mut world, mut stages) = (group(2), Vec::new());
    world.announce_time = ms(1000);
    world.apply(Event::Cordon(0, ms(10_000)));
    for _ in 0..150 {
        stages.push(departure(&world, 0));
        world.run(TICK).unwrap();
    }
    stages.dedup();
    let waits = [
        "the floating addresses have yet to move to 192.0.2.1",
        "192.0.2.1 has yet to announce the floating addresses",
        "packets for the floating addresses came here within the last second",
        "192.0.2.1 has yet to confirm the last changes to the flows",
    ];
    assert_eq!(
        stages[..4],
        waits.map(|wait| Departure::Moving(wait.into()))
    );
    assert_eq!(stages[4..], [Departure::Free { moved_flows: 7 }]);
}

#[test]
fn an_owner_whose_standby_has_gone_has_no_successor() {
    let mut world = group(2);
    after(&mut world, Event::Drain(1, ms(5000)));
    assert_eq!(departure(&world, 0), Departure::NoSuccessor);
}

#[test]
fn a_standby_that_drains_waits_for_the_next_but_not_for_ever() {
    let mut world = group(3);
    world.copy_time = ms(60_000);
    after(&mut world, Event::Drain(1, ms(5000)));
    let waits = "this member is the standby, until the next has the flows";
    assert_eq!(departure(&world, 1), Departure::Moving(waits.into()));
    let (standby, free) = (world.election(1), Departure::Free { moved_flows: 0 });
    assert_eq!(standby.departure(world.now, false, 0), free);
    assert_eq!(standby.departure(world.now + ms(30_000), true, 0), free);
}
