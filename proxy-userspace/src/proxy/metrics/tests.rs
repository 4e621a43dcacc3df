use proxy_common::reason::Reason as Dropped;

use super::*;
use crate::model::{
    Family, ServiceName,
    drain::{Progress, Reason},
    floating::{MoveReason, Rejection},
};

/// A scrape with a series of every family.
pub fn specimen() -> String {
    let name = ServiceName::new("db").unwrap();
    let wait = Wait {
        service: Some(name.clone()),
        family: None,
        node: None,
        reason: Reason::Routed,
        detail: String::new(),
    };
    let reading = ServiceReading {
        name,
        policy: None,
        condition: Condition::Up,
        targets: Vec::new(),
        down_addresses: Vec::new(),
        sources: Vec::new(),
        settled: 0,
        active: ByProtocol::default(),
        copies: 0,
        opened: ByProtocol::default(),
        expired: ByProtocol::default(),
        packets: ByDirection::default(),
        bytes: ByDirection::default(),
        drops: Vec::new(),
        connect_failures: [("refused", 0), ("timeout", 0), ("unreachable", 0)],
        source_ports_used: 0.0,
        since_arrival: None,
    };
    let mut scrape = Scrape {
        readings: Some(vec![reading]),
        drains: [(Outcome::Safe, 0)].into(),
        flow_log_losses: Some(0),
        floating: Some(FloatingStatus {
            addresses: vec![[192, 0, 2, 50].into()],
            replication_lag_seconds: Some(0.0),
            moves: [(MoveReason::Failover, 0)].into(),
            rejected: [(Rejection::Key, 0)].into(),
            ..FloatingStatus::default()
        }),
        ..Scrape::default()
    };
    scrape.drain.progress = Some(Progress {
        waiting: vec![wait],
        ..Progress::default()
    });
    scrape.into_text(Format::Prometheus).unwrap()
}

fn waiting(name: &str, families: &[Family]) -> String {
    let wait = |family: &Family| Wait {
        service: ServiceName::new(name).ok(),
        family: Some(*family),
        node: None,
        reason: Reason::Routed,
        detail: String::new(),
    };
    let mut scrape = Scrape::default();
    scrape.drain.progress = Some(Progress {
        waiting: families.iter().map(wait).collect(),
        ..Progress::default()
    });
    scrape.into_text(Format::OpenMetrics).unwrap()
}

#[test]
fn a_name_with_quotes_stays_one_label() {
    let text = waiting(r#"a"} 7 \"#, &[Family::V4]);
    let series = r#"outfall_drain_waiting{service="a\"} 7 \\",reason="routed"} 1"#;
    assert!(text.lines().any(|line| line == series), "{text}");
}

#[test]
fn a_wait_in_both_families_is_one_series() {
    let text = waiting("db", &[Family::V4, Family::V6]);
    assert_eq!(text.matches("outfall_drain_waiting{").count(), 1);
}

#[test]
fn flows_that_cannot_be_counted_are_absent_and_not_zero() {
    let has_zero = |readings| {
        let scrape = Scrape {
            readings,
            ..Scrape::default()
        };
        scrape
            .into_text(Format::OpenMetrics)
            .unwrap()
            .contains("\noutfall_flows 0\n")
    };
    assert!(has_zero(Some(Vec::new())));
    assert!(!has_zero(None));
}

#[test]
fn refusals_are_shown_from_zero_and_other_drops_once_they_occur() {
    let shown = drops(&[("table_full", 3), ("too_big", 1)], false);
    let expected = [
        ("max_connections", 0),
        ("no_route", 0),
        ("not_allowed", 0),
        ("ports_exhausted", 0),
        ("table_full", 3),
        ("too_big", 1),
    ];
    assert_eq!(shown, expected.into());
    let labels = Vec::from_iter(Dropped::LABELS.iter().map(|(_, label)| *label));
    let of_policy = drops(&[], true);
    assert_eq!(of_policy.get("forbidden"), Some(&0));
    assert!(of_policy.keys().all(|reason| labels.contains(reason)));
}

#[test]
fn the_time_to_the_deadline_is_shown_only_while_a_drain_waits() {
    let text = |progress| {
        let mut scrape = Scrape::default();
        scrape.drain.draining = true;
        scrape.drain.progress = progress;
        scrape.into_text(Format::OpenMetrics).unwrap()
    };
    let waits = text(Some(Progress {
        remaining_seconds: 12.5,
        ..Progress::default()
    }));
    assert!(waits.contains("\noutfall_drain_remaining_seconds 12.5\n"));
    assert!(!text(None).contains("outfall_drain_remaining_seconds"));
}

#[test]
fn a_member_shows_its_role_for_each_address_and_any_other_proxy_shows_nothing() {
    let text = |floating| {
        let scrape = Scrape {
            floating,
            ..Scrape::default()
        };
        scrape.into_text(Format::Prometheus).unwrap()
    };
    let standby = text(Some(FloatingStatus {
        addresses: vec![[192, 0, 2, 50].into(), "2001:db8::50".parse().unwrap()],
        role: Role::Standby,
        in_sync: true,
        replication_lag_seconds: Some(0.25),
        moves: [(MoveReason::Failover, 2)].into(),
        rejected: [(Rejection::Key, 0)].into(),
        ..FloatingStatus::default()
    }));
    for series in [
        r#"outfall_address_owner{address="192.0.2.50"} 0"#,
        r#"outfall_address_standby{address="2001:db8::50"} 1"#,
        "outfall_replication_in_sync 1",
        "outfall_replication_lag_seconds 0.25",
        r#"outfall_address_moves_total{reason="failover"} 2"#,
        r#"outfall_floating_rejected_total{reason="key"} 0"#,
    ] {
        assert!(standby.lines().any(|line| line == series), "{series}");
    }
    assert!(!text(Some(FloatingStatus::default())).contains("lag_seconds"));
    assert!(!text(None).contains("outfall_replication"));
}

#[test]
fn openmetrics_is_for_those_who_ask_for_it() {
    let text = |accept| {
        Scrape::default()
            .into_text(Format::accepted(accept))
            .unwrap()
    };
    let asked = text("application/openmetrics-text;version=1.0.0,text/plain;q=0.5");
    assert!(asked.ends_with("# EOF\n"));
    assert!(text("*/*").contains("# TYPE outfall_config_reloads_total counter\n"));
}
