//! `outfall_connections_active` is exact, however a connection ends.

use std::{
    io::ErrorKind,
    net::{Shutdown, TcpStream},
    time::Duration,
};

use outfall_tests::*;

const SERVICES: [(&str, u16, u64); 3] =
    [("a", 10_011, 500), ("b", 10_012, 300), ("c", 10_013, 200)];

/// Holds 1,000 connections, and ends them Service by Service. `end` gets the client's end first.
fn a_thousand_are_counted_until(end: impl Fn(TcpStream, TcpStream)) {
    let lab = Lab::new();
    let listener = lab.target.listen(TARGET_PORT);
    let config = SERVICES
        .iter()
        .fold(Config::default(), |config, &(name, port, _)| {
            config.service(lab.service(name).tcp(port, TARGET_PORT))
        });
    let [proxy] = lab.start_proxies(config);
    let active = || SERVICES.map(|(name, ..)| proxy.active(name));

    let held = SERVICES.map(|(_, port, count)| {
        let open = |_| {
            (
                lab.client.connect(lab.balancer.at(port)),
                listener.accept().0,
            )
        };
        (0..count).map(open).collect::<Vec<_>>()
    });
    let mut expected = SERVICES.map(|(.., count)| count);
    assert_eq!(active(), expected);

    for (service, connections) in held.into_iter().enumerate() {
        connections
            .into_iter()
            .for_each(|(client, target)| end(client, target));
        expected[service] = 0;
        eventually_eq("one Service's count drops", expected, active);
    }
    for (name, _, count) in SERVICES {
        assert_eq!(
            proxy
                .metrics()
                .count("outfall_connections_total", &[("service", name)]),
            count
        );
    }
}

fn close_in_order(first: TcpStream, second: TcpStream) {
    first.shutdown(Shutdown::Write).unwrap();
    second.finish().unwrap();
    first.expect_end().unwrap();
}

fn abort(first: TcpStream, second: TcpStream) {
    first.reset();
    assert_eq!(
        second.expect_end().unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

#[test]
fn a_thousand_connections_count_until_the_client_closes() {
    a_thousand_are_counted_until(close_in_order);
}

#[test]
fn a_thousand_connections_count_until_the_target_closes() {
    a_thousand_are_counted_until(|client, target| close_in_order(target, client));
}

#[test]
fn a_thousand_connections_count_until_the_client_resets() {
    a_thousand_are_counted_until(abort);
}

#[test]
fn a_thousand_connections_count_until_the_target_resets() {
    a_thousand_are_counted_until(|client, target| abort(target, client));
}

fn failures(proxy: &Proxy, reason: &str) -> u64 {
    proxy
        .metrics()
        .count("outfall_connect_failures_total", &[("reason", reason)])
}

#[test]
fn a_refused_handshake_stops_counting() {
    let lab = Lab::new();
    let [proxy] = lab.start_proxies(lab.config());

    for _ in 0..100 {
        let refusal = lab.client.try_connect(lab.front()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    }

    assert_eq!(
        (proxy.active("echo"), failures(&proxy, "refused")),
        (0, 100)
    );
}

#[test]
fn an_unanswered_handshake_counts_until_it_times_out() {
    let lab = Lab::new();
    lab.target.silence(TARGET_PORT);
    let [proxy] = lab.start_proxies(lab.config().set("timeouts.tcpHandshake", "3s"));

    let attempts: Vec<_> = (0..100)
        .map(|_| lab.client.begin_connect(lab.front()))
        .collect();
    eventually_eq("the handshakes count", 100, || proxy.active("echo"));
    drop(attempts);

    eventually_eq("they time out", (0, 100), || {
        (proxy.active("echo"), failures(&proxy, "timeout"))
    });
}

#[test]
fn a_half_closed_connection_counts_and_carries_data() {
    let lab = Lab::new();
    let listener = lab.target.listen(TARGET_PORT);
    let [proxy] = lab.start_proxies(lab.config());
    let open = || (lab.client.connect(lab.front()), listener.accept().0);
    let ((client_a, target_a), (client_b, target_b)) = (open(), open());
    let pairs = [(client_a, target_a), (target_b, client_b)];

    for (closed, open) in &pairs {
        closed.shutdown(Shutdown::Write).unwrap();
        open.expect_end().unwrap();
    }
    throughout(Duration::from_secs(2), "both count", || {
        proxy.active("echo") == 2
    });

    for (closed, open) in pairs {
        open.send_seeded(1, 10_000).unwrap();
        closed.expect_seeded(1, 10_000).unwrap();
        drop(open);
        closed.expect_end().unwrap();
    }
    eventually_eq("neither counts", 0, || proxy.active("echo"));
}
