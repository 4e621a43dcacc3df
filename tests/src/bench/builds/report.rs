//! A comparison as Markdown, and held against the project's targets.

use super::{Comparison, Shortage, refusals, throughput};
use crate::bench::{
    report::{legend, number, spread, verdicts},
    targets::{Target, over, under},
};

/// Only the rows of overload have targets.
pub fn check(comparison: &Comparison) -> Vec<Target> {
    let own = |measure: &str| {
        let found = comparison.rows.iter().find(|row| row.measure == measure);
        found.map(|row| row.figures[0].median)
    };
    let mut targets = Vec::new();
    for shortage in Shortage::BOTH {
        let (rate, cost) = (throughput::ratio(shortage), refusals::ratio(shortage));
        targets.extend(own(&rate).map(|figure| over(&rate, figure, 0.9)));
        targets.extend(own(&cost).map(|figure| under(&cost, figure, 2.0)));
    }
    targets
}

pub fn markdown(comparison: &Comparison) -> String {
    let others = &comparison.builds[1..];
    let heading = |number| format!(" build {number} | this ÷ build {number} |");
    let mut text = format!(
        "{}. Medians, with their quartiles.\n{}\n| measure | this build |{}\n|---|---|{}\n",
        comparison.machine,
        legend(others),
        String::from_iter((1..=others.len()).map(heading)),
        "---|---|".repeat(others.len())
    );
    for row in &comparison.rows {
        let own = row.figures[0];
        text += &format!("| {} | {} |", row.measure, spread(own));
        for other in &row.figures[1..] {
            text += &format!(
                " {} | {} |",
                spread(*other),
                number(own.median / other.median)
            );
        }
        text += "\n";
    }
    match &check(comparison)[..] {
        [] => text,
        targets => text + &verdicts(targets),
    }
}
