//! What is answered at the floating addresses.

use outfall_tests::raw::{ACK, Frame, Packet, Segment};

use super::*;

#[test]
fn the_owner_alone_serves_the_addresses_in_and_between_both_families() {
    let group = Group::started(2);
    let client = &group.lab.client;

    assert_serves(&group, client);
    assert_eq!(group.server.sources(), group.addresses.into());
    for address in group.addresses {
        client.ping(address, 100).unwrap();
    }

    let _crowd = small_crowd(&group);
    let Roles { owner, standby } = group.replicated();
    for (member, owns) in [(owner, 1), (standby, 0)] {
        let (status, host) = (group.status(member), &group.members[member]);
        assert_eq!(status["addresses"], json!(group.addresses));
        assert_eq!(status["owner"], json!(group.members[owner].address()));
        assert_eq!(status["standby"], json!(group.members[standby].address()));
        eventually_eq("copies are not active", 16 * owns, || group.active(member));
        for address in group.addresses.map(|address| address.to_string()) {
            let labels = [("address", address.as_str())];
            assert_eq!(host.metrics().count("outfall_address_owner", &labels), owns);
            assert!(!host.exec("ip address").contains(&format!("{address}/")));
        }
    }
}

/// Sends segments that belong to no flow, in both families. Tells how many RSTs have come back.
fn stray_segments(group: &Group) -> (impl Fn(), impl Fn() -> u64) {
    let client = &group.lab.client;
    let resets = client.count_packets(&[format!("tcp sport {LISTEN_PORT} tcp flags rst")]);
    let (tap, router) = (client.tap("eth0"), group.lab.node().mac(client.name()));
    let send = move || {
        for (from, to) in [client.address(), client.address6()]
            .into_iter()
            .zip(group.addresses)
        {
            let (from, to) = ((from, 999).into(), (to, LISTEN_PORT).into());
            tap.send(&Frame {
                to: router,
                from: client.mac("eth0"),
                tag: None,
                packet: Packet::tcp(from, to, &Segment::new(ACK, 1, 1), b"stray").bytes(),
            });
        }
    };
    (send, move || resets.packets())
}

#[test]
fn a_stray_segment_is_reset_once_a_move_is_over_and_never_by_the_nodes_own_stack() {
    let group = Group::started(2);
    let (send, resets) = stray_segments(&group);
    let to_stack = [format!("tcp dport {LISTEN_PORT}")];
    let members = group.members.iter();
    let leaks: Vec<_> = members
        .map(|member| member.count_packets(&to_stack))
        .collect();
    let Roles { owner, standby } = group.settled();

    send();
    move_to(&group, standby, standby);
    group.lab.cut(&group.members[owner]);

    eventually("both families are reset", || {
        let known = resets();
        send();
        resets() >= known + 2
    });
    assert!(leaks.iter().all(|leak| leak.packets() == 0));
}

#[test]
#[ignore = "needs a quiet machine"]
fn full_serial_a_stray_segment_is_dropped_just_after_a_takeover() {
    let group = Group::started(2);
    let (send, resets) = stray_segments(&group);
    let owner = group.owner();

    group.lab.cut(&group.members[owner]);
    let successor = &group.members[group.successor_of(owner)];
    throughout(Duration::from_secs(1), "nothing is reset", || {
        send();
        resets() == 0
    });
    assert!(successor.metric("outfall_drops_total", &[("reason", "moving")]) >= Some(2.0));
    eventually("they are reset", || {
        send();
        resets() > 0
    });
}
