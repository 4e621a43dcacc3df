//! The benchmark measures what it says that it does. How fast anything is, is not tested here.

use std::time::Duration;

use outfall_tests::{
    bench::{
        self, Contestant, Effort,
        builds::{self, Rows},
        failover::{self, Part},
        plot, report, targets,
    },
    proxy,
};

#[test]
#[ignore = "a long run"]
fn full_serial_a_tiny_benchmark_of_the_tunnel_gives_every_figure() {
    let targets = bench::tunnel::check(&bench::tunnel::run(3));
    assert_eq!(targets.len(), 12);
    assert!(targets.iter().all(|target| target.figure.is_normal()));
}

const TINY: Effort = Effort {
    rounds: 3,
    services: 64,
    flows: 20_000,
    idle: Duration::from_secs(1),
};

#[test]
#[ignore = "a long run"]
fn full_serial_a_tiny_benchmark_carries_the_same_traffic_on_every_lane() {
    let results = bench::run(TINY);

    // Only the flowtable needs something that a kernel may lack.
    let present = Vec::from_iter(results.carried.iter().map(|lane| lane.contestant));
    for contestant in Contestant::ALL {
        let is_optional = contestant == Contestant::Flowtable;
        assert!(
            present.contains(&contestant) || is_optional,
            "{contestant:?}"
        );
    }
    // Headers differ a little: HAProxy cuts its own segments, and carries no UDP.
    let given = results.carried[0].received;
    assert!(given > 100_000_000, "the wire carried {given} bytes");
    for lane in &results.carried {
        for bytes in [lane.received, lane.sent] {
            assert!(bytes.abs_diff(given) < given / 100, "of {given}: {lane:?}");
        }
        if let Some((counted, drops)) = lane.counted {
            // Outfall counts the headers of each segment in a GSO packet, and a veth only one set.
            let expected = lane.sent..lane.sent * 106 / 100;
            assert!(expected.contains(&counted) && drops == 0, "{lane:?}");
        }
    }

    for target in targets::check(&results) {
        assert!(target.figure.is_finite(), "{}", target.measure);
    }
    assert_eq!(results.gateway.edit_lost_packets, 0);
    assert!(report::markdown(&results).contains("HAProxy"));
    assert!(plot::svg(&results).contains("nftables"));
}

#[test]
#[ignore = "a long run"]
fn full_serial_a_tiny_comparison_of_two_builds_gives_every_figure() {
    let comparison = builds::run(TINY, Rows::All, Some(&proxy::binary()));
    for row in &comparison.rows {
        let finite = row
            .figures
            .iter()
            .filter(|figure| figure.median.is_finite());
        assert_eq!(finite.count(), 2, "{}", row.measure);
    }
    assert_eq!(builds::check(&comparison).len(), 5);
    assert!(builds::markdown(&comparison).contains("this ÷ the other"));
}

/// The stalls are left out, since only the benchmark installs keepalived.
#[test]
#[ignore = "a long run"]
fn full_serial_a_tiny_failover_benchmark_gives_every_figure() {
    let tiny = failover::Effort {
        replication_rounds: 3,
        copies: 2,
        flows_to_copy: 20_000,
        load: Duration::from_secs(1),
        ..failover::Effort::QUICK
    };
    let results = failover::run(tiny, &[Part::Replication, Part::Copy, Part::Load]);
    let targets = failover::check(&results);
    assert_eq!(targets.len(), 10);
    for target in targets {
        assert!(target.figure.is_finite(), "{}", target.measure);
    }
    assert!(failover::markdown(&results).contains("20000 flows"));
}
