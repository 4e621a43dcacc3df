//! Packets go to the neighbour that the kernel has for the route, whatever frames came in.

use super::*;

scenarios!(
    replies_follow_a_new_mac_of_the_router_while_the_client_is_silent,
    requests_follow_a_new_mac_of_the_router_while_the_target_is_silent,
    packets_follow_a_permanent_neighbour_entry,
    the_source_mac_of_arriving_frames_does_not_matter,
    replies_take_the_route_back_and_not_the_link_that_requests_came_by,
    replies_take_the_route_back_and_not_the_router_that_requests_came_by,
    replies_follow_a_new_route_while_the_client_is_silent,
);

const NEW_MAC: &str = "02:00:00:00:00:01";

/// A flow whose next hops the proxy has had time to cache. Until then the kernel routes its packets,
/// and would follow a change some milliseconds before the cache does.
#[track_caller]
fn cached_udp(site: &Site) -> UdpFlow {
    let flow = site.udp();
    throughout(Duration::from_secs(1), "the flow works", || {
        SIDES.into_iter().all(|side| flow.deliveries(side, 1) == 1)
    });
    flow.works();
    flow
}

fn the_router_announces_a_new_mac(mut site: Site, side: Side) {
    let listener = site.lab.target.listen(TARGET_PORT);
    let (node, port) = (site.lab.node().clone(), site.hop(side).port);
    node.set_sysctl(&format!("ipv4/conf/{port}/arp_notify"), "1");
    node.set_sysctl(&format!("ipv6/conf/{port}/ndisc_notify"), "1");
    site.start();
    let (udp, tcp) = (cached_udp(&site), site.tcp(&listener));

    node.ip(&format!("link set {port} address {NEW_MAC}"));

    udp.expect_delivery(side);
    tcp.transfer(side);
}

fn replies_follow_a_new_mac_of_the_router_while_the_client_is_silent(site: Site) {
    the_router_announces_a_new_mac(site, Client);
}

fn requests_follow_a_new_mac_of_the_router_while_the_target_is_silent(site: Site) {
    the_router_announces_a_new_mac(site, Target);
}

fn packets_follow_a_permanent_neighbour_entry(mut site: Site) {
    site.start();
    let flow = cached_udp(&site);
    for side in sides() {
        let hop = site.hop(side);
        let entry = format!("{} dev {}", hop.gateway, hop.device);
        site.proxy.ip(&format!(
            "neighbour replace {entry} lladdr {NEW_MAC} nud permanent"
        ));
        // No router has that address.
        flow.expect_no_delivery(side);

        site.proxy.ip(&format!("neighbour delete {entry}"));
        flow.expect_delivery(side);
    }
}

/// Calico's eBPF mode hands a Pod frames whose source is no neighbour of that Pod.
fn the_source_mac_of_arriving_frames_does_not_matter(mut site: Site) {
    let listener = site.lab.target.listen(TARGET_PORT);
    site.start();
    for mac in [NEW_MAC, "00:00:00:00:00:00"] {
        println!("{mac}");
        site.lab.node().nft("flush ruleset");
        for side in SIDES {
            let port = site.hop(side).port;
            site.lab.node().nft(&format!(
                "table netdev {port} {{ chain departures {{
                    type filter hook egress device {port} priority filter
                    meta l4proto {{ tcp, udp }} ether saddr set {mac}
                }}; }}"
            ));
        }
        let rewritten = site.proxy.tap("eth0");

        site.udp().works();
        site.tcp(&listener).works();

        let routers = site.lab.node().mac(&site.hop(Client).port);
        assert!(rewritten.heard().iter().any(|frame| frame.from != routers));
    }
}

fn replies_leave_by(mut site: Site, back: &site::Hop) {
    let listener = site.lab.target.listen(TARGET_PORT);
    site.route(Client, &back.via());
    let [wrong, right] = [&site.hop(Client), back].map(|hop| site.count(hop, Client, ""));
    site.start();

    site.udp().works();
    site.tcp(&listener).works();

    assert_eq!(
        wrong.packets(),
        0,
        "replies went the way that requests came"
    );
    assert!(right.packets() > 20);
}

fn replies_take_the_route_back_and_not_the_link_that_requests_came_by(site: Site) {
    let back = site.spare_hop(Client);
    replies_leave_by(site, &back);
}

fn replies_take_the_route_back_and_not_the_router_that_requests_came_by(site: Site) {
    let back = site.add_hop(Client);
    replies_leave_by(site, &back);
}

fn replies_follow_a_new_route_while_the_client_is_silent(mut site: Site) {
    site.start();
    let flow = site.udp();
    for hop in [site.add_hop(Client), site.spare_hop(Client)] {
        site.route(Client, &hop.via());
        site.expect_path(&flow, Client, &hop);
    }
}
