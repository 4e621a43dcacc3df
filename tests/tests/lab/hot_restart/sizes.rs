//! Another `limits.flows`.

use std::time::Instant;

use super::*;

fn sized(lab: &Lab, flows: u64) -> Config {
    lab.config().set("limits.flows", flows)
}

#[test]
fn a_table_grows_and_shrinks_under_load_and_loses_nothing() {
    let lab = Lab::new();
    let mut busy = Busy::start(&lab, sized(&lab, 256));
    // The small tables have no unused slot left, so flows take those of closed ones.
    for flows in [4096, 300, 301] {
        busy.replace(sized(&lab, flows));
        assert_eq!(busy.capacity(), flows);
    }
    busy.finish();
}

#[test]
fn a_table_does_not_shrink_below_its_live_flows() {
    let lab = Lab::new();
    let mut busy = Busy::start(&lab, sized(&lab, 1024));
    busy.replace(sized(&lab, 64));
    assert_eq!(busy.capacity(), 1024);
    assert!(busy.proxy.log().contains("the table stays at 1024"));
    busy.finish();
}

#[test]
fn a_successor_that_is_killed_in_mid_migration_leaves_a_working_plane() {
    let lab = Lab::new();
    let mut busy = Busy::start(&lab, sized(&lab, 1024));
    busy.proxy.kill();
    // With the new programs dormant, with the old ones paused, and with the new ones awake.
    for (flows, moment) in [(2048, "attached"), (2049, "pausing"), (4096, "migrated")] {
        busy.proxy.launch(sized(&lab, flows));
        // A pause is over in milliseconds, so this does not rest between its looks.
        let began = Instant::now();
        while !busy.proxy.log().contains(moment) {
            assert!(began.elapsed() < stretched(PATIENCE), "never {moment}");
        }
        busy.proxy.kill();
        busy.check();
        assert!(busy.proxy.tc_attachments("eth0").len() <= 3);
    }
    busy.proxy.start(sized(&lab, 4096));
    assert!(busy.proxy.log().contains("adopted"));
    assert_eq!(busy.proxy.tc_attachments("eth0").len(), 1);
    busy.check();
    busy.finish();
}

#[test]
fn without_a_migration_a_larger_table_cuts_the_connections() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let mut proxy = lab.start_proxy(sized(&lab, 256));
    let stream = lab.client.connect(proxy.at(LISTEN_PORT));
    stream.echo(1, 100).unwrap();
    proxy.kill();
    proxy.cli(&["cleanup"]).success();
    proxy.start(sized(&lab, 4096));
    assert!(stream.echo(2, 100).is_err());
}

#[test]
#[ignore = "long"]
fn full_a_table_with_200_000_flows_grows_and_each_packet_finds_its_flow() {
    let lab = Lab::new();
    let ports = (0..200).fold(lab.service("many"), |service, n| {
        service.udp(LISTEN_PORT + n, TARGET_PORT + n)
    });
    let config = Config::default().service(ports).set("timeouts.udp", "1h");
    let _sinks: Vec<_> = (0..200)
        .map(|n| lab.target.bind_udp(lab.target.at(TARGET_PORT + n)))
        .collect();
    let mut proxy = lab.start_proxy(&config);
    let sockets: Vec<_> = (0..1000)
        .map(|_| lab.client.bind_udp(lab.client.at(0)))
        .collect();
    let send_on_all = |proxy: &Proxy| {
        for (socket, n) in sockets
            .iter()
            .flat_map(|socket| (0..200).map(move |n| (socket, n)))
        {
            socket.send_to(&[0], proxy.at(LISTEN_PORT + n)).unwrap();
        }
        let labels = [("service", "many"), ("protocol", "udp")];
        let metrics = proxy.metrics();
        let packets = [("service", "many"), ("direction", "to_target")];
        (
            metrics.count("outfall_connections_total", &labels),
            metrics.count("outfall_packets_total", &packets),
        )
    };
    // This resolves the neighbours, whose queues a burst would overflow.
    lab.client.http("GET", proxy.http_address(), "/livez");
    assert_eq!(send_on_all(&proxy), (200_000, 200_000));

    proxy.kill();
    proxy.start(config.set("limits.flows", 1_000_000));

    println!("{}", proxy.log());
    assert_eq!(send_on_all(&proxy), (200_000, 400_000));
}
