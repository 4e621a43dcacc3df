//! Outfall by itself or beside other builds of it: forwarding on one flow, and overload.

mod forwarding;
mod refusals;
mod report;
mod throughput;

use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
pub use report::{check, markdown};
use serde::Serialize;

use super::{
    Contestant, Effort, Spread,
    lane::{self, Family::V4, LISTEN_PORT, Lane, TARGET_PORT},
    race::{self, Rounds},
    workloads::Slice,
};
use crate::{Config, Lab, Launch, Service, Wiring, proxy};

#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    All,
    OneFlow,
    Overload,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Comparison {
    pub machine: String,
    /// The build under test, and then any others.
    pub builds: Vec<PathBuf>,
    pub rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pub measure: String,
    /// One for each build.
    pub figures: Vec<Spread>,
}

/// What the races of one run share.
struct Arena {
    lab: Lab,
    builds: Vec<PathBuf>,
    effort: Effort,
    progress: ProgressBar,
}

pub fn run(effort: Effort, rows: Rows, others: &[PathBuf]) -> Comparison {
    let builds = [proxy::binary()].into_iter().chain(others.iter().cloned());
    let arena = Arena {
        lab: Lab::wired(Wiring {
            dual_stack: true,
            ..Wiring::default()
        }),
        builds: builds.collect(),
        effort,
        progress: ProgressBar::new_spinner(),
    };
    lane::prepare(&arena.lab);
    let mut table = Vec::new();
    if rows != Rows::Overload {
        table.extend(forwarding::one_flow(&arena));
    }
    if rows != Rows::OneFlow {
        table.extend(throughput::rows(&arena));
        // Last, since it leaves firewall rules on the hosts.
        table.extend(refusals::rows(&arena));
    }
    arena.progress.finish_and_clear();
    Comparison {
        machine: super::report::machine(),
        builds: arena.builds,
        rows: table,
    }
}

impl Arena {
    fn wire(&self) -> Lane {
        Lane::new(&self.lab, Contestant::Wire).expect("the wire")
    }

    fn lane(&self, build: &Path, config: impl FnOnce(&Lane) -> Config) -> Lane {
        let mut lane = Lane::empty(&self.lab, Contestant::Outfall);
        let launch = Launch::new(config(&lane)).binary(build);
        lane.middle.start(launch);
        lane
    }

    /// The figures of each slice, by round.
    fn race(&self, title: &str, slices: Vec<Slice>, rounds: usize) -> Vec<Rounds> {
        self.progress.set_message(title.to_owned());
        race::interleave(&self.lab, slices, rounds.max(3), &self.progress)
    }
}

/// What an overloaded lane has run out of.
#[derive(Clone, Copy)]
enum Shortage {
    Ports,
    Slots,
}

impl Shortage {
    const BOTH: [Self; 2] = [Self::Ports, Self::Slots];

    fn name(self) -> &'static str {
        ["ports exhausted", "table full"][self as usize]
    }

    fn reason(self) -> &'static str {
        ["ports_exhausted", "table_full"][self as usize]
    }

    fn limit(self, config: Config, room: u32) -> Config {
        match self {
            Self::Ports => config.set("limits.sourcePorts", format!("11000-{}", 10_999 + room)),
            Self::Slots => config.set("limits.flows", room),
        }
    }
}

/// One TCP Service with this many consecutive ports.
fn lone_service(lane: &Lane, ports: u16) -> Config {
    let service = Service::new("busy", lane.target(V4).ip());
    let service = (0..ports).fold(service, |service, offset| {
        service.tcp(LISTEN_PORT + offset, TARGET_PORT + offset)
    });
    Config::default().service(service)
}

/// Combines the first figures of two slices within each round.
fn by_round(own: &[Vec<f64>], other: &[Vec<f64>], combine: fn(f64, f64) -> f64) -> Spread {
    Spread::of(
        own.iter()
            .zip(other)
            .map(|(own, other)| combine(own[0], other[0])),
    )
}
