//! A client of either family reaches a target of either.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::*;

/// The most that fits a link of 1,500 bytes in both families.
const LARGEST_DATAGRAM: usize = 1452;

fn talk(client: &Netns, front: SocketAddr) {
    let stream = client.connect(front);
    stream.echo(1, 2_000_000).unwrap();
    stream.finish().unwrap();
    let socket = client.udp(front);
    for length in (0..64).chain(LARGEST_DATAGRAM - 64..=LARGEST_DATAGRAM) {
        echo_datagram(&socket, length as u64, length).unwrap();
    }
}

#[test]
fn every_pairing_moves_tcp_and_udp_intact_with_offloads_and_without() {
    for offloads in [true, false] {
        let lab = dual_stack(offloads);
        let server = lab.target.echo(TARGET_PORT);
        let [proxy] = lab.start_proxies(services(&lab.target));

        for pairing in pairings() {
            let (earlier, port) = (server.peers().len(), pairing.target.service().1);
            let fronts = [lab.balancer.at(port), lab.balancer.at6(port)];
            talk(&lab.client, fronts[pairing.client as usize]);
            for peer in &server.peers()[earlier..] {
                assert_eq!(peer.ip(), pairing.target.pick(proxy.addresses()));
            }
        }

        assert_lab_undamaged(&lab);
        assert_no_drops(&proxy);
        for (service, _) in [V4, V6].map(Family::service) {
            let labels = [("service", service)];
            assert_eq!(total(&proxy, "outfall_connections_total", &labels), 4);
            eventually_eq("the connections end", 0, || proxy.active(service));
        }
    }
}

#[test]
fn both_loopback_addresses_reach_targets_of_both_families() {
    let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    for offloads in [true, false] {
        let lab = dual_stack(offloads);
        let _server = lab.target.echo(TARGET_PORT);
        let proxy = lab.start_proxy(Launch::new(services(&lab.target)).flags(&["--loopback"]));

        for Pairing { client, target } in pairings() {
            talk(&proxy, (client.pick(&loopback), target.service().1).into());
        }

        assert_undamaged(&[&proxy, lab.node(), &lab.target]);
        assert_eq!(total(&proxy, "outfall_connections_total", &[]), 8);
    }
}
