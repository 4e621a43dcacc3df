//! The benchmark runs to its end. What it measures is judged there, and not here.

use std::time::Duration;

use outfall_tests::{
    bench::{
        self, Effort,
        builds::{self, Rows},
        plot, report, targets,
    },
    proxy,
};

const TINY: Effort = Effort {
    rounds: 3,
    services: 64,
    flows: 20_000,
    idle: Duration::from_secs(1),
};

#[test]
#[ignore = "a long run"]
fn full_a_tiny_benchmark_gives_every_figure() {
    let results = bench::run(TINY);
    for target in targets::check(&results) {
        assert!(target.figure.is_finite(), "{}", target.measure);
    }
    assert_eq!(results.gateway.edit_lost_packets, 0);
    assert!(report::markdown(&results).contains("HAProxy"));
    assert!(plot::svg(&results).contains("nftables"));
}

#[test]
#[ignore = "a long run"]
fn full_a_tiny_comparison_of_two_builds_gives_every_figure() {
    let comparison = builds::run(TINY, Rows::All, Some(&proxy::binary()));
    for row in &comparison.rows {
        let finite = row.figures.iter().filter(|figure| figure.median.is_finite());
        assert_eq!(finite.count(), 2, "{}", row.measure);
    }
    assert_eq!(builds::check(&comparison).len(), 5);
    assert!(builds::markdown(&comparison).contains("this ÷ the other"));
}
