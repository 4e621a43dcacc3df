//! Bytes arrive intact, and go on arriving without the process.

use outfall_tests::{traffic::echo_datagram, *};

fn traffic_arrives_intact(offloads: bool) {
    let lab = Lab::wired(Wiring {
        offloads,
        ..Wiring::default()
    });
    let server = lab.target.echo(TARGET_PORT);
    let [proxy] = lab.start_proxies(lab.config());

    let stream = lab.client.connect(lab.front());
    stream.echo(1, 100_000_000).unwrap();
    stream.finish().unwrap();
    let socket = lab.client.udp(lab.front());
    for length in 0..=1472 {
        echo_datagram(&socket, length as u64, length).unwrap();
    }

    assert_eq!(server.peers().len(), 1 + 1473);
    assert!(
        server
            .peers()
            .iter()
            .all(|peer| peer.ip() == proxy.address())
    );
    assert_eq!(proxy.exec("nft list ruleset"), "");
    assert_eq!(proxy.sysctl("ipv4/ip_forward"), "0");
    for host in [&lab.client, &lab.target] {
        for errors in ["TcpInCsumErrors", "UdpInCsumErrors", "IpInHdrErrors"] {
            assert_eq!(host.counter(errors), 0, "{errors} at {}", host.name());
        }
    }
    for direction in ["to_target", "to_client"] {
        let bytes = proxy
            .metrics()
            .count("outfall_bytes_total", &[("direction", direction)]);
        assert!(
            (101_000_000..130_000_000).contains(&bytes),
            "{bytes} bytes {direction}"
        );
    }
}

#[test]
fn a_hundred_megabytes_each_way_and_datagrams_arrive_intact_with_offloads() {
    traffic_arrives_intact(true);
}

#[test]
fn a_hundred_megabytes_each_way_and_datagrams_arrive_intact_without_offloads() {
    traffic_arrives_intact(false);
}

#[test]
fn traffic_outlives_the_process_and_a_successor_with_no_shared_file_adopts_it() {
    let lab = Lab::new();
    let server = lab.target.echo(TARGET_PORT);
    let launch = Launch::new(lab.config()).with_own_files();
    let [mut proxy] = lab.start_proxies(launch.clone());
    let (older, socket) = (lab.client.connect(lab.front()), lab.client.udp(lab.front()));
    older.echo(1, 1_000_000).unwrap();
    echo_datagram(&socket, 1, 100).unwrap();
    let attached = proxy.tc_attachments("eth0").len();

    proxy.kill();
    older.echo(2, 1_000_000).unwrap();
    let orphan = lab.client.connect(lab.front());
    orphan.echo(3, 1_000_000).unwrap();

    proxy.start(launch);
    let metrics = proxy.metrics();
    assert_eq!(proxy.active("echo"), 2);
    assert_eq!(
        metrics.count("outfall_connections_total", &[("protocol", "tcp")]),
        2
    );
    assert!(metrics.count("outfall_bytes_total", &[("direction", "to_client")]) >= 3_000_000);
    assert_eq!(proxy.tc_attachments("eth0").len(), attached);
    echo_datagram(&socket, 2, 100).unwrap();
    assert_eq!(
        server.peers()[1],
        server.peers()[3],
        "the UDP flow keeps its port"
    );
    for stream in [older, orphan] {
        stream.echo(4, 1_000_000).unwrap();
        stream.finish().unwrap();
    }
    eventually_eq("adopted flows end", 0, || proxy.active("echo"));
}

#[test]
fn a_restart_under_load_loses_nothing() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let launch = Launch::new(lab.config()).flags(&["--keep-dataplane"]);
    let [mut proxy] = lab.start_proxies(launch.clone());
    let load = Load {
        long: 4,
        ..Load::to(lab.front())
    }
    .start(&lab.client);

    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        proxy.signal(signal);
        proxy.wait_for_exit();
        let before = load.stats().opened;
        eventually("the load goes on", || load.stats().opened > before + 200);
        proxy.start(launch.clone());
    }

    let stats = load.stop();
    assert_eq!(stats.lost, 0, "{stats:?}");
    let counted = proxy
        .metrics()
        .count("outfall_connections_total", &[("protocol", "tcp")]);
    assert_eq!(counted, stats.opened);
    eventually_eq("all flows end", 0, || proxy.active("echo"));
}
