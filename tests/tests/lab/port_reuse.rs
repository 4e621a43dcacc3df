//! Many short connections share few source ports, and none waits for a retransmission timer.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    time::{Duration, Instant},
};

use outfall_tests::{traffic::Closer, *};

/// These count when a timer fires and resends, be it a SYN, a SYN-ACK, data or a FIN.
const TIMER_COUNTERS: [&str; 3] = [
    "TcpExtTCPTimeouts",
    "TcpExtTCPSynRetrans",
    "TcpExtTCPLossProbeRecovery",
];
/// How long Linux keeps a tuple in TIME_WAIT.
const TIME_WAIT: Duration = Duration::from_secs(60);
const ROUND: u64 = 2_000;

/// With this a RST no longer ends a TIME_WAIT, so a SYN must be acceptable as it is.
const RFC_1337: (&str, &str) = ("ipv4/tcp_rfc1337", "1");
const NO_TIMESTAMPS: (&str, &str) = ("ipv4/tcp_timestamps", "0");

fn timers_fired(host: &Host) -> [u64; 3] {
    TIMER_COUNTERS.map(|name| host.counter(name))
}

fn churn(count: u64, closer: Closer, target_settings: &[(&str, &str)]) {
    let lab = Lab::new();
    for (key, value) in target_settings {
        lab.target.set_sysctl(key, value);
    }
    let server = match closer {
        Closer::Client => lab.target.echo(TARGET_PORT),
        Closer::Target => lab
            .target
            .serve(TARGET_PORT, Behaviour::EchoOnly(Load::MESSAGE)),
    };
    let [proxy] = lab.start_proxies(lab.config().set("limits.sourcePorts", "20000-20999"));
    let run = |count| {
        let stats = Load {
            count,
            closer,
            ..Load::to(lab.front())
        }
        .run(&lab.client);
        assert_eq!((stats.completed, stats.lost), (count, 0), "{stats:?}");
        let fired = [&lab.client, &lab.target].map(timers_fired);
        assert_eq!(
            fired, [[0; 3]; 2],
            "{TIMER_COUNTERS:?} of client and target"
        );
    };
    let ports_since = |first| -> BTreeSet<_> {
        server.peers()[first as usize..]
            .iter()
            .map(SocketAddr::port)
            .collect()
    };

    let start = Instant::now();
    run(ROUND);
    let held = lab.target.peers_in_time_wait(TARGET_PORT);
    run(ROUND);
    if closer == Closer::Target {
        assert!(
            start.elapsed() < TIME_WAIT,
            "too slow to meet a tuple in TIME_WAIT"
        );
        let met = ports_since(ROUND).intersection(&held).count();
        assert!(
            met >= 500,
            "only {met} of {} tuples in TIME_WAIT were used again",
            held.len()
        );
    }
    for _ in 2..count / ROUND {
        run(ROUND);
    }

    assert_eq!(server.peers().len() as u64, count);
    assert!(
        ports_since(0)
            .iter()
            .all(|port| (20_000..21_000).contains(port))
    );
    eventually_eq("no flow is left", 0, || proxy.active("echo"));
}

#[test]
fn ports_are_reused_at_once_when_the_client_closes_first() {
    churn(6_000, Closer::Client, &[]);
}

#[test]
fn ports_are_reused_while_the_target_holds_them_in_time_wait() {
    churn(6_000, Closer::Target, &[]);
}

#[test]
fn ports_are_reused_while_the_target_guards_its_time_wait_against_resets() {
    churn(6_000, Closer::Target, &[RFC_1337]);
}

#[test]
fn ports_are_reused_in_time_wait_without_timestamps() {
    churn(6_000, Closer::Target, &[RFC_1337, NO_TIMESTAMPS]);
}

#[test]
fn a_syn_that_meets_a_forgotten_time_wait_gets_through_at_its_second_try() {
    let lab = Lab::new();
    let closing = Behaviour::EchoOnly(Load::MESSAGE);
    let _server = lab.target.serve(TARGET_PORT, closing);
    // Slots come round before ports do, so nothing is known of a port's last connection.
    let config = lab.config().set("limits.flows", 256);
    let [proxy] = lab.start_proxies(config.set("limits.sourcePorts", "20000-20511"));
    let (count, closer) = (800, Closer::Target);

    let load = Load::to(lab.front());
    let stats = Load {
        count,
        closer,
        patience: PATIENCE,
        most_lost: 1,
        ..load
    }
    .run(&lab.client);

    assert_eq!(stats.completed, count, "{stats:?}");
    let retries = proxy.metrics().count("outfall_connections_total", &[]) - count;
    assert!((1..=count - 512).contains(&retries), "{retries} retries");
}

#[test]
#[ignore = "a long run"]
fn full_a_hundred_thousand_connections_closed_by_the_client() {
    churn(100_000, Closer::Client, &[]);
}

#[test]
#[ignore = "a long run"]
fn full_a_hundred_thousand_connections_closed_by_the_target() {
    churn(100_000, Closer::Target, &[]);
}

#[test]
#[ignore = "a long run"]
fn full_a_hundred_thousand_connections_closed_by_a_target_that_guards_its_time_wait() {
    churn(100_000, Closer::Target, &[RFC_1337]);
}

#[test]
#[ignore = "a control"]
fn full_one_lost_syn_shows_in_the_counters() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    lab.target.nft(
        "table inet lossy { chain input {
            type filter hook input priority filter
            tcp flags syn numgen inc mod 1000 == 0 drop
        }; }",
    );

    let stats = Load {
        count: 100,
        ..Load::to(lab.target.at(TARGET_PORT))
    }
    .run(&lab.client);

    assert_eq!(stats.completed, 100);
    assert_eq!(timers_fired(&lab.client), [1, 1, 0]);
}
