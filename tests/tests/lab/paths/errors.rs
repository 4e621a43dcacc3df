//! ICMP errors reach the sender in its own family, whoever made them.

use std::io::ErrorKind;

use outfall_tests::traffic::{SocketOption, Tunable};

use super::*;

const TIME_EXCEEDED: [&str; 2] = ["TimeExcds"; 2];

fn failures(proxy: &Proxy, reason: &str) -> u64 {
    total(
        proxy,
        "outfall_connect_failures_total",
        &[("reason", reason)],
    )
}

#[test]
fn a_closed_udp_port_refuses_the_client_and_is_counted() {
    for offloads in [true, false] {
        let lab = dual_stack(offloads);
        lab.target.set_sysctl("ipv4/icmp_ratelimit", "0");
        lab.target.set_sysctl("ipv6/icmp/ratelimit", "0");
        let proxy = lab.start_proxy(services(&lab.target));

        for pairing in pairings() {
            // Quoted whole, quoted in part, and in fragments.
            for length in [1, 1_400, 4_000] {
                let socket = lab.client.udp(pairing.front(&proxy));
                let error = echo_datagram(&socket, 1, length).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::ConnectionRefused, "{length} bytes");
            }
        }

        assert_lab_undamaged(&lab);
        assert_eq!(failures(&proxy, "refused"), 12);
        assert_eq!(total(&proxy, "outfall_connect_failures_total", &[]), 12);
        assert_eq!(total(&proxy, "outfall_connections_active", &[]), 0);
    }
}

#[test]
fn a_target_learns_that_its_client_has_closed_its_port() {
    let lab = dual_stack(false);
    let proxy = lab.start_proxy(services(&lab.target));

    for pairing in pairings() {
        let [near, far] = pairing.udp_ends(&lab.client, &proxy, &lab.target);
        // Unlike a close, this takes effect even if a forked child still holds the socket.
        near.connect((pairing.front(&proxy).ip(), TARGET_PORT))
            .unwrap();
        let error = echo_datagram(&far, 1, 100).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    }

    assert_lab_undamaged(&lab);
    assert_eq!(total(&proxy, "outfall_connect_failures_total", &[]), 0);
}

#[test]
fn an_unreachable_target_fails_the_client_and_is_counted_as_such() {
    let lab = dual_stack(false);
    let proxy = lab.start_proxy(services(&lab.target));
    lab.node().set_sysctl("ipv4/icmp_ratelimit", "0");
    lab.node().set_sysctl("ipv6/icmp/ratelimit", "0");
    lab.node().nft(&format!(
        "add rule inet node firewall oifname {} reject with icmpx host-unreachable",
        lab.target.name()
    ));

    for pairing in pairings() {
        let socket = lab.client.udp(pairing.front(&proxy));
        socket.set(SocketOption::ReportErrors);
        let error = echo_datagram(&socket, 1, 100).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::HostUnreachable);
    }
    assert_eq!(failures(&proxy, "unreachable"), 4);

    // An error that comes while `connect` holds the socket is not fatal, so a SYN may go twice.
    let attempts = pairings().map(|pairing| lab.client.begin_connect(pairing.front(&proxy)));
    for attempt in attempts.collect::<Vec<_>>() {
        let error = attempt.expect_end().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::HostUnreachable);
    }
    let unreachable = failures(&proxy, "unreachable");
    assert!(unreachable >= 8, "{unreachable}");
    assert_eq!(
        total(&proxy, "outfall_connect_failures_total", &[]),
        unreachable
    );
    assert_eq!(total(&proxy, "outfall_connections_active", &[]), 0);
    assert_lab_undamaged(&lab);
}

#[test]
fn a_packet_that_runs_out_of_hops_at_the_proxy_or_past_it_gets_time_exceeded() {
    let lab = dual_stack(false);
    let proxy = lab.start_proxy(services(&lab.target));
    lab.node().set_sysctl("ipv4/icmp_ratelimit", "0");
    lab.node().set_sysctl("ipv6/icmp/ratelimit", "0");

    for (pairing, side) in pairings().flat_map(|pairing| SIDES.map(|side| (pairing, side))) {
        let [sender, receiver] = side.first(pairing.udp_ends(&lab.client, &proxy, &lab.target));
        let [host, _] = side.first([&lab.client, &lab.target]);
        let errors = || pairing.family(side).icmp_in(host, TIME_EXCEEDED);
        sender.set(SocketOption::ReportErrors);

        // The hops are the node, the proxy and the node again: 2 reaches the proxy as 1.
        for (hops, dropped_by_proxy) in [(2, 1), (3, 0)] {
            let expected = (
                errors() + 1,
                drops(&proxy, "ttl_exceeded") + dropped_by_proxy,
            );
            sender.set(SocketOption::Hops(hops));
            let error = echo_datagram(&sender, 1, 100).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::HostUnreachable, "{side:?}, {hops}");
            assert_eq!((errors(), drops(&proxy, "ttl_exceeded")), expected);
        }
        sender.set(SocketOption::Hops(4));
        deliver(&sender, &receiver, 200);
    }

    // Not the node, which counts a packet that expires there as a header error.
    assert_undamaged(&[&lab.client, &lab.target]);
}
