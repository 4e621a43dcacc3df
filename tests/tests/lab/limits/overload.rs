//! A full table and a used-up range of ports cost no established connection, and leak nothing.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use outfall_tests::raw::{HALF_OPEN_WINDOW, HalfOpener};

use super::*;

const TABLE: u64 = 1024;
const HELD: u64 = 50;
const SYNS_PER_CONNECTION: u64 = 5;

/// Holds `count` connections at once, which must come from as many ports, and returns those.
fn fill(lab: &Lab, proxy: &Proxy, server: &Server, count: u64) -> (Vec<TcpStream>, BTreeSet<u16>) {
    let earlier = server.peers().len();
    let held = hold(&lab.client, proxy.at(LISTEN_PORT), count);
    let peers = server.peers();
    let ports: BTreeSet<_> = peers[earlier..].iter().map(SocketAddr::port).collect();
    assert_eq!((ports.len() as u64, proxy.active("echo")), (count, count));
    (held, ports)
}

fn empty(proxy: &Proxy, held: Vec<TcpStream>) {
    all_echo(&held);
    finish_all(held);
    eventually_eq("no connection is active", 0, || proxy.active("echo"));
    assert_eq!(proxy.metrics().count("outfall_flows", &[]), 0);
}

#[derive(PartialEq)]
enum Syns {
    /// The target answers and keeps half a connection for each.
    Answered,
    /// The target ignores them, and there are only as many source ports as slots.
    Ignored,
}

fn overload(short: u64, syns: Syns) {
    let lab = Lab::new();
    let server = lab.target.echo(TARGET_PORT);
    let mut config = lab
        .config()
        .set("limits.flows", TABLE)
        .set("timeouts.tcpHandshake", "2s");
    // Repeated answers would keep half-open flows from falling silent for a minute.
    lab.target.set_sysctl("ipv4/tcp_synack_retries", "0");
    if syns == Syns::Ignored {
        config = config.set("limits.sourcePorts", format!("20000-{}", 19_999 + TABLE));
        lab.target.nft(&format!(
            "table inet deaf {{ chain input {{
                type filter hook input priority filter
                tcp flags syn tcp window {HALF_OPEN_WINDOW} drop
            }}; }}"
        ));
    }
    let proxy = lab.start_proxy(config);
    let front = proxy.at(LISTEN_PORT);
    let held = hold(&lab.client, front, HELD);
    let mut opener = HalfOpener::new(&lab);

    // The SYNs keep step with the connections, so the two overlap on a machine of any speed.
    let load = Load {
        count: short,
        ..Load::to(front)
    }
    .start(&lab.client);
    let mut fullest = 0;
    for sent in 0..short * SYNS_PER_CONNECTION {
        if sent % 100 == 0 {
            eventually("short connections go on", || {
                let stats = load.stats();
                assert_eq!(stats.lost, 0, "{stats:?}");
                stats.opened * SYNS_PER_CONNECTION >= sent
            });
        }
        if sent % 2000 == 1999 {
            fullest = fullest.max(proxy.active("echo"));
        }
        opener.open(front);
    }
    let stats = load.join();

    assert_eq!((stats.completed, stats.lost), (short, 0), "{stats:?}");
    // The last eighth is kept for clients that complete their handshakes.
    assert!(fullest > TABLE * 13 / 16, "the table held only {fullest}");
    let sent = HELD + short * (1 + SYNS_PER_CONNECTION);
    let counted = || {
        let metrics = proxy.metrics();
        metrics.count("outfall_connections_total", &[]) + metrics.count("outfall_drops_total", &[])
    };
    eventually("each SYN has opened a flow or been refused", || {
        counted() >= sent
    });
    // A scarce port is given out as soon as its flow closes, so a SYN can overtake that flow's last
    // ACK. The target rejects it, and the client's next SYN opens another flow.
    let resent = lab.client.counter("TcpRetransSegs");
    let surplus = counted() - sent;
    assert!(
        surplus <= resent,
        "{surplus} counted twice, {resent} sent twice"
    );
    empty(&proxy, held);

    let refusals = || proxy.metrics().count("outfall_drops_total", &[]);
    let earlier = refusals();
    let (held, _) = fill(&lab, &proxy, &server, TABLE);
    assert_refused_at_once(&lab.client, lab.client.at(0), front);
    assert_eq!(refusals(), earlier + 1);
    empty(&proxy, held);
}

#[test]
fn held_connections_outlive_short_ones_and_syns_that_never_complete() {
    overload(2_000, Syns::Answered);
}

#[test]
fn held_connections_outlive_unanswered_syns_that_take_every_port() {
    overload(2_000, Syns::Ignored);
}

#[test]
#[ignore = "a long run"]
fn full_held_connections_outlive_ten_thousand_short_ones_and_fifty_thousand_syns() {
    overload(10_000, Syns::Answered);
}

#[test]
#[ignore = "a long run"]
fn full_held_connections_outlive_fifty_thousand_unanswered_syns_that_take_every_port() {
    overload(10_000, Syns::Ignored);
}

#[test]
fn sixty_four_ports_carry_sixty_four_connections_and_the_next_is_refused_at_once() {
    const TRIES: u64 = 3;
    let lab = Lab::new();
    let server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(lab.config().set("limits.sourcePorts", "20000-20063"));
    let front = proxy.at(LISTEN_PORT);

    for round in 1..=3 {
        let (held, ports) = fill(&lab, &proxy, &server, 64);
        assert_eq!(ports, (20_000..20_064).collect());

        assert_refused_at_once(&lab.client, lab.client.at(0), front);
        // The quickest of a few, since a busy machine may leave this thread waiting.
        let refusals = (0..TRIES).map(|_| {
            lab.client.run(|| {
                let start = Instant::now();
                let refusal = TcpStream::connect_timeout(&front, PATIENCE).unwrap_err();
                assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
                start.elapsed()
            })
        });
        let quickest = refusals.min().unwrap();
        assert!(quickest < Duration::from_millis(100), "{quickest:?}");
        assert_eq!(
            drops(&proxy, "echo", "ports_exhausted"),
            round * (1 + TRIES)
        );
        empty(&proxy, held);
    }
}
