//! What a run found.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;

use super::{
    Fault,
    counts::{Bounds, Counts},
};
use crate::floating::Verdict;

/// The table of samples is thinned to about this many rows.
const ROWS: usize = 30;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub seed: u64,
    pub seconds: u64,
    /// Empty if the run has passed.
    pub failures: Vec<String>,
    /// A kill counts only if the gateway's log shows that it fell into its job.
    pub faults: BTreeMap<Fault, u64>,
    /// Further kills, which came after the job had ended.
    pub late_kills: u64,
    pub lanes: BTreeMap<&'static str, Counts>,
    pub counters: Vec<Comparison>,
    pub samples: Vec<Sample>,
    /// The source ports that could be taken at the end, over all targets.
    pub refilled_ports: u64,
    /// The most slots that those flows held at once.
    pub refilled_slots: u64,
    /// What the moves and crashes of floating addresses cost.
    pub group: Option<Verdict>,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub series: String,
    pub gateway: u64,
    pub clients: Bounds,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    pub second: u64,
    pub pid: u32,
    pub table: u32,
    /// The gateway's anonymous resident memory.
    pub heap_kib: u64,
    pub maps_kib: u64,
    pub descriptors: u64,
}

fn table<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    head: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    let mut rows = rows.peekable();
    if rows.peek().is_some() {
        writeln!(f, "| {} |\n{}|", head.join(" | "), "|---".repeat(N))?;
        rows.try_for_each(|row| writeln!(f, "| {} |", row.join(" | ")))?;
        writeln!(f)?;
    }
    Ok(())
}

macro_rules! row {
    ($($cell:expr),*) => { [$($cell.to_string()),*] };
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let faults = self.faults.iter();
        let faults = faults.map(|(fault, times)| row![format!("{fault:?}"), times]);
        let late = row!["kills too late for their job", self.late_kills];
        table(f, ["fault", "times"], faults.chain([late]))?;

        let lanes = self.lanes.iter().map(|(name, lane)| {
            let lost: u64 = lane.lost.values().sum();
            row![
                name,
                lane.attempts,
                lane.verified_bytes,
                lane.excused,
                lost,
                lane.slowest_opening_ms
            ]
        });
        let head = [
            "lane",
            "attempts",
            "bytes verified",
            "in outages",
            "lost",
            "slowest opening, ms",
        ];
        table(f, head, lanes)?;

        let counters = self.counters.iter();
        let counters =
            counters.map(|counter| row![counter.series, counter.gateway, counter.clients]);
        table(f, ["counter", "gateway", "clients"], counters)?;

        // From the end, so that the last is among them.
        let step = self.samples.len().div_ceil(ROWS).max(1);
        let samples = self.samples.iter().rev().step_by(step).rev().map(|sample| {
            row![
                sample.second,
                sample.pid,
                sample.table,
                sample.heap_kib,
                sample.maps_kib,
                sample.descriptors
            ]
        });
        let head = [
            "second",
            "pid",
            "table",
            "heap KiB",
            "maps KiB",
            "descriptors",
        ];
        table(f, head, samples)?;

        if self.refilled_ports > 0 {
            let (ports, slots) = (self.refilled_ports, self.refilled_slots);
            writeln!(f, "Taken again at the end: {ports} ports, {slots} slots.")?;
        }
        if let Some(group) = &self.group {
            writeln!(f, "Floating addresses: {group}")?;
        }
        for failure in &self.failures {
            writeln!(f, "FAILED at {failure}")?;
        }
        let passed = self.failures.is_empty();
        let verdict = if passed { "Passed" } else { "Failed" };
        writeln!(f, "{verdict} after {} s, seed {}.", self.seconds, self.seed)
    }
}
