//! The main case: many flows in a random order, TCP and UDP, while connections open and close in a
//! table and a port range that have already wrapped.

mod cores;
mod ends;
mod field;
mod gateways;
mod traffic;

use std::{fs, path::Path, thread};

use field::Field;
use gateways::{Gateway, Setting};
use indicatif::ProgressBar;

use super::{
    Contestant::{self, Build, Floating, Flowtable, Iptables, Nftables, Outfall, Routing, Wire},
    Plan, Race, Row,
    lane::Family,
    race::{self, FACTOR, Measures},
    workloads::Slice,
};
use crate::{Lab, proxy};

pub const BUSY_FLOWS: &str = "a packet, 1,000 busy flows";
pub const ALL_FLOWS: &str = "a packet, all flows busy";
pub const REUSED: &str = "a connection, table and ports reused";
pub const CROWDED: &str = "a connection, 90% of the ports taken";
pub const CORES_PACKETS: &str = "packets on two cores";
pub const CORES_CONNECTIONS: &str = "connections on two cores";
pub const FOREIGN: &str = "someone else's packet";

#[derive(Clone, Copy)]
pub struct Size {
    pub rounds: usize,
    /// Outfall's `limits.flows`.
    pub table: u32,
    /// The source ports towards one target port: from 2,048 to 12,288.
    pub ports: u16,
}

impl Size {
    /// The flows that both Outfall and conntrack hold, with room left for connections.
    pub fn held(self) -> usize {
        let limit = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_max").ok();
        let limit = limit.and_then(|text| text.trim().parse().ok());
        let room = self.table.min(limit.unwrap_or(u32::MAX)) as usize;
        room - room / 20
    }
}

/// Runs the plan's mixed rows in one family. What a reader should know of them goes to `notes`.
pub(super) fn run(
    lab: &Lab,
    plan: &Plan,
    family: Family,
    notes: &mut Vec<String>,
    progress: &ProgressBar,
) -> Vec<Race> {
    let (size, own) = (plan.effort.mixed, proxy::binary());
    let builds = [&own].into_iter().chain(&plan.others);
    let builds: Vec<&Path> = builds.map(AsRef::as_ref).collect();
    let run = |measures: Measures, runners: Vec<(Contestant, Slice)>| match plan.hold {
        Some(time) => race::hold(measures, runners, time, progress),
        None => {
            // A slice on two cores is several slices long.
            let rounds = size
                .rounds
                .div_ceil(if measures[0].1 == FACTOR { 2 } else { 1 });
            race::run(lab, measures, family, runners, rounds, progress)
        }
    };
    let field = |is_host: bool, notes: &mut Vec<String>| {
        progress.set_message(format!("filling the tables, {}", family.name()));
        let setting = Setting {
            family,
            size,
            builds: &builds,
            is_host,
        };
        let mut gateways = Vec::new();
        for contestant in contestants(plan, is_host) {
            match Gateway::new(lab, contestant, setting) {
                Ok(gateway) => gateways.push(gateway),
                Err(cause) => notes.push(contestant.absence(&cause)),
            }
        }
        Field::new(lab, (family, size), gateways, is_host, &run)
    };

    let mut races = Vec::new();
    let on_aged_tables = [Row::Busy, Row::Reused, Row::Crowded, Row::Cores, Row::Full];
    if on_aged_tables.into_iter().any(|row| plan.has(row)) {
        let field = field(false, notes);
        field.age();
        if plan.has(Row::Busy) {
            races.extend(field.busy_flows());
        }
        if plan.has(Row::Reused) {
            races.extend(field.reused());
        }
        if plan.has(Row::Crowded) {
            let (crowded, losses) = field.crowded();
            races.extend(crowded);
            notes.extend(losses);
        }
        if plan.has(Row::Cores) {
            match thread::available_parallelism().map_or(1, usize::from) {
                1 => notes.push("Left out, two cores: this machine has one".into()),
                _ => races.extend(field.cores()),
            }
        }
        if plan.has(Row::Full) {
            races.extend(field.all_flows());
        }
    }
    if plan.has(Row::Foreign) {
        races.extend(field(true, notes).foreign());
    }
    races
}

/// The first is the floor. Beside other builds, nftables is the only peer.
fn contestants(plan: &Plan, is_host: bool) -> Vec<Contestant> {
    let others = (1..=plan.others.len()).map(Build);
    match (is_host, plan.others.is_empty()) {
        _ if plan.hold.is_some() => vec![Outfall],
        (true, _) => [Routing, Nftables, Outfall]
            .into_iter()
            .chain(others)
            .collect(),
        (false, true) => vec![Wire, Nftables, Flowtable, Iptables, Outfall, Floating],
        (false, false) => [Wire, Nftables, Outfall]
            .into_iter()
            .chain(others)
            .collect(),
    }
}
