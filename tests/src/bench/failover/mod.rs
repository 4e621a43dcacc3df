//! What floating addresses cost, and how a move compares with one by keepalived and conntrackd.
//!
//! Each [`Part`] builds its own labs, so it can run by itself.

mod busy_cores;
mod first_copy;
mod keepalived;
mod probe;
mod replication;
mod report;
mod stalls;

use std::{ops::Range, time::Duration};

use indicatif::ProgressBar;
pub use report::{check, markdown};
use serde::Serialize;

use super::scale::{self, ManyFlows, SPARE_SLOTS};
use crate::{Config, floating::Group};

/// The Services of the flows that fill a table listen at their targets' ports. A member has about
/// 15,000 source ports for each.
const FILL_PORTS: Range<u16> = 8000..8128;
/// The probe's Service also listens at its target's port.
const PROBE_PORT: u16 = 6000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    /// The stall in a crash and in a planned move, beside keepalived with conntrackd
    Stalls,
    /// What replication adds to a connection and to a packet
    Replication,
    /// The time that a new standby takes to copy a large table
    Copy,
    /// False moves while every core is busy, for ten minutes
    Load,
}

/// How much to measure.
#[derive(Clone, Copy)]
pub struct Effort {
    pub moves: usize,
    pub flows_in_a_move: u32,
    pub replication_rounds: usize,
    pub copies: usize,
    pub flows_to_copy: u32,
    pub load: Duration,
}

impl Effort {
    pub const FULL: Self = Self {
        moves: 5,
        flows_in_a_move: 100_000,
        // With more, only the floating lanes would use their source ports twice.
        replication_rounds: 41,
        copies: 3,
        flows_to_copy: 1_000_000,
        load: Duration::from_secs(600),
    };
    pub const QUICK: Self = Self {
        moves: 1,
        replication_rounds: 11,
        copies: 1,
        load: Duration::from_secs(10),
        ..Self::FULL
    };
}

/// A part that did not run has no figures.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Results {
    pub machine: String,
    pub stalls: Vec<stalls::Row>,
    pub replication: Vec<replication::Row>,
    pub copy: Option<first_copy::Figures>,
    pub load: Option<busy_cores::Figures>,
}

pub fn run(effort: Effort, parts: &[Part]) -> Results {
    let progress = ProgressBar::new_spinner();
    let mut results = Results {
        machine: super::report::machine(),
        ..Results::default()
    };
    for part in parts {
        match part {
            Part::Stalls => results.stalls = stalls::measure(effort, &progress),
            Part::Replication => results.replication = replication::measure(effort, &progress),
            Part::Copy => results.copy = Some(first_copy::measure(effort, &progress)),
            Part::Load => results.load = Some(busy_cores::measure(effort, &progress)),
        }
    }
    progress.finish_and_clear();
    results
}

/// So many hosts, whose heartbeats will have the default interval.
fn group(members: usize) -> Group {
    let mut group = Group::new(members);
    group.interval = Group::DEFAULT_INTERVAL;
    group
}

/// The group's config, with Services for the probe and for [`fill`], and room for `flows` more.
fn config(group: &Group, flows: u32) -> Config {
    let service =
        |port| Group::service(&format!("port-{port}"), group.lab.target.address()).udp(port, port);
    FILL_PORTS
        .map(service)
        .fold(group.config(), Config::service)
        .service(service(PROBE_PORT).tcp(PROBE_PORT, PROBE_PORT))
        .set("timeouts.udp", "1h")
        // A Service with many flows cannot have the last slots.
        .set("limits.flows", flows + flows / 100 + SPARE_SLOTS)
}

/// Opens so many UDP flows through the owner, with one datagram each.
fn fill(group: &Group, flows: u32) {
    if flows > 0 {
        let (lab, front) = (&group.lab, group.addresses[0]);
        let _sinks = scale::sinks_at(lab, FILL_PORTS);
        ManyFlows::between(lab, lab.client.address(), front, FILL_PORTS, flows).fill(lab, flows);
    }
}

/// The flows in a member's table, be they its own or copies.
fn flows_of(group: &Group, member: usize) -> u64 {
    group.status(member)["flows"].as_u64().unwrap_or_default()
}
