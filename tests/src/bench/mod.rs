//! The benchmark: Outfall beside its peers on `mixed` traffic and on one flow, and then its process
//! at scale.
//!
//! ```text
//!            ┌── wire ─────┐
//! client ────┼── nftables ─┼──── target      each `lane` is a namespace and two veth pairs
//!            └── outfall ──┘
//! ```
//!
//! All lanes stand at once, so a `race` can switch between them every few milliseconds, and
//! whatever else slows the machine hits them alike.

pub mod api;
pub mod builds;
mod carried;
mod contestants;
pub mod drain;
pub mod failover;
mod gateway;
mod group;
mod lane;
pub mod mixed;
pub mod plot;
mod race;
pub mod report;
mod runs;
mod scale;
pub mod targets;
pub mod tunnel;
mod workloads;

use std::{path::PathBuf, time::Duration};

pub use carried::Carried;
pub use contestants::Contestant;
pub use gateway::GatewayFigures;
use indicatif::ProgressBar;
pub use lane::Family;
use lane::Lane;
pub use race::{Race, Spread};
pub use runs::Summary;
use serde::Serialize;

use crate::{Lab, Wiring};

/// How much to measure.
#[derive(Clone, Copy)]
pub struct Effort {
    pub mixed: mixed::Size,
    /// Of the rows with one flow, beside the peers.
    pub one_flow_rounds: usize,
    /// Of the benchmarks that run by themselves: overload, builds on one flow, and the tunnel.
    pub rounds: usize,
    /// The size of the large table's load.
    pub services: u16,
    pub flows: u32,
    pub idle: Duration,
}

impl Effort {
    pub const FULL: Self = Self {
        mixed: mixed::Size {
            rounds: 21,
            table: 262_144,
            ports: 12_288,
        },
        one_flow_rounds: 11,
        rounds: 151,
        services: 4096,
        flows: 1_000_000,
        idle: Duration::from_secs(10),
    };
    pub const QUICK: Self = Self {
        mixed: mixed::Size {
            rounds: 9,
            table: 65_536,
            ports: 4096,
        },
        one_flow_rounds: 3,
        rounds: 31,
        flows: 250_000,
        idle: Duration::from_secs(3),
        ..Self::FULL
    };
}

/// A part of a run.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Row {
    /// A packet on 1,000 busy flows
    Busy,
    /// A packet on as many busy flows as nftables holds
    Full,
    /// A connection, with the table and the ports reused
    Reused,
    /// A connection, with 90% of the ports taken
    Crowded,
    /// Two cores at once on one Service
    Cores,
    /// Someone else's packet, on a host's network
    Foreign,
    /// Packets, bulk, latency and connections on real sockets, one flow at a time
    OneFlow,
    /// The time and memory of the process, and the memory for each flow
    Gateway,
}

/// What to measure.
pub struct Plan {
    pub effort: Effort,
    pub rows: Vec<Row>,
    pub families: Vec<Family>,
    /// Other builds of `outfall`, which join the mixed rows.
    pub others: Vec<PathBuf>,
    /// Keeps each mixed row's load going on Outfall alone, and measures nothing.
    pub hold: Option<Duration>,
}

impl Plan {
    pub fn whole(effort: Effort) -> Self {
        Self {
            effort,
            rows: <Row as clap::ValueEnum>::value_variants().into(),
            families: Family::BOTH.into(),
            others: Vec::new(),
            hold: None,
        }
    }

    pub fn has(&self, row: Row) -> bool {
        self.rows.contains(&row)
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Results {
    pub machine: String,
    /// Who could not take part and why, and who lost SYNs.
    pub notes: Vec<String>,
    pub mixed: Vec<Race>,
    pub one_flow: Vec<Race>,
    #[serde(skip)]
    pub carried: Vec<Carried>,
    /// By the kernel's test run, less the wire's program.
    pub program_ns: Vec<(&'static str, f64)>,
    pub gateway: Option<GatewayFigures>,
}

impl Results {
    /// Those that no race has, and no target.
    fn figures(&self) -> Vec<(String, f64)> {
        let program = |(family, ns): &(&str, f64)| {
            (format!("the program alone, one flow, {family}, ns"), *ns)
        };
        let of_process = self.gateway.iter().flat_map(|gateway| {
            [
                ("start to ready, 10 Services, ms", gateway.start_ms_few),
                ("start to ready, at scale, ms", gateway.start_ms_many),
                ("process, 10 Services, MB", gateway.process_mb),
                (
                    "process, 10 Services, at its peak, MB",
                    gateway.process_peak_mb,
                ),
                ("process at scale, MB", gateway.process_mb_many),
                ("idle proxy with its maps, MB", gateway.idle_mb_with_maps),
            ]
        });
        let of_process = of_process.map(|(measure, figure)| (measure.to_owned(), figure));
        self.program_ns
            .iter()
            .map(program)
            .chain(of_process)
            .collect()
    }
}

/// One whole run, in a lab of its own.
pub fn run(plan: &Plan) -> Results {
    let progress = ProgressBar::new_spinner();
    let lab = Lab::wired(Wiring {
        dual_stack: true,
        ..Wiring::default()
    });
    lane::prepare(&lab);
    let mut results = Results {
        machine: report::machine(),
        ..Results::default()
    };
    // First, while conntrack has no large table to clear away.
    if plan.has(Row::OneFlow) {
        one_flow(&lab, plan, &mut results, &progress);
    }
    for &family in &plan.families {
        let races = mixed::run(&lab, plan, family, &mut results.notes, &progress);
        results.mixed.extend(races);
    }
    if plan.has(Row::Gateway) {
        progress.set_message("the gateway");
        results.gateway = Some(gateway::run(&lab, plan.effort));
    }
    progress.finish_and_clear();
    results
}

fn one_flow(lab: &Lab, plan: &Plan, results: &mut Results, progress: &ProgressBar) {
    let mut lanes = Vec::new();
    for contestant in Contestant::ALL {
        match Lane::new(lab, contestant) {
            Ok(lane) => lanes.push(lane),
            Err(cause) => results.notes.push(contestant.absence(&cause)),
        }
    }
    for &family in &plan.families {
        let races = race::all(lab, &lanes, family, plan.effort.one_flow_rounds, progress);
        results.one_flow.extend(races);
    }
    results.carried = lanes.iter().map(Carried::by).collect();
    results.program_ns = race::program_ns(&lanes);
}
