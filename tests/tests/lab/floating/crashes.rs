//! An owner that goes without a word.

use std::io::ErrorKind;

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

/// The killed owner's kernel sees a connection end, and would have only its port for the next.
#[test]
fn a_port_that_the_standby_takes_for_busy_goes_to_no_other_client() {
    let mut group = Group::new(2);
    group.interval = Duration::from_secs(2);
    let config = group.config().set("limits.sourcePorts", "20000-20003");
    group.start_all(config);
    let (client, front) = (&group.lab.client, group.front());
    let first = client.connect(front);
    first.echo(1, 10).unwrap();
    let Roles { owner, standby } = group.replicated();

    group.members[owner].kill();
    first.finish().unwrap();
    let second = client.try_connect(front);
    assert_eq!(group.successor_of(owner), standby);
    eventually_eq("the first is known to be over", 0, || group.active(standby));
    assert_eq!(second.unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

/// The standby has the first connection's closed flow, and has never heard of the second.
#[test]
fn a_flow_that_closed_before_a_crash_carries_nothing_of_its_ports_next_connection() {
    const PORT: u16 = 7001;
    let mut group = Group::new(2);
    group.interval = Duration::from_secs(1);
    let service = Group::service("echo", group.lab.target.address()).tcp(LISTEN_PORT, PORT);
    let config = group.config().service(service);
    group.start_all(config.set("limits.sourcePorts", "20000-20003"));
    let (client, listener) = (&group.lab.client, group.lab.target.listen(PORT));
    let (near, (far, _)) = (client.connect(group.front()), listener.accept());
    let Roles { owner, standby } = group.replicated();
    let to_first = format!("tcp dport {}", near.local_addr().unwrap().port());
    drop(far);
    near.finish().unwrap();
    eventually_eq("it has closed", 0, || group.active(owner));
    let to_first = client.count_packets(&[to_first]);
    throughout(
        5 * group.interval,
        "the port's hold ends in silence",
        || to_first.packets() == 0,
    );

    group.members[owner].kill();
    let (_near, (far, _)) = (client.connect(group.front()), listener.accept());
    assert_eq!(group.successor_of(owner), standby);
    far.send_seeded(1, 10).unwrap();
    let end = far.expect_end().unwrap_err().kind();
    assert_eq!((end, to_first.packets()), (ErrorKind::ConnectionReset, 0));
}

#[test]
fn a_port_is_given_out_again_once_the_standby_must_know_that_it_is_free() {
    let mut group = Group::new(2);
    let config = group.config().set("limits.sourcePorts", "20000-20003");
    group.start_all(config);
    for seed in 0..2 {
        let connect = || group.lab.client.try_connect(group.front()).ok();
        let stream = eventually_some("the only port is free", connect);
        stream.echo(seed, 10).unwrap();
        stream.finish().unwrap();
    }
}
