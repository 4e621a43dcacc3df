//! The connections of a proxy's own namespace are never taken, whatever port they drew.

use outfall_tests::{traffic::echo_datagram, *};

const SOURCE_PORT: u16 = 20_000;

/// Talks TCP and UDP from a port of the proxy's own to an echo server of the target's.
fn talk(lab: &Lab, proxy: &Proxy, from: u16, to: u16) {
    let stream = proxy
        .connect_from(proxy.at(from), lab.target.at(to))
        .unwrap();
    stream.echo(1, 100_000).unwrap();
    stream.finish().unwrap();
    let socket = proxy.bind_udp(proxy.at(from));
    socket.connect(lab.target.at(to)).unwrap();
    echo_datagram(&socket, 1, 100).unwrap();
}

#[test]
fn an_own_connection_may_use_a_listen_port_or_a_source_port() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let [proxy] = lab.start_proxies(lab.config().set("limits.sourcePorts", "20000-20009"));

    talk(&lab, &proxy, LISTEN_PORT, TARGET_PORT);
    talk(&lab, &proxy, SOURCE_PORT, TARGET_PORT);

    assert_eq!(proxy.metrics().count("outfall_connections_total", &[]), 0);
}

#[test]
fn an_own_connection_may_share_a_port_with_a_flow_to_another_place() {
    let lab = Lab::new();
    let _servers = [TARGET_PORT, TARGET_PORT + 1].map(|port| lab.target.echo(port));
    let [proxy] = lab.start_proxies(lab.config().set("limits.sourcePorts", "20000-20000"));
    let (stream, socket) = (lab.client.connect(lab.front()), lab.client.udp(lab.front()));
    echo_datagram(&socket, 1, 100).unwrap();

    talk(&lab, &proxy, SOURCE_PORT, TARGET_PORT + 1);

    stream.echo(2, 100_000).unwrap();
    echo_datagram(&socket, 2, 100).unwrap();
}

#[test]
fn a_flow_never_takes_the_tuple_of_an_own_connection() {
    let lab = Lab::new();
    let server = lab.target.echo(TARGET_PORT);
    let [proxy] = lab.start_proxies(lab.config().set("limits.sourcePorts", "20000-20003"));
    let own = proxy
        .connect_from(proxy.at(SOURCE_PORT), lab.target.at(TARGET_PORT))
        .unwrap();
    own.echo(1, 100).unwrap();

    let stats = Load {
        count: 200,
        workers: 1,
        ..Load::to(lab.front())
    }
    .run(&lab.client);

    assert_eq!(stats.completed, 200, "{stats:?}");
    assert!(
        server.peers()[1..]
            .iter()
            .all(|peer| peer.port() != SOURCE_PORT)
    );
    own.echo(2, 100_000).unwrap();
}

#[test]
fn an_own_connection_may_use_the_tuple_of_a_flow_that_has_closed() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let [proxy] = lab.start_proxies(lab.config().set("limits.sourcePorts", "20000-20000"));
    lab.client.connect(lab.front()).finish().unwrap();
    eventually_eq("the flow has closed", 0, || proxy.active("echo"));

    talk(&lab, &proxy, SOURCE_PORT, TARGET_PORT);
}
