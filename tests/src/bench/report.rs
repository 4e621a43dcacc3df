//! The results as Markdown.

use std::{fmt::Write, fs, path::PathBuf, thread};

use super::{
    Contestant, Plan, Race, Results, Row, Spread, Summary,
    race::{CONNECTION, Entry, FACTOR},
    runs::Goal,
    targets::Target,
};

pub(super) fn machine() -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let processors = read("/proc/cpuinfo");
    let model = processors
        .lines()
        .find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let release = read("/proc/sys/kernel/osrelease");
    let cores = thread::available_parallelism().map_or(0, usize::from);
    format!(
        "{}, {cores} cores, Linux {}",
        model.unwrap_or("unknown processor"),
        release.trim().split('-').next().unwrap_or_default()
    )
}

/// `runs` are whole runs of the plan.
pub fn markdown(plan: &Plan, runs: &[Results]) -> String {
    let summary = Summary::of(runs);
    let mut text = preface(plan, runs);
    for races in summary.mixed.chunk_by(|a, b| a.family == b.family) {
        let family = races[0].family;
        text += &table(&format!("mixed traffic, {family}"), races, times);
        text += &table(&format!("cost ÷ nftables', {family}"), races, ratios);
    }
    for races in summary.one_flow.chunk_by(|a, b| a.family == b.family) {
        text += &table(&format!("one flow, {}", races[0].family), races, times);
    }
    let across_runs = |range: Spread| match runs.len() {
        1 => number(range.median),
        _ => spread(range),
    };
    if !summary.figures.is_empty() {
        text += "\n| the gateway | figure |\n|---|---|\n";
    }
    for (measure, range) in summary.figures {
        let _ = writeln!(text, "| {measure} | {} |", across_runs(range));
    }
    text +=
        "\n| goal | figure | bound | by the median | runs that met it |\n|---|---|---|---|---|\n";
    for Goal {
        target,
        range,
        runs_met,
    } in summary.goals
    {
        let (measure, figure, verdict) = (&target.measure, across_runs(range), verdict(&target));
        let _ = writeln!(
            text,
            "| {measure} | {figure} | {verdict} | {runs_met} of {} |",
            runs.len()
        );
    }
    text
}

fn preface(plan: &Plan, runs: &[Results]) -> String {
    let (first, effort) = (&runs[0], plan.effort);
    let spreads = match runs.len() {
        1 => "The median of the rounds, with their quartiles".into(),
        count => format!("The median of {count} whole runs, with their range"),
    };
    let mut text = format!(
        "{}. {spreads}. A time is the whole path, and then the difference from the row's first figure.\n",
        first.machine
    );
    if !first.mixed.is_empty() {
        let size = effort.mixed;
        let _ = writeln!(
            text,
            "Mixed traffic has {} rounds, a table of {} flows of which {} can be busy, and {} source ports.",
            size.rounds,
            size.table,
            size.held(),
            size.ports
        );
    }
    if plan.has(Row::OneFlow) {
        let _ = writeln!(text, "One flow has {} rounds.", effort.one_flow_rounds);
    }
    if let Some(gateway) = &first.gateway {
        let (services, flows) = (gateway.services, gateway.flows);
        let _ = writeln!(
            text,
            "At scale, the gateway has {services} Services and {flows} flows."
        );
    }
    for note in distinct(runs.iter().flat_map(|run| &run.notes)) {
        let _ = writeln!(text, "{note}.");
    }
    text + &legend(&plan.others)
}

/// Says which file each other build is.
pub(super) fn legend(others: &[PathBuf]) -> String {
    let line = |(number, path): (u32, &PathBuf)| format!("Build {number} is {}.\n", path.display());
    (1..).zip(others).map(line).collect()
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.fold(Vec::new(), |mut seen, item| {
        if !seen.contains(&item) {
            seen.push(item);
        }
        seen
    })
}

pub(super) fn verdicts(targets: &[Target]) -> String {
    let mut text = "\n| target | figure | bound | |\n|---|---|---|---|\n".to_owned();
    for target in targets {
        let (measure, figure) = (&target.measure, number(target.figure));
        let _ = writeln!(text, "| {measure} | {figure} | {} |", verdict(target));
    }
    text
}

/// Two cells: the bound, and whether the figure keeps to it.
fn verdict(target: &Target) -> String {
    let sign = if target.least { "≥" } else { "≤" };
    let verdict = if target.met { "met" } else { "**missed**" };
    format!(
        "{sign} {} | {verdict}",
        (target.bound * 100.0).round() / 100.0
    )
}

/// A race's rows in a table: each has a title, and a cell for some of the contestants.
type Rows = Vec<(String, Vec<(Contestant, String)>)>;

fn table(title: &str, races: &[Race], rows_of: fn(&Race) -> Rows) -> String {
    let rows: Rows = races.iter().flat_map(rows_of).collect();
    let cells = rows.iter().flat_map(|(_, cells)| cells);
    let mut columns = distinct(cells.map(|(contestant, _)| *contestant));
    columns.sort();
    if columns.is_empty() {
        return String::new();
    }
    let line = |first: &str, cell: &dyn Fn(&Contestant) -> String| {
        let cells = Vec::from_iter(columns.iter().map(cell));
        format!("| {first} | {} |\n", cells.join(" | "))
    };
    let mut text = format!(
        "\n{}{}",
        line(title, &|contestant| contestant.name()),
        line("---", &|_| "---".into())
    );
    for (title, cells) in &rows {
        text += &line(title, &|column| {
            let cell = cells.iter().find(|(contestant, _)| contestant == column);
            cell.map(|(_, text)| text.clone()).unwrap_or_default()
        });
    }
    text
}

fn times(race: &Race) -> Rows {
    let cells = |cell: &dyn Fn(&Entry) -> String| {
        Vec::from_iter(
            race.entries
                .iter()
                .map(|entry| (entry.contestant, cell(entry))),
        )
    };
    let time = |entry: &Entry| {
        if race.unit == FACTOR || entry.contestant == race.entries[0].contestant {
            spread(entry.whole)
        } else {
            format!(
                "{}, {}",
                number(entry.whole.median),
                difference(entry.over_wire)
            )
        }
    };
    let mut rows = vec![(format!("{}, {}", race.measure, race.unit), cells(&time))];
    if race.measure == CONNECTION {
        let rate = |entry: &Entry| number(1e9 / entry.whole.median);
        rows.push(("connections a second".into(), cells(&rate)));
    }
    rows
}

fn ratios(race: &Race) -> Rows {
    let others = race.entries[1..].iter();
    let cells: Vec<_> = others
        .filter(|entry| entry.contestant != Contestant::Nftables)
        .filter_map(|entry| Some((entry.contestant, spread(entry.over_nftables?))))
        .collect();
    Vec::from_iter((!cells.is_empty()).then(|| (race.measure.clone(), cells)))
}

fn difference(figure: Spread) -> String {
    let sign = if figure.median < 0.0 { "" } else { "+" };
    format!("{sign}{}", spread(figure))
}

pub(super) fn spread(Spread { median, low, high }: Spread) -> String {
    format!("{} ({} to {})", number(median), number(low), number(high))
}

pub(super) fn number(value: f64) -> String {
    let decimals = if value.abs() >= 20.0 || value == 0.0 {
        0
    } else if value.abs() >= 3.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}
