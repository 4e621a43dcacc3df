//! Clients on other nodes, Pods on the node and its own processes are all served.

use std::io::{ErrorKind, Read};

use outfall_tests::{Signal, traffic::seeded_bytes};

use super::*;

#[test]
fn every_kind_of_client_is_served_from_the_nodes_address() {
    for offloads in [true, false] {
        let mut site = Site::with_offloads(offloads);
        site.start(site.config());

        site.assert_all_are_served();
        for (route, client, front) in site.routes(LISTEN_PORT) {
            let direct = if front.is_ipv4() {
                site.node.address()
            } else {
                site.node.address6()
            };
            let stream = client.try_connect((direct, LISTEN_PORT).into());
            stream.expect(&route).echo(1, 100).expect(&route);
        }

        let peers = site.server.peers();
        assert_eq!(peers.len(), 18);
        assert!(peers.iter().all(|peer| peer.ip() == site.node.address()));
        assert!(site.node.tc_attachments(site.pod.name()).is_empty());
    }
}

#[test]
fn without_the_flag_only_remote_clients_are_served() {
    let mut site = Site::new();
    // What a predecessor with the flag left is removed.
    site.start(site.config());
    site.node.kill();
    site.node.start(site.config());

    site.lab
        .client
        .connect(site.lab.front())
        .echo(1, 100)
        .unwrap();
    for client in [&*site.pod, &**site.node] {
        let refusal = client.try_connect(site.lab.front()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    }
    assert_eq!(site.port_rules(), 0);
}

#[test]
fn masqueraded_pods_are_served() {
    let mut site = Site::new();
    site.node.nft(&format!(
        "add chain inet kube leaving {{ type nat hook postrouting priority 100; }}
         add rule inet kube leaving iifname {} masquerade",
        site.pod.name()
    ));
    site.start(site.config());
    site.assert_all_are_served();
}

#[test]
fn pods_on_a_bridge_that_calls_netfilter_are_served() {
    let mut site = Site::new();
    let (link, port) = (site.pod.link(), site.pod.name());
    site.node.ip(&format!(
        "link add cni0 up type bridge nf_call_iptables 1 nf_call_ip6tables 1
         address flush dev {port}
         link set {port} master cni0
         address add {}/24 dev cni0
         address add {}/64 dev cni0 nodad",
        link.gateways()[0],
        link.gateways()[1],
    ));
    site.start(site.config());
    site.assert_all_are_served();
}

#[test]
fn all_are_served_while_the_proxy_is_dead_and_by_its_successor() {
    let mut site = Site::started();
    let held = site.connect_all(LISTEN_PORT);
    let policy_routing = site.node.network_state();

    site.node.kill();
    site.assert_all_are_served();
    assert_all_echo(&held);

    site.node.start(on_host(site.config()).with_own_files());
    assert_all_echo(&held);
    eventually_eq("the flows are counted", 6, || site.node.active("echo"));
    assert_eq!(site.node.network_state(), policy_routing);
}

#[test]
fn the_resets_of_a_deadline_reach_every_kind_of_client() {
    let mut site = Site::new();
    site.start(site.config().set("drain.deadline", "200ms"));
    let held = site.connect_all(LISTEN_PORT);

    site.node.signal(Signal::SIGTERM);

    assert!(site.node.wait_for_exit().success());
    for mut stream in &held {
        let end = stream.read(&mut [0]).map_err(|error| error.kind());
        assert_eq!(end, Err(ErrorKind::ConnectionReset), "{stream:?}");
    }
}

#[test]
fn refusals_pass_strict_rp_filter() {
    let mut site = Site::new();
    let nobody = Vec::<String>::new();
    site.start(site.config().set("services.0.allowFrom", nobody));

    for (route, client, front) in site.routes(LISTEN_PORT) {
        let by_icmp = echo_datagram(&client.udp(front), 1, 100).unwrap_err();
        assert_eq!(by_icmp.kind(), ErrorKind::ConnectionRefused, "{route}");
        let by_reset = client.try_connect(front).unwrap_err();
        assert_eq!(by_reset.kind(), ErrorKind::ConnectionRefused, "{route}");
    }
}

#[test]
fn large_datagrams_reach_a_pod_whose_link_is_narrow() {
    let site = Site::started();
    site.pod.link().set_mtu(1400);
    eventually("the pair is as narrow", || {
        let link = site.node.exec(&format!("ip link show {FAR_END}"));
        link.contains("mtu 1400")
    });

    site.assert_all_are_served();
    for (route, client, front) in site.routes(LISTEN_PORT) {
        for length in [1440, 5000] {
            let socket = client.udp(front);
            socket
                .set_read_timeout(Some(std::time::Duration::from_millis(100)))
                .unwrap();
            let sent = seeded_bytes(1, length);
            // Each sender loses a datagram to learn the path's MTU.
            eventually(&format!("{length} bytes come back: {route}"), || {
                let mut echo = [0; 6000];
                let length = socket.send(&sent).and_then(|_| socket.recv(&mut echo));
                length.is_ok_and(|length| echo[..length] == sent)
            });
        }
    }
}
