//! The attributes and types of routes, and the rules that choose them, in both directions.

use super::{
    flows::{TRANSIT, receive},
    site::{Family, Hop},
    *,
};

/// Makes a pair of scenarios from each function that takes a [`Site`] and the route's [`Side`].
macro_rules! towards_each_side {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            use super::{Client, Site, Target};

            fn to_the_client(site: Site) {
                super::$scenario(site, Client);
            }

            fn to_the_target(site: Site) {
                super::$scenario(site, Target);
            }

            scenarios!(to_the_client, to_the_target);
        }
    )+};
}

towards_each_side!(
    no_packet_exceeds_the_mtu_of_the_route,
    an_onlink_gateway_is_used,
    a_gateway_with_a_link_local_ipv6_address_is_used,
    a_route_that_rejects_stops_packets_until_it_is_removed,
    a_rule_for_the_source_address_chooses_the_table,
);

scenarios!(src_is_the_source_towards_the_target_and_replies_keep_the_dialled_address);

fn no_packet_exceeds_the_mtu_of_the_route(mut site: Site, side: Side) {
    const MTU: usize = 1_340;
    let listener = site.lab.target.listen(TARGET_PORT);
    // So that the router sees packets at the size that they would have on a wire.
    site.link(side).set_offloads(false);
    site.start();
    let (flow, old) = (site.udp(), site.tcp(&listener));
    let (sender, receiver) = (flow.socket(side.other()), flow.socket(side));
    let fitting = MTU - site.family(side).choose(28, 48);
    let arrives = |length| {
        sender.send(&vec![0; length]).unwrap();
        receive(receiver, TRANSIT).is_some_and(|(datagram, _)| datagram.len() == length)
    };

    site.route(side, &format!("{} mtu {MTU}", site.hop(side).via()));
    soon("a datagram one byte too long is held back", || {
        !arrives(fitting + 1)
    });
    let error = sender.take_error().unwrap().expect("the sender is told");
    assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE), "{error}");

    let too_long = site.count(&site.hop(side), side, &format!("meta length > {MTU}"));
    let full = site.count(&site.hop(side), side, &format!("meta length {MTU}"));
    assert!(arrives(fitting));
    assert_eq!(full.packets(), 1, "the sender was told too low an MTU");
    assert!(arrives(4_000));
    old.transfer(side);
    // As a sender that has learnt nothing yet.
    let flush = site.family(side.other()).choose("-4", "-6");
    site.host(side.other())
        .exec(&format!("ip {flush} route flush cache"));
    site.tcp(&listener).transfer(side);
    assert_eq!(too_long.packets(), 0);
}

fn src_is_the_source_towards_the_target_and_replies_keep_the_dialled_address(mut site: Site) {
    let listener = site.lab.target.listen(TARGET_PORT);
    let sources = SIDES.map(|side| {
        let source = site.family(side).pick(&site.link(side).add_addresses(9));
        site.route(side, &format!("{} src {source}", site.hop(side).via()));
        source
    });
    site.snat_address = sources[Target as usize];
    site.start();

    // The client's sockets are connected, and take nothing from another address.
    let (udp, tcp) = (site.udp(), site.tcp(&listener));
    udp.works();
    tcp.works();
    for peer in [
        udp.socket(Target).peer_addr(),
        tcp.stream(Target).peer_addr(),
    ] {
        assert_eq!(peer.unwrap().ip().to_canonical(), site.snat_address);
    }
}

/// Old and new flows take the spare link, once `change` has routed a side over it.
fn flows_take_the_spare_link(mut site: Site, side: Side, change: impl FnOnce(&Site, &Hop)) {
    let listener = site.lab.target.listen(TARGET_PORT);
    site.start();
    let (udp, tcp, spare) = (site.udp(), site.tcp(&listener), site.spare_hop(side));

    change(&site, &spare);
    site.expect_path(&udp, side, &spare);

    let by_the_old_link = site.count(&site.hop(side), side, "");
    tcp.works();
    site.udp().works();
    site.tcp(&listener).works();
    assert_eq!(by_the_old_link.packets(), 0);
}

