//! What an IPsec policy covers never passes in clear.
//!
//! The policies have no security association, so the kernel too passes nothing that they cover.

use std::io::ErrorKind;

use super::*;

scenarios!(
    nothing_reaches_a_target_that_a_policy_covers_at_the_start,
    a_new_policy_for_the_target_stops_open_flows_until_it_is_removed,
    a_new_policy_for_the_client_stops_replies_until_it_is_removed,
    a_new_flow_gets_no_reply_in_clear_to_a_client_that_a_policy_covers,
    a_policy_applies_by_prefix_source_protocol_and_port,
    packets_in_clear_are_not_forwarded_from_a_sender_that_must_use_esp,
    policies_that_allow_or_cover_other_addresses_change_nothing,
    an_allow_of_higher_priority_exempts_from_a_wider_policy,
);

const ESP: &str = "tmpl proto esp mode transport";
const BLOCK: &str = "action block";

fn add_policy(site: &Site, policy: &str) {
    println!("{policy}");
    site.proxy.ip(&format!("xfrm policy add {policy}"));
}

fn remove_policies(site: &Site) {
    site.proxy.ip("xfrm policy flush");
}

/// Outfall names the cause of the drops that `traffic` meets.
#[track_caller]
fn expect_refusals(site: &Site, traffic: impl FnOnce()) {
    let before = (site.nat == Outfall).then(|| site.drops("ipsec_policy"));
    traffic();
    if let Some(before) = before {
        assert!(site.drops("ipsec_policy") > before, "no drop is counted");
    }
}

#[track_caller]
fn expect_status_to_name_ipsec(site: &Site) {
    if site.nat == Outfall {
        soon("the Service's detail names IPsec", || {
            let detail = &site.status()["detail"];
            detail.as_str().is_some_and(|text| text.contains("IPsec"))
        });
    }
}

fn nothing_reaches_a_target_that_a_policy_covers_at_the_start(mut site: Site) {
    let listener = site.lab.target.listen(TARGET_PORT);
    let sent = site.count(&site.hop(Target), Target, "");
    let target = site.address(Target);
    add_policy(&site, &format!("dst {target} dir out {ESP}"));
    site.start();
    site.second_udp().works();

    expect_refusals(&site, || {
        let attempt = site.lab.client.begin_connect(site.frontend(LISTEN_PORT));
        assert!(site.try_udp().is_none(), "a datagram passed in clear");
        assert_eq!(sent.packets(), 0);
        if site.nat == Outfall {
            let error = attempt.expect_end().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        }
    });
    expect_status_to_name_ipsec(&site);

    remove_policies(&site);
    soon("a new flow passes", || site.try_udp().is_some());
    site.tcp(&listener).works();
    if site.nat == Outfall {
        eventually_eq("the state", "up".into(), || site.status()["state"].take());
    }
}

fn a_new_policy_stops_open_flows(mut site: Site, side: Side) {
    let listener = site.lab.target.listen(TARGET_PORT);
    site.start();
    let (udp, tcp) = (site.udp(), site.tcp(&listener));

    for action in [ESP, BLOCK] {
        let covered = site.address(side);
        add_policy(&site, &format!("dst {covered} dir out {action}"));
        udp.expect_no_delivery(side);

        let sent = site.count(&site.hop(side), side, "");
        expect_refusals(&site, || {
            tcp.stream(side.other()).send_seeded(2, 100).unwrap();
            udp.socket(side.other()).take_error().unwrap();
            udp.socket(side.other()).send(&[0; 4_000]).unwrap();
            assert_eq!(udp.deliveries(side, 20), 0);
        });
        assert_eq!(sent.packets(), 0, "segments or fragments left in clear");
        if side == Target {
            expect_status_to_name_ipsec(&site);
        }

        remove_policies(&site);
        udp.works();
        tcp.stream(side).expect_seeded(2, 100).unwrap();
        tcp.works();
    }
}

fn a_new_policy_for_the_target_stops_open_flows_until_it_is_removed(site: Site) {
    a_new_policy_stops_open_flows(site, Target);
}

fn a_new_policy_for_the_client_stops_replies_until_it_is_removed(site: Site) {
    a_new_policy_stops_open_flows(site, Client);
}

