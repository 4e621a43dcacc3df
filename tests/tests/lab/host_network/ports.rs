//! Listen ports come and go, and share the node with its own.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, UdpSocket},
};

use outfall_tests::traffic::{expect_datagram, seeded_bytes};

use super::*;

const OTHER_PORT: u16 = 10_500;

#[test]
fn a_removed_port_keeps_its_policy_route_for_as_long_as_it_has_flows() {
    let mut site = Site::started();
    let held = site.connect_all(LISTEN_PORT);
    let other = |port| Config::default().service(site.service("other").tcp(port, TARGET_PORT));
    let last = other(OTHER_PORT);

    site.node.rewrite_config(&last);
    eventually("the new port has a policy route, and UDP no more", || {
        let rules = site.node.exec("ip -6 rule");
        rules.contains(&format!("dport {OTHER_PORT}")) && site.port_rules() == 4
    });
    site.connect_all(OTHER_PORT);
    assert_all_echo(&held);

    site.node.kill();
    site.start(last);
    assert_all_echo(&held);
}

#[test]
fn ports_that_cannot_get_policy_routes_are_refused_and_the_old_ones_stay() {
    let site = Site::started();
    let ports = (0..129).map(|n| 20_000 + 2 * n);
    let scattered = ports.fold(site.service("many"), |service, port| {
        service.tcp(port, TARGET_PORT)
    });

    site.node
        .rewrite_config(Config::default().service(scattered));

    eventually("the edit is refused", || {
        site.node.log().contains("129 runs")
    });
    assert_eq!(site.port_rules(), 4);
    site.assert_all_are_served();
}

#[test]
fn a_process_of_the_node_keeps_the_port_that_it_listens_on() {
    let mut site = Site::new();
    let own = site.node.echo(OTHER_PORT);
    let clashing = site.service("clashing").tcp(OTHER_PORT, TARGET_PORT);
    site.start(site.config().service(clashing));
    let is_up = || {
        site.node
            .metric("outfall_service_up", &[("service", "clashing")])
    };

    site.connect_all(OTHER_PORT);
    assert_eq!((own.peers().len(), is_up()), (6, Some(0.0)));
    site.assert_all_are_served();
    let config = site.node.config_path();
    let config = config.to_str().unwrap();
    let doctor = site
        .node
        .cli(&["doctor", "--host-network", "--config", config]);
    assert!(
        doctor.stdout.contains("listens on TCP port 10500"),
        "{}",
        doctor.stdout
    );

    drop(own);
    eventually_eq("the Service takes the port", Some(1.0), is_up);
    let before = site.server.peers().len();
    site.connect_all(OTHER_PORT);
    assert_eq!(site.server.peers().len(), before + 6);
}

#[test]
fn a_udp_socket_of_the_node_on_a_listen_port_gets_its_datagrams() {
    let site = Site::started();

    for (own, far) in site
        .node
        .addresses()
        .iter()
        .zip(site.lab.target.addresses())
    {
        let socket = site.node.bind_udp((*own, LISTEN_PORT).into());
        socket
            .send_to(&seeded_bytes(1, 100), (*far, TARGET_PORT))
            .unwrap();
        expect_datagram(&socket, 1, 100).unwrap();
    }
}

#[test]
fn the_nodes_own_connections_never_draw_a_listen_port() {
    let site = Site::started();
    let range = format!("{LISTEN_PORT} {}", LISTEN_PORT + 3);
    site.node.set_sysctl("ipv4/ip_local_port_range", &range);
    eventually("the proxy holds the port", || {
        let sockets = site.node.exec("ss --udp --all --numeric");
        sockets.contains(&format!(":{LISTEN_PORT}"))
    });

    for far in site.lab.target.addresses() {
        let to = (*far, TARGET_PORT).into();
        let streams = [(); 3].map(|()| site.node.connect(to));
        assert_all_echo(&streams);
        let none_left = site.node.try_connect(to).unwrap_err();
        assert_eq!(none_left.kind(), ErrorKind::AddrNotAvailable);
        let taken = site
            .node
            .run(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, LISTEN_PORT)));
        assert_eq!(taken.unwrap_err().kind(), ErrorKind::AddrInUse);
    }
    site.pod.connect(site.lab.front()).echo(1, 100).unwrap();
    echo_datagram(&site.pod.udp(site.lab.front()), 1, 100).unwrap();
}

#[test]
fn only_the_pods_addresses_are_served() {
    let mut site = Site::new();
    let others = site.node.link().add_addresses(77);
    let own = Vec::from_iter(site.node.addresses().iter().map(IpAddr::to_string));
    site.node
        .start(on_host(site.config()).env("POD_IPS", &own.join(",")));

    site.connect_all(LISTEN_PORT);
    for client in [&site.lab.client, &site.pod] {
        for other in &others {
            let refusal = client
                .try_connect((*other, LISTEN_PORT).into())
                .unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
        }
    }
}
