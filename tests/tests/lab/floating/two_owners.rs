//! False alarms, after which two members believe that they own the addresses.

use super::*;

#[test]
fn a_paused_owner_wakes_up_and_leaves_the_addresses_to_its_successor() {
    let group = Group::started(2);
    let crowd = small_crowd(&group);
    let Roles { owner, standby } = group.replicated();

    group.pause(owner);
    assert_eq!(group.successor_of(owner), standby);
    forget_neighbours(&group);
    let opened_meanwhile = small_crowd(&group);
    crowd.await_answers();

    group.members[owner].signal(Signal::SIGCONT);
    assert_eq!(group.settled().owner, standby);
    assert_serves(&group, &group.lab.client);
    opened_meanwhile.stop().assert_none_lost();
    assert_survives(&group, crowd);
}

#[test]
fn an_owner_that_was_cut_off_unawares_returns_and_one_owner_remains() {
    let group = Group::started(2);
    let crowd = small_crowd(&group);
    let Roles { owner, .. } = group.replicated();

    group.lab.isolate(&group.members[owner]);
    group.successor_of(owner);
    let opened_meanwhile = small_crowd(&group);

    group.lab.mend(&group.members[owner]);
    group.settled();
    assert_serves(&group, &group.lab.client);
    opened_meanwhile.stop().assert_none_lost();
    assert_survives(&group, crowd);
}

#[test]
fn both_sides_of_a_partition_open_flows_and_all_survive_its_healing() {
    let group = Group::started(2);
    let crowd = small_crowd(&group);
    let Roles { owner, standby } = group.replicated();
    let peer = group.members[standby].address();

    // The members lose each other, and the router still reaches both.
    group.members[owner].nft(&format!(
        "table ip partition {{
            chain input {{ type filter hook input priority filter; ip saddr {peer} drop; }}
            chain output {{ type filter hook output priority filter; ip daddr {peer} drop; }}
        }}"
    ));
    group.successor_of(owner);
    assert_eq!(group.status(owner)["role"], "owner");
    let [ipv4, ipv6] = group.addresses;
    pin(&group, ipv4, owner);
    pin(&group, ipv6, standby);
    let fronts = [group.front(), (ipv6, LISTEN_PORT_TO_IPV6).into()];
    let opened_meanwhile = Crowd::to(fronts).start(&group.lab.client);
    crowd.await_answers();

    group.members[owner].nft("delete table ip partition");
    let winner = group.owner();
    eventually_eq("the tables are merged", 32, || group.active(winner));
    forget_neighbours(&group);
    let Roles { standby: loser, .. } = group.settled();
    group.lab.cut(&group.members[loser]);
    opened_meanwhile.stop().assert_none_lost();
    assert_survives(&group, crowd);
}