/// A RST or an ICMP error of the proxy's own would be in clear as well.
fn a_new_flow_gets_no_reply_in_clear_to_a_client_that_a_policy_covers(mut site: Site) {
    let _server = site.lab.target.echo(TARGET_PORT);
    let sent = site.count(&site.hop(Client), Client, "");
    let client = site.address(Client);
    add_policy(&site, &format!("dst {client} dir out {ESP}"));
    site.start();

    let socket = site.lab.client.udp(site.frontend(LISTEN_PORT));
    expect_refusals(&site, || {
        let _attempt = site.lab.client.begin_connect(site.frontend(LISTEN_PORT));
        throughout(Duration::from_millis(1_500), "nothing is sent", || {
            socket.send(b"request").unwrap();
            sent.packets() == 0
        });
    });

    remove_policies(&site);
    soon("a reply comes", || {
        socket.send(b"request").unwrap();
        flows::receive(&socket, flows::TRANSIT).is_some()
    });
}

fn a_policy_applies_by_prefix_source_protocol_and_port(mut site: Site) {
    site.start();
    for side in sides() {
        let (own, far) = (site.own_address(side), site.address(side));
        let prefix = site.family(side).choose(24, 64);
        for selector in 0..3 {
            soon("a new flow passes", || site.try_udp().is_some());
            let flow = site.udp();
            let port = flow.socket(side).local_addr().unwrap().port();
            let selectors = [
                format!("dst {far}/{prefix}"),
                format!("src {own} dst {far}"),
                format!("dst {far} proto 17 dport {port}"),
            ];
            add_policy(&site, &format!("{} dir out {ESP}", selectors[selector]));
            expect_refusals(&site, || flow.expect_no_delivery(side));
            remove_policies(&site);
        }
    }
}

/// The kernel holds what nftables forwards to the `fwd` policies, and what a socket gets to the
/// `in` ones. Outfall forwards packets that are addressed to the proxy, so it heeds both.
fn packets_in_clear_are_not_forwarded_from_a_sender_that_must_use_esp(mut site: Site) {
    site.start();
    let directions = match site.nat {
        Outfall => &["fwd", "in"][..],
        Nftables => &["fwd"],
    };
    for sender in sides() {
        for direction in directions {
            let (flow, from) = (site.udp(), site.address(sender));
            add_policy(&site, &format!("src {from} dir {direction} {ESP}"));
            expect_refusals(&site, || flow.expect_no_delivery(sender.other()));
            assert!(site.try_udp().is_none(), "a new flow passed in clear");

            remove_policies(&site);
            soon("a new flow passes", || site.try_udp().is_some());
        }
    }
}

/// Adds policies that leave the Service `first` alone, the last of which covers `second`.
fn only_the_second_service_stops(mut site: Site, policies: &[String]) {
    let listener = site.lab.target.listen(TARGET_PORT);
    site.start();
    let (udp, tcp, covered) = (site.udp(), site.tcp(&listener), site.second_udp());

    for policy in policies {
        add_policy(&site, policy);
    }
    covered.expect_no_delivery(Target);

    for side in SIDES {
        assert_eq!(udp.deliveries(side, 20), 20, "to the {side:?}");
    }
    tcp.works();
    site.udp();
    site.tcp(&listener).works();
    if site.nat == Outfall {
        assert_eq!(site.status()["state"], "up");
    }
}

fn policies_that_allow_or_cover_other_addresses_change_nothing(site: Site) {
    let [client, target] = SIDES.map(|side| site.address(side));
    let policies = [
        format!("dst {target} dir out action allow"),
        format!("dst {client} dir out action allow"),
        format!("src {target} dir in action allow"),
        format!("src {client} dir fwd action allow"),
        format!("dst 192.0.2.0/24 dir out {BLOCK}"),
        format!("dst 2001:db8::/32 dir out {BLOCK}"),
        format!("src 192.0.2.0/24 dir in {ESP}"),
        format!("src 2001:db8::/32 dir fwd {ESP}"),
        format!("dst {} dir out {ESP}", site.second_address()),
    ];
    only_the_second_service_stops(site, &policies);
}

/// As with strongSwan's passthrough policies. The lower number wins.
fn an_allow_of_higher_priority_exempts_from_a_wider_policy(site: Site) {
    let target = site.address(Target);
    let both_targets = site.family(Target).choose(16, 32);
    let policies = [
        format!("dst {target} dir out priority 10 action allow"),
        format!("dst {target}/{both_targets} dir out priority 20 {ESP}"),
    ];
    only_the_second_service_stops(site, &policies);
}
