//! What each build adds to the wire, on one flow.

use super::{Arena, Rounds, Row};
use crate::bench::{
    Spread,
    contestants::outfall_config,
    lane::{Family, Lane},
    race::{BULK, WORKLOADS},
    workloads::Slice,
};

/// Two lanes of one build differ by about as much as two builds do, so each has several.
const COPIES: usize = 3;

/// The wire's lanes, and then those of each build.
fn lanes(arena: &Arena) -> Vec<Lane> {
    let wires = (0..COPIES).map(|_| arena.wire());
    let builds = arena.builds.iter().flat_map(|build| [build; COPIES]);
    wires
        .chain(builds.map(|build| arena.lane(build, outfall_config)))
        .collect()
}

/// Races the slices of [`lanes`], and gives a row for each measure.
fn race(arena: &Arena, measures: Vec<(String, Combine)>, slices: Vec<Slice>) -> Vec<Row> {
    let samples = arena.race(&measures[0].0, slices, arena.effort.rounds);
    let (wires, builds) = samples.split_at(COPIES);
    let row = |(figure, (measure, combine)): (usize, (String, Combine))| {
        let mean = |copies: &[Rounds], round: usize| {
            copies.iter().map(|lane| lane[round][figure]).sum::<f64>() / COPIES as f64
        };
        let spread = |copies| {
            let rounds = 0..wires[0].len();
            Spread::of(rounds.map(|round| combine(mean(copies, round), mean(wires, round))))
        };
        Row {
            measure,
            figures: builds.chunks(COPIES).map(spread).collect(),
        }
    };
    measures.into_iter().enumerate().map(row).collect()
}

/// Makes a figure of a build's and the wire's.
type Combine = fn(f64, f64) -> f64;
const ADDED: Combine = |own, wire| own - wire;
const SHARE: Combine = |own, wire| own / wire;

pub fn one_flow(arena: &Arena) -> Vec<Row> {
    let lanes = lanes(arena);
    let mut rows = Vec::new();
    for family in Family::BOTH {
        for (measures, workload) in WORKLOADS {
            let describe = |&(measure, unit): &(&str, &str)| match measure {
                BULK => (
                    format!("{measure}, {}, rate ÷ the wire's", family.name()),
                    SHARE,
                ),
                _ => (
                    format!("{measure}, {}, {unit} over the wire", family.name()),
                    ADDED,
                ),
            };
            let slices = lanes.iter().map(|lane| workload(&arena.lab, lane, family));
            rows.extend(race(
                arena,
                measures.iter().map(describe).collect(),
                slices.collect(),
            ));
        }
    }
    rows
}
