//! Source addresses other than the node's first.

use outfall_tests::net::Tunnel;

use super::{clashes::*, *};

#[test]
fn host_connections_are_remapped_on_a_device_with_no_link_header() {
    let mut site = Site::new();
    let _tunnel = Tunnel::open(&site.node, &site.lab.target, 1500);
    site.sources = Tunnel::addresses();
    site.start(site.config(1));

    host_connections_come_second(&site);
}

#[test]
fn host_connections_keep_their_ports_on_a_second_address() {
    let mut site = Site::new();
    let added = site.node.link().add_addresses(9);
    site.node.link().route(site.lab.target.addresses(), &added);
    site.sources = [added[0], added[1]];
    let [v4, v6] = site.sources;
    site.node.nft(&format!(
        "insert rule inet cni out ip daddr {} snat ip to {v4}
         insert rule inet cni out ip6 daddr {} snat ip6 to {v6}",
        site.lab.target.address(),
        site.lab.target.address6()
    ));
    let pod_ips = format!("{},{}", site.node.address(), site.node.address6());
    let launch = Launch::new(site.config(2)).flags(&["--host-network", "--pod-ip", &pod_ips]);
    site.node.start(launch);

    host_connections_come_first(&site);
}
