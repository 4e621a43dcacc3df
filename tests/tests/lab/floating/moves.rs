//! Planned moves.

use super::*;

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
