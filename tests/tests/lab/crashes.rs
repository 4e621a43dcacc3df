//! The process dies, and connections go on.

use std::time::Instant;

use outfall_tests::{
    soak::{Fault, Lane, Report, Rig, Setup},
    traffic::Closer,
    *,
};

const KILLS: [Fault; 5] = [
    Fault::KillInStart,
    Fault::KillInReload,
    Fault::KillInWrites,
    Fault::Kill,
    Fault::KillInStart,
];

/// Streams and new connections, through proxies that share no file, not even the binary.
fn under_traffic(streams: u32, faults: impl Iterator<Item = Fault>) -> Report {
    let lanes = [Lane::lasting(streams), Lane::REQUESTS, Lane::ANSWERS];
    let mut rig = Rig::start(Setup::new(&lanes, 4096, [4096; 2]), 1, true);
    faults.for_each(|fault| rig.inflict(fault));
    let report = rig.finish();
    println!("{report}");
    report
}

fn kills_lose_nothing(streams: u32, rounds: usize) {
    let report = under_traffic(streams, KILLS.into_iter().cycle().take(rounds));
    assert_eq!(report.failures, [""; 0]);
    assert_eq!(report.faults.values().sum::<u64>(), rounds as u64);
    assert_eq!(report.lanes["lasting"].attempts, u64::from(streams));
    assert!(report.lanes.values().all(|lane| lane.excused == 0));
}

#[test]
fn kills_in_a_start_in_a_reload_and_at_rest_lose_no_connection_and_no_count() {
    kills_lose_nothing(100, 4);
}

#[test]
#[ignore = "takes minutes"]
fn full_fifty_rounds_of_kills_lose_none_of_a_thousand_streams() {
    kills_lose_nothing(1000, 50);
}

#[test]
#[ignore = "a control"]
fn full_a_successor_that_finds_no_datapath_loses_every_stream_and_the_totals() {
    let report = under_traffic(100, [Fault::Wipe].into_iter());
    assert!(report.lanes["lasting"].broken() >= 100);
    assert!(
        report
            .failures
            .iter()
            .any(|failure| failure.contains("went back"))
    );
}

/// 500 connections a second, over 1,000 source ports and a table of 4,096.
fn a_dead_proxy_takes_new_connections(seconds: u64, closer: Closer) {
    let lab = Lab::new();
    let behaviour = match closer {
        Closer::Client => Behaviour::Echo,
        Closer::Target => Behaviour::EchoOnly(Load::MESSAGE),
    };
    let _server = lab.target.serve(TARGET_PORT, behaviour);
    let config = lab.config().set("limits.flows", 4096);
    let config = config.set("limits.sourcePorts", "20000-20999");
    let [mut proxy] = lab.start_proxies(&config);
    proxy.kill();

    let (count, began) = (500 * seconds, Instant::now());
    let load = Load {
        count,
        per_second: Some(500),
        workers: 16,
        closer,
        patience: PATIENCE,
        ..Load::to(lab.front())
    };
    let stats = load.run(&lab.client);
    println!("{stats:?} in {:.1?}", began.elapsed());
    assert_eq!((stats.completed, stats.lost), (count, 0));

    proxy.start(config);
    let metrics = proxy.metrics();
    assert_eq!(metrics.count("outfall_flows_capacity", &[]), 4096);
    assert_eq!(metrics.count("outfall_connections_total", &[]), count);
    eventually_eq("none is left", 0, || proxy.active("echo"));
}

#[test]
fn with_no_process_ports_and_slots_go_round() {
    a_dead_proxy_takes_new_connections(9, Closer::Target);
}

#[test]
#[ignore = "takes a minute"]
fn full_a_minute_with_no_process_serves_all_when_clients_close_first() {
    a_dead_proxy_takes_new_connections(60, Closer::Client);
}

#[test]
#[ignore = "takes a minute"]
fn full_a_minute_with_no_process_serves_all_when_the_target_closes_first() {
    a_dead_proxy_takes_new_connections(60, Closer::Target);
}
