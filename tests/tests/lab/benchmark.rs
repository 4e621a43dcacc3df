//! The benchmark runs to its end. What it measures is judged there, and not here.

use std::time::Duration;

use outfall_tests::bench::{self, Effort, plot, report, targets};

#[test]
#[ignore = "a long run"]
fn full_a_tiny_benchmark_gives_every_figure() {
    let results = bench::run(Effort {
        rounds: 3,
        services: 64,
        flows: 20_000,
        idle: Duration::from_secs(1),
    });
    for target in targets::check(&results) {
        assert!(target.figure.is_finite(), "{}", target.measure);
    }
    assert_eq!(results.gateway.edit_lost_packets, 0);
    assert!(report::markdown(&results).contains("HAProxy"));
    assert!(plot::svg(&results).contains("nftables"));
}
