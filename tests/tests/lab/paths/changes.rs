//! Routes, source addresses and neighbours change under open flows.

use std::collections::BTreeSet;

use super::*;

#[test]
fn old_and_new_flows_follow_a_route_to_an_interface_that_came_later() {
    let lab = dual_stack(true);
    let server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(services(&lab.target));
    let held = Held::in_all_pairings(&lab, &proxy);

    let second = proxy.add_link("eth1");
    second.route(lab.target.addresses(), second.addresses());
    await_source(&lab, &proxy, &server, second.addresses());

    let [by_first, by_second] = [proxy.link(), &second].map(|link| count_to_target(&lab, link));
    held.iter().for_each(Held::works);
    Held::in_all_pairings(&lab, &proxy);
    assert_eq!(by_first.packets(), 0);
    assert!(by_second.packets() >= 16);
}

#[test]
fn new_flows_take_a_changed_source_address_and_old_ones_keep_theirs() {
    let lab = dual_stack(true);
    let server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(services(&lab.target));
    let held = Held::in_all_pairings(&lab, &proxy);
    let peers_since = |start: usize| BTreeSet::from_iter(server.peers().split_off(start));
    let old_peers = peers_since(0);

    let added = proxy.link().add_addresses(9);
    proxy.link().route(lab.target.addresses(), &added);
    await_source(&lab, &proxy, &server, &added);

    let start = server.peers().len();
    held.iter().for_each(Held::works);
    Held::in_all_pairings(&lab, &proxy);
    let (new, kept): (BTreeSet<_>, _) = peers_since(start)
        .into_iter()
        .partition(|peer| added.contains(&peer.ip()));
    assert!(new.len() >= 4, "{new:?}");
    assert_eq!(kept.len(), 4, "one for each old UDP flow: {kept:?}");
    assert!(kept.is_subset(&old_peers), "{kept:?} of {old_peers:?}");
}

/// The node changes its address on both of the proxy's links, and announces nothing.
fn flows_survive_new_link_addresses(before_the_change: impl Fn(&Proxy)) {
    let lab = dual_stack(true);
    let _server = lab.target.echo(TARGET_PORT);
    let (mut proxy, outer) = two_legged_proxy(&lab, &lab.target);
    // By default the kernel takes most of a minute to give up on a silent neighbour.
    for family in ["ipv4", "ipv6"] {
        for (key, value) in [
            ("base_reachable_time_ms", "500"),
            ("delay_first_probe_time", "1"),
            ("retrans_time_ms", "100"),
        ] {
            for link in ["eth0", "eth1"] {
                proxy.set_sysctl(&format!("{family}/neigh/{link}/{key}"), value);
            }
        }
    }
    proxy.start(services(&lab.target));
    let held = Held::in_all_pairings(&lab, &proxy);
    eventually_eq("the next hops are known", 2, || {
        let neighbours = proxy.exec("ip neighbour show dev eth1");
        let known = |line: &&str| line.contains("lladdr") && !line.starts_with("fe80");
        neighbours.lines().filter(known).count()
    });

    before_the_change(&proxy);
    lab.node().ip(&format!(
        "link set {} address 02:00:00:00:00:01\nlink set {} address 02:00:00:00:00:02",
        proxy.name(),
        outer.name()
    ));

    held.iter().for_each(Held::works);
    Held::in_all_pairings(&lab, &proxy);
}

#[test]
fn a_changed_link_address_of_the_next_hop_is_followed() {
    flows_survive_new_link_addresses(|_| ());
}

#[test]
fn a_changed_link_address_of_the_next_hop_is_followed_with_the_proxy_killed() {
    flows_survive_new_link_addresses(Proxy::kill);
}

#[test]
fn a_cached_next_hop_follows_an_announced_link_address_and_a_route_within_a_second() {
    let a_second_later = || std::thread::sleep(std::time::Duration::from_secs(1));
    let lab = dual_stack(true);
    let _server = lab.target.echo(TARGET_PORT);
    let (mut proxy, outer) = two_legged_proxy(&lab, &lab.target);
    proxy.start(lab.config());
    let socket = lab.client.udp(proxy.at(LISTEN_PORT));
    // One datagram each time, so that no retry can hide a stale hop.
    let arrives = |seed| traffic::echo_datagram(&socket, seed, 64).unwrap();
    arrives(0);
    a_second_later();

    lab.node()
        .set_sysctl(&format!("ipv4/conf/{}/arp_notify", outer.name()), "1");
    lab.node().ip(&format!(
        "link set {} address 02:00:00:00:00:02",
        outer.name()
    ));
    a_second_later();
    arrives(1);

    let by_first = count_to_target(&lab, proxy.link());
    proxy.ip(&format!("route del {}", lab.target.address()));
    a_second_later();
    arrives(2);
    assert_eq!(by_first.packets(), 1);
}
