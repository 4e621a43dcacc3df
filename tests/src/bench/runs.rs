//! Whole runs, summed up. One run keeps the quartiles of its rounds. Several give the median and
//! the range of their own medians.

use serde::Serialize;

use super::{
    Race, Results, Spread,
    race::Entry,
    targets::{self, Target, over, under},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub mixed: Vec<Race>,
    pub one_flow: Vec<Race>,
    pub figures: Vec<(String, Spread)>,
    pub goals: Vec<Goal>,
}

/// A target, judged by the median of the runs.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Goal {
    #[serde(flatten)]
    pub target: Target,
    pub range: Spread,
    pub runs_met: usize,
}

impl Summary {
    /// The runs must be of one plan.
    pub fn of(runs: &[Results]) -> Self {
        let figure = |same: Vec<(String, f64)>| {
            let range = Spread::range(same.iter().map(|(_, figure)| *figure));
            (same[0].0.clone(), range)
        };
        Self {
            mixed: merge(runs.iter().map(|run| &run.mixed), race),
            one_flow: merge(runs.iter().map(|run| &run.one_flow), race),
            figures: merge(runs.iter().map(Results::figures), figure),
            goals: merge(runs.iter().map(targets::check), goal),
        }
    }
}

/// Makes one item of the first of every list, one of the second, and so on.
fn merge<T, U>(
    lists: impl Iterator<Item = impl IntoIterator<Item = T>>,
    one: impl Fn(Vec<T>) -> U,
) -> Vec<U> {
    let mut lists = Vec::from_iter(lists.map(IntoIterator::into_iter));
    let next = || lists.iter_mut().map(Iterator::next).collect();
    std::iter::from_fn(next).map(one).collect()
}

fn race(same: Vec<&Race>) -> Race {
    Race {
        entries: merge(same.iter().map(|race| &race.entries), entry),
        ..same[0].clone()
    }
}

fn entry(same: Vec<&Entry>) -> Entry {
    let across = |spreads: Vec<Spread>| match spreads[..] {
        [only] => only,
        _ => Spread::range(spreads.iter().map(|spread| spread.median)),
    };
    let ratios: Option<_> = same.iter().map(|entry| entry.over_nftables).collect();
    Entry {
        contestant: same[0].contestant,
        whole: across(same.iter().map(|entry| entry.whole).collect()),
        over_wire: across(same.iter().map(|entry| entry.over_wire).collect()),
        over_nftables: ratios.map(across),
    }
}

fn goal(same: Vec<Target>) -> Goal {
    let range = Spread::range(same.iter().map(|target| target.figure));
    let bound = Spread::range(same.iter().map(|target| target.bound)).median;
    let judge = if same[0].least { over } else { under };
    Goal {
        target: judge(&same[0].measure, range.median, bound),
        range,
        runs_met: same.iter().filter(|target| target.met).count(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_goal_is_judged_by_the_median_and_counts_the_runs_that_met_it() {
        let runs = [0.19, 0.3, 0.1, 0.22, 0.21]
            .map(|cost| [under("cost", cost, 0.2), over("rate", cost, 0.2)]);
        let goals = merge(runs.into_iter(), goal);
        let verdicts = Vec::from_iter(goals.iter().map(|goal| (goal.target.met, goal.runs_met)));
        assert_eq!(verdicts, [(false, 2), (true, 3)]);
        let Spread { median, low, high } = goals[0].range;
        assert_eq!([low, median, high], [0.1, 0.21, 0.3]);
    }
}
