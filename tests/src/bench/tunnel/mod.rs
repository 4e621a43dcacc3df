//! The whole path of transparent egress, from a Pod to a target, beside the ways that it replaces.

mod paths;

use std::net::SocketAddr;

use indicatif::ProgressBar;
use paths::Path;
pub use paths::Way;
use serde::Serialize;

use super::{
    Spread,
    lane::Family,
    race::{self, BULK, PACKET},
    report,
    targets::{Target, over, under},
    workloads::{self, Slice},
};
use crate::Lab;

const BULK_BACK: &str = "bulk TCP to the Pod";
const SEGMENTED: &str = "bulk TCP, segmented between the nodes";
const SEGMENTED_BACK: &str = "bulk TCP to the Pod, segmented between the nodes";

#[derive(Serialize)]
pub struct Results {
    pub machine: String,
    pub rounds: usize,
    pub rows: Vec<Row>,
}

/// Arrays go by [`Way::ALL`].
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub measure: &'static str,
    pub family: &'static str,
    /// Nanoseconds for a packet, and otherwise gigabits a second.
    pub figures: [Spread; 4],
    /// Of Outfall's figure divided by that way's, within each round.
    pub outfall_over: [Spread; 4],
}

pub fn run(rounds: usize) -> Results {
    let lab = Lab::new();
    let paths = Way::ALL.map(|way| Path::new(&lab, way));
    let mut rows = Vec::new();
    for (port, measure) in (7000..).zip([PACKET, BULK, BULK_BACK, SEGMENTED, SEGMENTED_BACK]) {
        if measure == SEGMENTED {
            paths.iter().for_each(Path::segment_between_nodes);
        }
        for family in Family::BOTH {
            let slices = paths.iter().map(|path| slice(path, measure, family, port));
            let samples = race::interleave(&lab, slices.collect(), rounds, &ProgressBar::hidden());
            let of = |way: Way| samples[way as usize].iter().map(|round| round[0]);
            let ratios = |way| {
                of(Way::Outfall)
                    .zip(of(way))
                    .map(|(ours, theirs)| ours / theirs)
            };
            rows.push(Row {
                measure,
                family: family.name(),
                figures: Way::ALL.map(|way| Spread::of(of(way))),
                outfall_over: Way::ALL.map(|way| Spread::of(ratios(way))),
            });
        }
    }
    Results {
        machine: report::machine(),
        rounds,
        rows,
    }
}

fn slice(path: &Path, measure: &str, family: Family, port: u16) -> Slice {
    let to = SocketAddr::new(Path::target_address(family), port);
    let listener = path.target.listen(port);
    let (near, (far, seen)) = (path.pod.connect(to), listener.accept());
    assert_eq!(
        seen.ip().to_canonical(),
        path.source(family),
        "{:?}",
        path.way
    );
    match measure {
        PACKET => workloads::datagrams_between(path.pod.udp(to), path.target.bind_udp(to)),
        BULK | SEGMENTED => workloads::bulk_between(near, far),
        _ => workloads::bulk_between(far, near),
    }
}

pub fn check(results: &Results) -> Vec<Target> {
    let of_row = |row: &Row| {
        let name = |way| format!("{}, {}: Outfall ÷ {way}", row.measure, row.family);
        let ratio = |way: Way| row.outfall_over[way as usize].median;
        match row.measure {
            PACKET => vec![
                under(name("direct"), ratio(Way::Direct), 1.2),
                under(name("vxlan"), ratio(Way::Vxlan), 0.6),
            ],
            _ => vec![over(name("vxlan"), ratio(Way::Vxlan), 1.0)],
        }
    };
    results.rows.iter().flat_map(of_row).collect()
}

pub fn markdown(results: &Results) -> String {
    let mut text = format!(
        "{}. Medians of {} rounds.\n\n\
         | | direct | routed | vxlan | Outfall | ÷ direct | ÷ routed | ÷ vxlan |\n\
         |---|---|---|---|---|---|---|---|\n",
        results.machine, results.rounds
    );
    for row in &results.rows {
        let (unit, digits) = if row.measure == PACKET {
            ("ns", 0)
        } else {
            ("Gbit/s", 1)
        };
        let figures = row
            .figures
            .iter()
            .map(|figure| format!(" {:.digits$} |", figure.median));
        let ratios = row.outfall_over[..3]
            .iter()
            .map(|ratio| format!(" {:.2} |", ratio.median));
        let cells: String = figures.chain(ratios).collect();
        text += &format!("| {}, {}, {unit} |{cells}\n", row.measure, row.family);
    }
    text + &report::verdicts(&check(results))
}