fn an_onlink_gateway_is_used(site: Site, side: Side) {
    flows_take_the_spare_link(site, side, |site, Hop { port, device, .. }| {
        let gateway = site.family(side).choose("192.0.2.1", "2001:db8::1");
        let node = site.lab.node();
        node.ip(&format!("address add {gateway} dev {port}"));
        site.route(side, &format!("via {gateway} dev {device} onlink"));
    });
}

/// For IPv4 too, as unnumbered BGP has it.
fn a_gateway_with_a_link_local_ipv6_address_is_used(site: Site, side: Side) {
    flows_take_the_spare_link(site, side, |site, Hop { port, device, .. }| {
        let node = site.lab.node();
        node.ip(&format!("address add fe80::1/64 dev {port}"));
        site.route(side, &format!("via inet6 fe80::1 dev {device}"));
    });
}

/// nftables routes a packet before it changes its source, so its rule names the sender.
fn a_rule_for_the_source_address_chooses_the_table(mut site: Site, side: Side) {
    let source = site.own_address(Target).to_string();
    site.config = site.config.set("services.0.sourceAddress", source);
    flows_take_the_spare_link(site, side, |site, spare| {
        let from = match site.nat {
            Outfall => site.own_address(side),
            Nftables => site.address(side.other()),
        };
        let (to, via) = (site.address(side), spare.via());
        site.proxy.ip(&format!("route add {to} {via} table 100"));
        let family = site.family(side).choose("-4", "-6");
        site.proxy
            .exec(&format!("ip {family} rule add from {from} lookup 100"));
    });
}

fn a_route_that_rejects_stops_packets_until_it_is_removed(mut site: Site, side: Side) {
    let listener = site.lab.target.listen(TARGET_PORT);
    site.start();
    let (tcp, to) = (site.tcp(&listener), site.address(side));

    for kind in ["blackhole", "unreachable", "prohibit"] {
        println!("{kind}");
        let udp = site.udp();
        let before = (site.nat == Outfall).then(|| site.drops("no_route"));
        site.proxy.ip(&format!("route replace {kind} {to}"));
        udp.expect_no_delivery(side);

        let sent = site.count(&site.hop(side), side, "");
        tcp.stream(side.other()).send_seeded(2, 100).unwrap();
        assert!(site.try_udp().is_none(), "a new flow passed");
        assert_eq!(sent.packets(), 0);
        if let Some(before) = before {
            assert!(site.drops("no_route") > before, "no drop is counted");
        }

        site.route(side, &site.hop(side).via());
        soon("a new flow passes", || site.try_udp().is_some());
        tcp.stream(side).expect_seeded(2, 100).unwrap();
    }
}

#[test]
fn a_rule_that_routes_the_targets_port_elsewhere_takes_the_service_down() {
    for family in [Family::V4, Family::V6] {
        let mut site = Site::new(Outfall, [family; 2]);
        site.start();
        let (to, via) = (site.address(Target), site.spare_hop(Target).via());
        site.proxy.ip(&format!("route add {to} {via} table 100"));
        let rule = |verb: &str, port: u16| {
            let flag = family.choose("-4", "-6");
            (site.proxy).exec(&format!("ip {flag} rule {verb} dport {port} lookup 100"))
        };

        rule("add", TARGET_PORT - 1);
        rule("add", TARGET_PORT);
        soon("the Service's detail names the rule", || {
            let detail = &site.status()["detail"];
            detail.as_str().is_some_and(|text| text.contains("ip rule"))
        });
        assert!(site.try_udp().is_none(), "a new flow took the usual route");

        rule("del", TARGET_PORT);
        soon("a new flow passes", || site.try_udp().is_some());
    }
}
