//! Routes with several next hops, hashed by ports.

use std::net::IpAddr;

use super::{site::Hop, *};

scenarios!(
    flows_spread_over_two_links_to_the_target,
    flows_spread_over_two_routers_on_one_link,
    flows_spread_over_a_group_of_nexthop_objects,
    replies_arrive_over_two_links_to_the_client,
    flows_avoid_a_next_hop_whose_link_is_down,
    flows_avoid_a_next_hop_without_carrier,
);

/// By chance, one of two hops gets fewer than an eighth of these once in ten billion runs.
const FLOWS: u64 = 64;

fn hash_by_ports(site: &Site) {
    for family in ["ipv4", "ipv6"] {
        let key = format!("{family}/fib_multipath_hash_policy");
        site.proxy.set_sysctl(&key, "1");
    }
}

fn route_over(site: &Site, side: Side, hops: &[Hop; 2], attributes: &str) {
    hash_by_ports(site);
    let [a, b] = hops.each_ref().map(Hop::via);
    site.route(side, &format!("{attributes} nexthop {a} nexthop {b}"));
}

fn open_flows(site: &Site) -> Vec<UdpFlow> {
    (0..FLOWS).map(|_| site.udp()).collect()
}

/// Both hops carry a fair share of the flows, and a flow keeps to one of them.
#[track_caller]
fn expect_spread(site: &Site, side: Side, hops: &[Hop; 2]) {
    const BURST: u64 = 101;
    let flows = open_flows(site);
    let counters = hops.each_ref().map(|hop| site.count(hop, side, ""));
    for flow in &flows {
        assert_eq!(flow.deliveries(side, BURST as usize), BURST as usize);
    }
    let packets = counters.map(|counter| counter.packets());
    let shares = packets.map(|packets| packets / BURST);
    assert!(shares.iter().all(|share| *share >= FLOWS / 8), "{shares:?}");
    assert_eq!(packets.map(|sum| sum % BURST), [0; 2], "a flow took both");
}

fn flows_spread_over_two_links_to_the_target(mut site: Site) {
    let listener = site.lab.target.listen(TARGET_PORT);
    let hops = [site.hop(Target), site.spare_hop(Target)];
    route_over(&site, Target, &hops, "");
    site.start();

    expect_spread(&site, Target, &hops);

    let syns = hops.map(|hop| site.count(&hop, Target, "tcp flags syn"));
    for _ in 0..FLOWS {
        site.tcp(&listener).transfer(Client);
    }
    let shares = syns.map(|counter| counter.packets());
    assert!(shares.iter().all(|share| *share >= FLOWS / 8), "{shares:?}");
}

fn flows_spread_over_two_routers_on_one_link(mut site: Site) {
    let hops = SIDES.map(|side| [site.hop(side), site.add_hop(side)]);
    for side in SIDES {
        route_over(&site, side, &hops[side as usize], "");
    }
    site.start();

    for side in sides() {
        expect_spread(&site, side, &hops[side as usize]);
    }
}

/// As routing daemons install them.
fn flows_spread_over_a_group_of_nexthop_objects(mut site: Site) {
    let hops = [site.hop(Target), site.add_hop(Target)];
    let [a, b] = hops.each_ref().map(Hop::via);
    hash_by_ports(&site);
    site.proxy.ip(&format!(
        "nexthop add id 1 {a}
         nexthop add id 2 {b}
         nexthop add id 3 group 1/2"
    ));
    site.route(Target, "nhid 3");
    site.start();

    expect_spread(&site, Target, &hops);
}

/// They need not spread: for a socket, Linux prefers the link that has the source address.
fn replies_arrive_over_two_links_to_the_client(mut site: Site) {
    let listener = site.lab.target.listen(TARGET_PORT);
    let hops = [site.spare_hop(Client), site.hop(Client)];
    route_over(&site, Client, &hops, "");
    site.start();

    for _ in 0..FLOWS / 4 {
        site.udp().works();
        site.tcp(&listener).works();
    }
}

/// Routes both sides over their own link and the spare one, which `set_link` takes down and up.
fn flows_avoid_the_spare_link(mut site: Site, set_link: impl Fn(&Site, &str)) {
    // On neither link, so that it stays reachable and no hop is preferred for it.
    let source = site.family(Target).choose("192.0.2.1", "2001:db8::1");
    let source: IpAddr = source.parse().unwrap();
    site.proxy.ip(&format!("address add {source} dev lo"));
    let back = site.own_address(Target);
    site.lab
        .node()
        .ip(&format!("route add {source} via {back}"));
    site.snat_address = source;
    let hops = SIDES.map(|side| [site.spare_hop(side), site.hop(side)]);
    route_over(&site, Client, &hops[0], "");
    route_over(&site, Target, &hops[1], &format!("src {source}"));
    for netns in [&site.proxy, site.lab.node()] {
        netns.set_sysctl("ipv6/conf/all/keep_addr_on_down", "1");
    }
    site.start();
    let old = open_flows(&site);

    set_link(&site, "down");
    old.iter().for_each(UdpFlow::works);
    open_flows(&site);

    set_link(&site, "up");
    let returned = site.count(&site.spare_hop(Target), Target, "");
    soon("flows take the link again", || {
        (0..8).all(|_| site.try_udp().is_some()) && returned.packets() > 0
    });
    expect_spread(&site, Target, &hops[1]);
}

fn flows_avoid_a_next_hop_whose_link_is_down(site: Site) {
    flows_avoid_the_spare_link(site, |site, state| {
        site.proxy.ip(&format!("link set eth2 {state}"));
    });
}

fn flows_avoid_a_next_hop_without_carrier(site: Site) {
    for family in ["ipv4", "ipv6"] {
        let key = format!("{family}/conf/eth2/ignore_routes_with_linkdown");
        site.proxy.set_sysctl(&key, "1");
    }
    flows_avoid_the_spare_link(site, |site, state| {
        let port = site.spare_link().name();
        site.lab.node().ip(&format!("link set {port} {state}"));
    });
}
