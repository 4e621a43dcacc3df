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

#[test]
fn a_member_that_returns_with_stale_flows_neither_answers_nor_brings_them_back() {
    let mut group = Group::started(2);
    let (kept, closed_meanwhile) = (small_crowd(&group), small_crowd(&group));
    let Roles {
        owner: old,
        standby: new,
    } = group.replicated();
    group.lab.cut(&group.members[old]);
    group.members[old].kill();
    group.successor_of(old);
    closed_meanwhile.stop().assert_none_lost();
    let opened_meanwhile = small_crowd(&group);

    // First its programs and maps are back, with no process.
    group.lab.mend(&group.members[old]);
    group
        .lab
        .client
        .ping(group.members[old].address(), 8)
        .unwrap();
    let from_old = format!("ether saddr {}", mac_of(&group.members[old]));
    let [ipv4, ipv6] = group.addresses;
    group.lab.node().nft(&format!(
        "table arp returned {{ chain input {{
            type filter hook input priority filter; {from_old} arp saddr ip {ipv4} counter
        }}; }}"
    ));
    let sent = group.lab.node().count_packets(&[
        format!("{from_old} ip saddr {ipv4}"),
        format!("{from_old} ip6 saddr {ipv6}"),
    ]);
    forget_neighbours(&group);
    assert_serves(&group, &group.lab.client);
    let config = group.config();
    group.members[old].start(config);
    assert_eq!(group.settled().owner, new);
    let arp = group.lab.node().exec("nft list table arp returned");
    assert!(arp.contains("packets 0 "), "{arp}");
    assert_eq!(sent.packets(), 0);

    move_to(&group, old, old);
    eventually_eq("the open connections", 32, || group.active(old));
    kept.stop().assert_none_lost();
    assert_survives(&group, opened_meanwhile);
    assert!(sent.packets() > 0, "the counter sees what it sends");
}

#[test]
fn a_lone_owner_forwards_when_it_is_killed_and_a_newcomer_leaves_it_the_addresses() {
    let mut group = Group::new(2);
    let config = group.config();
    // The newcomer has the lower address, and so would win an election.
    let (newcomer, lone) = (0, 1);
    group.members[lone].start(&config);
    assert_eq!(group.owner(), lone);
    let crowd = small_crowd(&group);

    group.members[lone].kill();
    group.members[newcomer].start(&config);
    throughout(8 * group.interval, "the newcomer waits", || {
        group.status(newcomer)["role"] == "backup"
    });
    forget_neighbours(&group);
    assert_serves(&group, &group.lab.client);

    group.members[lone].start(&config);
    assert_eq!(group.settled().owner, lone);
    move_to(&group, newcomer, newcomer);
    assert_survives(&group, crowd);
}

/// The new owner's end of the old stream stays open, since no FIN has come.
#[test]
fn a_member_that_returns_is_not_in_sync_by_the_stream_that_it_left() {
    let mut group = Group::started(2);
    let (old, config) = (group.owner(), group.config());
    group.members[old].nft(&format!(
        "table inet streams {{ chain output {{
            type filter hook output priority filter
            tcp sport {HEARTBEAT_PORT} drop; tcp dport {HEARTBEAT_PORT} drop
        }}; }}"
    ));
    group.members[old].kill();
    let new = group.successor_of(old);

    group.members[old].launch(config);
    group.await_member(old);
    throughout(3 * group.interval, "it is not in sync", || {
        group.status(new)["inSync"] == false
    });

    group.members[old].nft("delete table inet streams");
    assert_eq!(group.settled().owner, new);
}
