//! The failover benchmark's results as Markdown, and held against the project's targets.

use super::{Results, probe, replication, stalls};
use crate::bench::{
    race::CONNECTION,
    report::{number, spread, verdicts},
    targets::{Target, under},
};

/// Later packets should cost nothing more. Lanes that are alike differ by this much.
const NO_MORE: f64 = 1.02;

pub fn check(results: &Results) -> Vec<Target> {
    let mut targets = Vec::new();
    for row in &results.stalls {
        // The probe cannot tell stalls apart that are shorter than its tick.
        let tick = probe::TICK.as_secs_f64() * 1e3;
        let [ours, theirs] =
            [&row.outfall, &row.keepalived].map(|figures| figures.udp_stall_ms.median.max(tick));
        let measure = format!("{}: stall ÷ keepalived's", title(row));
        targets.push(under(measure, ours / theirs, 1.0));
    }
    if !results.stalls.is_empty() {
        let lost: usize = results.stalls.iter().map(|row| row.outfall.lost).sum();
        targets.push(under("connections lost in all moves", lost as f64, 0.0));
    }
    for row in &results.replication {
        let bound = match row.measure {
            CONNECTION => 1.1,
            _ => NO_MORE,
        };
        for (base, ratio) in [
            ("no standby", row.over_no_standby),
            ("no `floating`", row.over_no_floating),
        ] {
            let measure = format!("{}, {}: with a standby ÷ {base}", row.measure, row.family);
            targets.push(under(measure, ratio.median, bound));
        }
    }
    if let Some(copy) = &results.copy {
        let measure = format!("a new standby has {} flows, s", copy.flows);
        targets.push(under(measure, copy.seconds.median, 5.0));
    }
    if let Some(load) = &results.load {
        let measure = format!("false moves in {} s of full load", load.seconds);
        targets.push(under(measure, load.false_moves as f64, 0.0));
    }
    targets
}

pub fn markdown(results: &Results) -> String {
    let mut text = format!("{}. Medians, with their quartiles.\n", results.machine);
    if let Some(first) = results.stalls.first() {
        text += &format!(
            "\n| {} rounds | contestant | UDP stall, ms | the worst | TCP stall, ms | lost |\n|---|---|---|---|---|---|\n",
            first.rounds
        );
        text.extend(results.stalls.iter().map(stall_lines));
    }
    if !results.replication.is_empty() {
        text += "\n| whole path, ns | no `floating` | no standby | with a standby | ÷ no `floating` | ÷ no standby |\n|---|---|---|---|---|---|\n";
        text.extend(results.replication.iter().map(path_line));
        text += "\n| processor time for a connection, ns | no `floating` | no standby | the owner | its standby |\n|---|---|---|---|---|\n";
        text.extend(results.replication.iter().filter_map(process_line));
    }
    if let Some(copy) = &results.copy {
        text += &format!(
            "\nSeconds until a new standby has {} flows, in {} rounds: {}. Its start takes {} of them.\n",
            copy.flows,
            copy.rounds,
            spread(copy.seconds),
            number(copy.start_seconds.median)
        );
    }
    if let Some(load) = &results.load {
        text += &format!(
            "\nBeside {} busy loops for {} s, there were {} false moves, and {} of {} connections were lost.\n",
            load.busy_loops, load.seconds, load.false_moves, load.lost, load.connections
        );
    }
    text + &verdicts(&check(results))
}

fn title(row: &stalls::Row) -> String {
    match row.flows {
        0 => format!("{}, few flows", row.event),
        flows => format!("{}, {flows} flows", row.event),
    }
}

fn stall_lines(row: &stalls::Row) -> String {
    let line = |contestant, figures: &stalls::Figures| {
        format!(
            "| {} | {contestant} | {:.1} | {:.1} | {} | {} |\n",
            title(row),
            figures.udp_stall_ms.median,
            figures.worst_udp_stall_ms,
            spread(figures.tcp_stall_ms),
            figures.lost
        )
    };
    line("Outfall", &row.outfall) + &line("keepalived", &row.keepalived)
}

fn path_line(row: &replication::Row) -> String {
    let times = [row.no_floating, row.no_standby, row.standby].map(|time| number(time.median));
    let ratios = [row.over_no_floating, row.over_no_standby].map(spread);
    let (times, ratios) = (times.join(" | "), ratios.join(" | "));
    format!("| {}, {} | {times} | {ratios} |\n", row.measure, row.family)
}

fn process_line(row: &replication::Row) -> Option<String> {
    let used = row.processes.as_ref()?;
    let cells = [used.no_floating, used.no_standby, used.owner, used.standby].map(number);
    Some(format!("| {} | {} |\n", row.family, cells.join(" | ")))
}
