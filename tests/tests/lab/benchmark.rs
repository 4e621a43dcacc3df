//! The benchmark measures what it says that it does. How fast anything is, is not tested here.

use std::time::Duration;

use outfall_tests::{
    bench::{
        self, Contestant, Effort, Family, Plan, Row, Summary,
        builds::{self, Rows},
        failover::{self, Part},
        mixed, plot, report, targets,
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
    mixed: mixed::Size {
        rounds: 3,
        table: 32_768,
        ports: 2048,
    },
    one_flow_rounds: 3,
    rounds: 3,
    services: 64,
    flows: 20_000,
    idle: Duration::from_secs(1),
};

#[test]
#[ignore = "a long run"]
fn full_serial_a_tiny_benchmark_carries_the_same_traffic_on_every_lane() {
    let plan = Plan {
        rows: vec![Row::OneFlow, Row::Gateway],
        ..Plan::whole(TINY)
    };
    let results = bench::run(&plan);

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
    let gateway = results.gateway.as_ref().expect("the gateway's figures");
    assert_eq!(gateway.edit_lost_packets, 0);
    assert!(report::markdown(&plan, &[results]).contains("HAProxy"));
}

/// The run itself fails on any packet that is lost or translated wrongly.
#[test]
#[ignore = "a long run"]
fn full_serial_tiny_mixed_traffic_gives_every_figure_in_both_families() {
    let mut plan = Plan::whole(TINY);
    plan.rows
        .retain(|row| ![Row::OneFlow, Row::Gateway].contains(row));
    let runs = [bench::run(&plan)];
    let summary = Summary::of(&runs);

    assert_eq!((summary.mixed.len(), summary.goals.len()), (14, 12));
    for race in &summary.mixed {
        let is_foreign = race.measure == mixed::FOREIGN;
        let has_iptables = !is_foreign && race.measure != mixed::ALL_FLOWS;
        assert_eq!(race.entry(Contestant::Floating).is_some(), !is_foreign);
        assert_eq!(race.entry(Contestant::Iptables).is_some(), has_iptables);
    }
    for goal in &summary.goals {
        assert!(goal.target.figure.is_finite(), "{}", goal.target.measure);
    }
    assert!(report::markdown(&plan, &runs).contains("| Outfall, floating |"));
    assert!(plot::svg(&summary).contains(mixed::CROWDED));
}

#[test]
#[ignore = "a long run"]
fn full_serial_tiny_runs_of_one_row_race_several_builds_beside_nftables() {
    let plan = Plan {
        rows: vec![Row::Busy],
        families: vec![Family::V6],
        others: vec![proxy::binary(); 2],
        ..Plan::whole(TINY)
    };
    let text = report::markdown(&plan, &[bench::run(&plan), bench::run(&plan)]);
    assert!(
        text.contains("| mixed traffic, IPv6 | wire | nftables | Outfall | build 1 | build 2 |")
    );
    assert_eq!(text.matches(" of 2 |").count(), 3, "{text}");
    assert!(!text.contains("IPv4") && !text.contains("NaN"), "{text}");
}

#[test]
#[ignore = "a long run"]
fn full_serial_a_tiny_comparison_of_two_builds_gives_every_figure() {
    let comparison = builds::run(TINY, Rows::All, &[proxy::binary()]);
    for row in &comparison.rows {
        let finite = row
            .figures
            .iter()
            .filter(|figure| figure.median.is_finite());
        assert_eq!(finite.count(), 2, "{}", row.measure);
    }
    assert_eq!(builds::check(&comparison).len(), 4);
    assert!(builds::markdown(&comparison).contains("this ÷ build 1"));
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
