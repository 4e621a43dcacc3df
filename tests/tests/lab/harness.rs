//! The lab itself, with plain servers in the proxies' places.

use std::{io::ErrorKind, time::Duration};

use outfall_tests::{
    traffic::{Closer, echo_datagram},
    *,
};

#[test]
fn the_balancer_spreads_connections_and_leaves_open_ones_where_they_are() {
    let lab = Lab::new();
    let (a, b) = (lab.add_proxy(), lab.add_proxy());
    let (at_a, at_b) = (a.echo(LISTEN_PORT), b.echo(LISTEN_PORT));
    lab.balancer.route(&[&a]);
    let held = lab.client.connect(lab.front());

    lab.balancer.route(&[&a, &b]);
    let stats = Load {
        count: 200,
        ..Load::to(lab.front())
    }
    .run(&lab.client);
    assert_eq!((stats.opened, stats.completed), (200, 200), "{stats:?}");
    assert!(at_a.peers().len() > 50 && at_b.peers().len() > 50);
    for &source in lab.client.addresses() {
        assert!(at_b.peers().iter().any(|peer| peer.ip() == source));
    }

    lab.balancer.route(&[]);
    let refusal = lab.client.try_connect(lab.front()).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    held.echo(1, 1_000_000).unwrap();
}

#[test]
fn clients_proxies_ports_and_families_can_each_have_their_own_backends() {
    let lab = Lab::wired(Wiring {
        dual_stack: true,
        offloads: false,
    });
    let (a, b) = (lab.add_proxy(), lab.add_proxy());
    let _servers = [
        a.serve(80, Behaviour::Reply("HTTP/1.1 200 OK\r\n\r\na")),
        b.serve(80, Behaviour::Reply("HTTP/1.1 200 OK\r\n\r\nb")),
    ];
    let (v4, v6) = (lab.balancer.at(80), lab.balancer.at6(80));
    let answers = || {
        [(&lab.client, v4), (&lab.client, v6), (&a, v4), (&a, v6)]
            .map(|(from, to)| from.http("GET", to, "/").body)
            .concat()
    };

    lab.balancer.route(&[&a]);
    assert_eq!(answers(), "aaaa");
    lab.balancer.route_for(Scope::Proxies, &[&b]);
    assert_eq!(answers(), "aabb");
    lab.balancer.route_for(Scope::Ipv6, &[&a]);
    assert_eq!(answers(), "aaba");
    lab.balancer.route_for(Scope::Port(80), &[&b]);
    assert_eq!(answers(), "bbbb");
    echo_datagram(&lab.client.udp(v6), 1, 1000).unwrap();
}

#[test]
fn streams_and_loads_notice_wrong_bytes_and_dead_servers() {
    let lab = Lab::new();
    let (seed, length) = (1, 200_000);
    let _source = lab.target.serve(1, Behaviour::Source { seed, length });
    let _sink = lab.target.serve(2, Behaviour::Sink { seed, length });
    let download = |seed| {
        lab.client
            .connect(lab.target.at(1))
            .expect_seeded(seed, length)
    };
    let upload = |seed| {
        let stream = lab.client.connect(lab.target.at(2));
        stream
            .send_seeded(seed, length)
            .and_then(|()| stream.finish())
    };
    assert!(download(seed).is_ok() && upload(seed).is_ok());
    assert!(download(seed + 1).is_err() && upload(seed + 1).is_err());

    lab.target.silence(4);
    let patience = Duration::from_millis(100);
    for (port, cause) in [
        (3, "connection refused while connecting"),
        (4, "timed out while connecting"),
    ] {
        let stats = Load {
            count: 4,
            patience,
            ..Load::to(lab.target.at(port))
        }
        .run(&lab.client);
        assert_eq!(
            (stats.lost, stats.causes.get(cause)),
            (4, Some(&4)),
            "{stats:?}"
        );
    }
}

#[test]
fn only_the_side_that_closes_first_holds_tuples_in_time_wait() {
    let lab = Lab::new();
    let _echo = lab.target.echo(1);
    let closing = lab.target.serve(2, Behaviour::EchoOnly(Load::MESSAGE));

    for (port, closer) in [(1, Closer::Client), (2, Closer::Target)] {
        let stats = Load {
            count: 20,
            closer,
            ..Load::to(lab.target.at(port))
        }
        .run(&lab.client);
        assert_eq!(stats.completed, 20, "{stats:?}");
    }

    let ports = closing.peers().iter().map(|peer| peer.port()).collect();
    eventually_eq("all are held", ports, || lab.target.peers_in_time_wait(2));
    assert!(lab.target.peers_in_time_wait(1).is_empty());
}
