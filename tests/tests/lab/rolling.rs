//! The demo's roll, at a quicker pace.

use std::{collections::BTreeSet, time::Duration};

use outfall_tests::roll::{Event, Hook, Roll};

const ROLL: Roll = Roll {
    hook: Hook::Drain,
    lags: [Duration::from_secs(1), Duration::from_secs(3)],
    connections: 10_000,
    per_second: 1_200,
    long_for: Duration::from_secs(4),
};

#[test]
fn a_roll_behind_a_late_balancer_loses_no_connection() {
    let mut reasons = BTreeSet::new();
    let rolled = ROLL.run(|event| {
        if let Event::Progress { waiting, .. } = event {
            reasons.extend(waiting.iter().map(|wait| wait.reason.clone()));
        }
    });

    let stats = &rolled.stats;
    assert_eq!(
        (stats.completed, stats.lost),
        (stats.opened, 0),
        "{stats:?}"
    );
    assert!(stats.opened >= 10_000 && stats.long >= 20, "{stats:?}");
    assert_eq!(rolled.outcomes, ["safe"; 2]);
    assert!(
        reasons.contains("routed") && reasons.contains("connections"),
        "{reasons:?}"
    );
}

#[test]
#[ignore = "a control"]
fn full_the_same_roll_with_a_sleep_for_a_drain_loses_connections() {
    let hook = Hook::Sleep(Duration::from_secs(2));
    let stats = Roll { hook, ..ROLL }.run(|_| {}).stats;

    for stage in ["while connecting", "while in use"] {
        assert!(
            stats.causes.keys().any(|cause| cause.ends_with(stage)),
            "{stats:?}"
        );
    }
    assert_eq!(stats.completed + stats.lost, stats.opened);
}
