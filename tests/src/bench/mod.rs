//! The benchmark: Outfall beside its peers in one run, and then Outfall at scale.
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
mod lane;
pub mod plot;
mod race;
pub mod report;
mod scale;
pub mod targets;
pub mod tunnel;
mod workloads;

use std::time::Duration;

pub use carried::Carried;
pub use contestants::Contestant;
pub use gateway::GatewayFigures;
use indicatif::{ProgressBar, ProgressStyle};
use lane::{Family, Lane};
pub use race::{Race, Spread};
pub use scale::Scale;
use serde::Serialize;

use crate::{Lab, Wiring};

/// How much to measure.
#[derive(Clone, Copy)]
pub struct Effort {
    pub rounds: usize,
    /// The size of the large table's load.
    pub services: u16,
    pub flows: u32,
    pub idle: Duration,
}

impl Effort {
    pub const FULL: Self = Self {
        rounds: 151,
        services: 4096,
        flows: 1_000_000,
        idle: Duration::from_secs(30),
    };
    pub const QUICK: Self = Self {
        rounds: 31,
        idle: Duration::from_secs(10),
        ..Self::FULL
    };
    /// A comparison of builds fills six tables.
    pub const QUICK_COMPARISON: Self = Self {
        flows: 250_000,
        ..Self::QUICK
    };
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Results {
    pub machine: String,
    pub rounds: usize,
    /// Contestants that could not take part, and why.
    pub absent: Vec<String>,
    pub races: Vec<Race>,
    #[serde(skip)]
    pub carried: Vec<Carried>,
    /// By the kernel's test run, less the wire's program.
    pub program_ns: Vec<(&'static str, f64)>,
    pub scale: Scale,
    pub gateway: GatewayFigures,
}

pub fn run(effort: Effort) -> Results {
    let style =
        ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").expect("a valid template");
    let progress = ProgressBar::new(11 * effort.rounds as u64).with_style(style);
    let lab = Lab::wired(Wiring {
        dual_stack: true,
        ..Wiring::default()
    });
    lane::prepare(&lab);

    let (mut lanes, mut absent) = (Vec::new(), Vec::new());
    for contestant in Contestant::ALL {
        match Lane::new(&lab, contestant) {
            Ok(lane) => lanes.push(lane),
            Err(cause) => absent.push(format!("{}: {cause}", contestant.name())),
        }
    }
    let mut races = Vec::new();
    for family in Family::BOTH {
        races.extend(race::all(&lab, &lanes, family, effort.rounds, &progress));
    }
    let carried = lanes.iter().map(Carried::by).collect();
    let program_ns = race::program_ns(&lanes);
    drop(lanes);

    let (scale, large) = scale::run(&lab, effort, &progress);
    progress.set_message("the gateway");
    let gateway = gateway::run(&lab, large, effort);
    progress.finish_and_clear();
    Results {
        machine: report::machine(),
        rounds: effort.rounds,
        absent,
        races,
        carried,
        program_ns,
        scale,
        gateway,
    }
}
