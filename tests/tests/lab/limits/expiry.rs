//! Sweeps end the flows that have been silent for too long, and no others.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use outfall_tests::{raw::Control, traffic::echo_datagram};

use super::*;

fn expired(proxy: &Proxy, protocol: &str) -> u64 {
    let labels = [("service", "echo"), ("protocol", protocol)];
    proxy
        .metric("outfall_flows_expired_total", &labels)
        .unwrap_or(0.0) as u64
}

#[test]
fn idle_and_busy_flows_keep_their_ports_through_a_thousand_sweeps() {
    let lab = Lab::new();
    let server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(
        lab.config()
            .set("limits.flows", 1024)
            .set("timeouts.udp", "1h"),
    );
    let front = proxy.at(LISTEN_PORT);
    let streams = hold(&lab.client, front, 20);
    let sockets: Vec<_> = (0..20).map(|_| lab.client.udp(front)).collect();
    let datagram_sources = || -> Vec<_> {
        let source = |socket| {
            echo_datagram(socket, 1, 100).unwrap();
            last_peer(&server)
        };
        sockets.iter().map(source).collect()
    };
    let before = datagram_sources();
    let control = Control::of(&proxy);

    let (exchanges, done) = (AtomicU64::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let busy = scope.spawn(|| {
            let start = Instant::now();
            while !done.load(Relaxed) && start.elapsed() < 4 * PATIENCE {
                let n = exchanges.fetch_add(1, Relaxed);
                streams[n as usize % 10].echo(n, 1000).unwrap();
                echo_datagram(&sockets[n as usize % 10], n, 100).unwrap();
            }
        });
        for sweep in 0..1000 {
            while exchanges.load(Relaxed) <= sweep && !busy.is_finished() {
                thread::sleep(Duration::from_micros(100));
            }
            control.sweep();
        }
        done.store(true, Relaxed);
    });

    assert!(exchanges.into_inner() >= 1000);
    // A connection that works has kept its port: the target knows it by no other.
    all_echo(&streams);
    assert_eq!(datagram_sources(), before);
    assert_eq!(proxy.metrics().count("outfall_connections_total", &[]), 40);
    assert_eq!(proxy.metrics().count("outfall_flows", &[]), 40);
    assert_eq!([expired(&proxy, "tcp"), expired(&proxy, "udp")], [0, 0]);
}

#[test]
fn one_sweep_by_hand_ends_a_flow_that_is_due_and_spares_one_that_just_spoke() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(
        lab.config()
            .set("limits.flows", 16)
            .set("timeouts.tcpEstablished", "2s"),
    );
    let control = Control::of(&proxy);
    raw::freeze(&proxy);
    let held = hold(&lab.client, proxy.at(LISTEN_PORT), 2);
    thread::sleep(TIMEOUT + TIMEOUT / 2);

    held[0].echo(1, 100).unwrap();
    control.sweep();

    held[0].echo(2, 100).unwrap();
    assert_eq!(
        held[1].echo(3, 100).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

#[test]
fn silent_flows_expire_and_are_counted_while_talking_ones_stay() {
    let lab = Lab::new();
    let listener = lab.target.listen(TARGET_PORT + 1);
    let server = lab.target.echo(TARGET_PORT);
    let service = lab
        .service("echo")
        .tcp(LISTEN_PORT, TARGET_PORT)
        .udp(LISTEN_PORT, TARGET_PORT)
        .tcp(LISTEN_PORT + 1, TARGET_PORT + 1);
    let config = lab.config().service(service).set("limits.flows", 16);
    let proxy = lab.start_proxy(
        config
            .set("timeouts.tcpEstablished", "3s")
            .set("timeouts.udp", "3s"),
    );
    let front = proxy.at(LISTEN_PORT);
    let (talking, talking_udp) = (lab.client.connect(front), lab.client.udp(front));
    // So that the server has recorded this peer before the next.
    talking.echo(0, 100).unwrap();
    echo_datagram(&talking_udp, 1, 100).unwrap();
    let talking_source = last_peer(&server);
    let start = Instant::now();
    let near = lab.client.connect(proxy.at(LISTEN_PORT + 1));
    let (far, _) = listener.accept();
    let silent_udp = lab.client.udp(front);
    echo_datagram(&silent_udp, 2, 100).unwrap();

    eventually_eq("one flow of each protocol has expired", [1, 1], || {
        talking.echo(3, 100).unwrap();
        echo_datagram(&talking_udp, 4, 100).unwrap();
        [expired(&proxy, "tcp"), expired(&proxy, "udp")]
    });

    assert!(start.elapsed() >= Duration::from_secs(3), "too early");
    assert_eq!(last_peer(&server), talking_source);
    assert_eq!(proxy.metrics().count("outfall_flows", &[]), 2);
    for end in [near, far] {
        assert_eq!(
            end.echo(5, 100).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    }
    // A datagram simply begins another flow.
    echo_datagram(&silent_udp, 6, 100).unwrap();
    assert_eq!(
        proxy
            .metrics()
            .count("outfall_connections_total", &[("protocol", "udp")]),
        3
    );
}

#[test]
fn both_ends_of_an_expired_connection_are_reset_though_neither_sends() {
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let proxy = lab.start_proxy(lab.config().set("timeouts.tcpEstablished", "2s"));
    let pair = || (lab.client.connect(proxy.at(LISTEN_PORT)), target.accept().0);
    let (idle, half_closed) = (pair(), pair());
    half_closed.0.shutdown(std::net::Shutdown::Write).unwrap();

    for end in [&idle.0, &idle.1, &half_closed.0, &half_closed.1] {
        eventually("the end is reset", || end.take_error().unwrap().is_some());
    }
    assert_eq!(expired(&proxy, "tcp"), 2);
}

#[test]
fn a_segment_of_an_expired_connection_gets_a_reset_while_no_proxy_runs() {
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let proxy = lab.start_proxy(lab.config().set("timeouts.tcpEstablished", "2s"));
    let control = Control::of(&proxy);
    let ends = [lab.client.connect(proxy.at(LISTEN_PORT)), target.accept().0];
    raw::freeze(&proxy);
    thread::sleep(Duration::from_millis(2100));
    control.sweep();

    for end in ends {
        let error = end.echo(5, 100).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
    proxy.signal(Signal::SIGCONT);
    assert_eq!(drops(&proxy, "echo", "flow_ended"), 2);
}
