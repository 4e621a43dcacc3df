//! An owner that goes without a word.

use super::*;

#[test]
fn connections_survive_a_killed_owner_and_then_a_cut_link() {
    let group = Group::started(3);
    let crowd = small_crowd(&group);

    let Roles { owner, standby } = group.replicated();
    group.members[owner].kill();
    assert_eq!(group.successor_of(owner), standby);
    assert_serves(&group, &group.lab.client);

    let Roles { owner, standby } = group.replicated();
    group.lab.cut(&group.members[owner]);
    assert_eq!(group.successor_of(owner), standby);
    assert_serves(&group, &group.lab.client);

    assert_survives(&group, crowd);
    assert_eq!(group.server.udp_peers().len(), 4 + 8, "UDP keeps its ports");
}
