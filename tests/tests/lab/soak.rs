//! Every fault under mixed traffic.

use std::time::Duration;

use outfall_tests::{
    floating,
    soak::{self, Fault, GENTLE, HARSH},
};

#[test]
fn a_minute_of_faults_loses_and_leaks_nothing() {
    let report = soak::run(Duration::from_secs(60), 1, &HARSH, |_, _| {});
    assert!(report.failures.is_empty(), "{report}");
    for fault in HARSH.iter().chain(&GENTLE) {
        assert!(report.faults[fault] > 0, "no {fault:?} in:\n{report}");
    }
    let group = report.group.expect("a group with floating addresses");
    assert_eq!(group.faults.len(), floating::Fault::ALL.len(), "{group}");
}

#[test]
#[ignore = "a control"]
fn full_a_soak_fails_when_a_successor_finds_no_datapath() {
    let report = soak::run(Duration::ZERO, 1, &[Fault::Wipe], |_, _| {});
    let failures = report.failures.join("\n");
    for sign in ["(open connection: ", "went back", "; clients count"] {
        assert!(failures.contains(sign), "no {sign:?} in:\n{report}");
    }
}
