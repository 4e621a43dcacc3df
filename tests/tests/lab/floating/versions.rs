//! Members of two releases.

use super::*;

#[test]
fn connections_move_to_a_build_with_another_map_layout_and_back_in_a_crash() {
    let mut group = Group::new(2);
    let config = group.config();
    group.members[0].launch(&config);
    group.members[1].launch(Launch::new(config).binary(&proxy::next_binary()));
    let Roles { owner, standby } = group.settled();
    assert!(group.members[1].log().contains("+next"));
    let crowd = small_crowd(&group);

    move_to(&group, owner, standby);
    let opened_there = small_crowd(&group);
    group.replicated();
    group.lab.cut(&group.members[standby]);
    assert_eq!(group.successor_of(standby), owner);

    opened_there.stop().assert_none_lost();
    assert_survives(&group, crowd);
}
