//! Planned moves.

use outfall_tests::raw::sequence_numbers;

use super::*;
use crate::seqadj::transfer_both_ways;

#[test]
fn a_move_and_then_a_drain_take_open_connections_along() {
    let group = Group::started(2);
    let crowd = Crowd {
        per_second: 50,
        ..Crowd::to(group.fronts())
    };
    let crowd = crowd.start(&group.lab.client);
    let Roles { owner, standby } = group.settled();

    group.members[owner].cli(&["move"]).success();
    assert_eq!(group.settled().owner, standby);
    let requested = [("reason", "request")];
    let moves = group.members[standby].metric("outfall_address_moves_total", &requested);
    assert_eq!(moves, Some(1.0));

    let report = group.members[standby].cli(&["drain", "--json"]).json();
    assert_eq!(report["outcome"], "safe", "{report}");
    assert!(report["movedFlows"].as_u64() >= Some(20), "{report}");
    group.members[standby].signal(Signal::SIGTERM);
    assert!(group.members[standby].wait_for_exit().success());
    group.lab.cut(&group.members[standby]);

    crowd.await_short(10);
    assert_survives(&group, crowd);
    assert_eq!(group.server.udp_peers().len(), 4, "UDP keeps its ports");
}

#[test]
fn an_old_owner_forwards_for_as_long_as_a_router_ignores_the_announcements() {
    let group = Group::started(2);
    let crowd = small_crowd(&group);
    let Roles { owner, standby } = group.settled();
    for address in group.addresses {
        pin(&group, address, owner);
    }

    group.members[owner].signal(Signal::SIGTERM);
    assert_eq!(group.successor_of(owner), standby);
    let opened_meanwhile = small_crowd(&group);
    throughout(Duration::from_secs(2), "the old owner stays", || {
        group.status(owner)["role"] == "yielding"
    });
    crowd.await_answers();

    forget_neighbours(&group);
    assert!(group.members[owner].wait_for_exit().success());
    opened_meanwhile.stop().assert_none_lost();
    assert_survives(&group, crowd);
}

#[test]
fn a_connection_with_adjusted_sequence_numbers_recovers_from_loss_after_a_move() {
    const PORT: u16 = 7001;
    const LENGTH: usize = 2_000_000;
    let mut group = Group::new(2);
    let service = Group::service("echo", group.lab.target.address()).tcp(LISTEN_PORT, PORT);
    // That is one port for each member.
    let config = group.config().service(service);
    let Roles { owner, standby } = group.start_all(config.set("limits.sourcePorts", "20000-20003"));
    let (client, target) = (&group.lab.client, &group.lab.target);
    let listener = target.listen(PORT);
    for host in [client, target] {
        host.set_offloads(false);
    }
    let connect = || {
        let near = eventually_some("the port is free", || {
            client.try_connect(group.front()).ok()
        });
        (near, listener.accept().0)
    };

    let (near, far) = connect();
    drop(far);
    near.expect_end().unwrap();
    drop(near);
    eventually("the target holds the port in TIME_WAIT", || {
        !target.peers_in_time_wait(PORT).is_empty()
    });
    let (near, far) = connect();
    assert_ne!(sequence_numbers(&far)[1], sequence_numbers(&near)[0]);

    move_to(&group, owner, standby);
    group.lab.cut(&group.members[owner]);
    transfer_both_ways([client, target], [&near, &far], LENGTH, 1);
    drop(far);
    near.finish().unwrap();
    eventually_eq("no connection is active", 0, || group.active(standby));
}
