//! A comparison as Markdown, and held against the project's targets.

use super::{Comparison, Row, Shortage, forwarding::MANY_FLOWS, refusals, throughput};
use crate::bench::{
    report::{number, spread, verdicts},
    targets::{Target, over, under},
};

impl Row {
    /// This build's median over the other's.
    fn ratio(&self) -> Option<f64> {
        let other = self.figures.get(1)?;
        Some(self.figures[0].median / other.median)
    }
}

pub fn check(comparison: &Comparison) -> Vec<Target> {
    let row = |measure: &str| {
        let found = comparison.rows.iter().find(|row| row.measure == measure);
        found.expect("every run has this row")
    };
    let own = |measure: &str| row(measure).figures[0].median;
    let mut targets = Vec::new();
    for shortage in Shortage::BOTH {
        let (rate, cost) = (throughput::ratio(shortage), refusals::ratio(shortage));
        targets.extend([over(&rate, own(&rate), 0.9), under(&cost, own(&cost), 2.0)]);
    }
    let measure = "traffic on 1,000 flows: cost ÷ the other build's";
    targets.extend(
        row(MANY_FLOWS)
            .ratio()
            .map(|ratio| under(measure, ratio, 1.1)),
    );
    targets
}

pub fn markdown(comparison: &Comparison) -> String {
    let mut text = format!("{}. Medians, with their quartiles.\n", comparison.machine);
    text += &match comparison.builds.get(1) {
        Some(other) => format!(
            "The other build is {}.\n\n| measure | this build | the other | this ÷ the other |\n|---|---|---|---|\n",
            other.display()
        ),
        None => "\n| measure | this build |\n|---|---|\n".into(),
    };
    for row in &comparison.rows {
        let cells: Vec<_> = row
            .figures
            .iter()
            .copied()
            .map(spread)
            .chain(row.ratio().map(number))
            .collect();
        text += &format!("| {} | {} |\n", row.measure, cells.join(" | "));
    }
    text + &verdicts(&check(comparison))
}
