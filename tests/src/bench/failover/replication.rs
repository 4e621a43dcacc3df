//! What replication adds to the whole path, on the lanes of the main benchmark.
//!
//! The timed thread pays for all that happens in the kernel, which includes telling the owner's
//! process of a flow's changes. That process and the standby run on any core, so their work is
//! counted apart, as processor time.

use std::time::Duration;

use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;

use super::Effort;
use crate::{
    Lab, Proxy, Wiring,
    bench::{
        Contestant, Spread,
        contestants::outfall_config,
        group::Group,
        lane::{self, Family, Lane},
        race::{self, CONNECTION, PACKET, Rounds, Workload},
        workloads::{self, CONNECTIONS_IN_A_SLICE},
    },
};

/// Two lanes that are alike differ by some percent, so each set-up has several.
const COPIES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Setup {
    NoFloating,
    NoStandby,
    Standby,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub measure: &'static str,
    pub family: &'static str,
    /// The whole path, in nanoseconds.
    pub no_floating: Spread,
    pub no_standby: Spread,
    pub standby: Spread,
    /// Of the ratios within each round.
    pub over_no_floating: Spread,
    pub over_no_standby: Spread,
    /// Only for connections.
    pub processes: Option<Processes>,
}

/// Processor time for each connection, in nanoseconds. It includes the periodic work of the race's
/// whole length.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Processes {
    pub no_floating: f64,
    pub no_standby: f64,
    pub owner: f64,
    pub standby: f64,
}

struct Gateway {
    lane: Lane,
    group: Option<Group>,
}

pub fn measure(effort: Effort, progress: &ProgressBar) -> Vec<Row> {
    progress.set_message("the cost of replication");
    let lab = Lab::wired(Wiring {
        dual_stack: true,
        ..Wiring::default()
    });
    lane::prepare(&lab);
    let gateways: Vec<_> = [Setup::NoFloating, Setup::NoStandby, Setup::Standby]
        .into_iter()
        .flat_map(|setup| [setup; COPIES])
        .map(|setup| Gateway::start(&lab, setup))
        .collect();

    let rounds = effort.replication_rounds;
    let row = |measure, workload: Workload, family: Family| {
        let lanes = gateways.iter().map(|gateway| &gateway.lane);
        let slices = lanes.map(|lane| workload(&lab, lane, family)).collect();
        gateways.iter().for_each(Gateway::await_sync);
        let before = processor_times(&gateways);
        let samples = race::interleave(&lab, slices, rounds, progress);
        gateways.iter().for_each(Gateway::await_sync);
        let after = processor_times(&gateways);

        let connections = (COPIES * (rounds + 1)) as f64 * f64::from(CONNECTIONS_IN_A_SLICE);
        let [no_floating, no_standby, owner, standby] = [0, 1, 2, 3]
            .map(|index| (after[index] - before[index]).as_nanos() as f64 / connections);
        let processes = (measure == CONNECTION).then_some(Processes {
            no_floating,
            no_standby,
            owner,
            standby,
        });
        Row::of(measure, family, &samples, processes)
    };
    let rows = |family| {
        [
            row(CONNECTION, workloads::connections, family),
            row(PACKET, workloads::datagrams, family),
        ]
    };
    Family::BOTH.into_iter().flat_map(rows).collect()
}

/// The sums for the lanes of each set-up, and then for the standbys.
fn processor_times(gateways: &[Gateway]) -> Vec<Duration> {
    let on_lanes = gateways.iter().map(|gateway| &gateway.lane.middle);
    let standbys = (gateways.iter()).filter_map(|gateway| gateway.group.as_ref()?.standby.as_ref());
    let times = Vec::from_iter(on_lanes.chain(standbys).map(Proxy::processor_time));
    let sums = times.chunks(COPIES).map(|copies| copies.iter().sum());
    sums.collect()
}

impl Row {
    fn of(
        measure: &'static str,
        family: Family,
        samples: &[Rounds],
        processes: Option<Processes>,
    ) -> Self {
        let by_round = |setup: Setup| {
            let copies = &samples[setup as usize * COPIES..][..COPIES];
            let middle = |round: usize| Spread::of(copies.iter().map(|lane| lane[round][0])).median;
            (0..copies[0].len()).map(middle).collect::<Vec<_>>()
        };
        let ratio = |base| {
            let pairs = by_round(Setup::Standby).into_iter().zip(by_round(base));
            Spread::of(pairs.map(|(replicated, base)| replicated / base))
        };
        Self {
            measure,
            family: family.name(),
            no_floating: Spread::of(by_round(Setup::NoFloating)),
            no_standby: Spread::of(by_round(Setup::NoStandby)),
            standby: Spread::of(by_round(Setup::Standby)),
            over_no_floating: ratio(Setup::NoFloating),
            over_no_standby: ratio(Setup::NoStandby),
            processes,
        }
    }
}

impl Gateway {
    fn start(lab: &Lab, setup: Setup) -> Self {
        let mut lane = match setup {
            Setup::NoFloating => Lane::empty(lab, Contestant::Outfall),
            Setup::NoStandby | Setup::Standby => Lane::floating(lab, Contestant::Floating),
        };
        let standby = (setup == Setup::Standby).then(|| lab.add_proxy());
        let clients = json!(Family::BOTH.map(|family| lane.client(family)));
        let config = outfall_config(&lane)
            .set("services.0.allowFrom", clients.clone())
            .set("services.1.allowFrom", clients);
        if setup == Setup::NoFloating {
            lane.middle.start(config);
            return Self { lane, group: None };
        }
        let group = Some(Group::start(&mut lane, standby, config));
        Self { lane, group }
    }

    fn await_sync(&self) {
        if let Some(group) = &self.group {
            group.await_sync(&self.lane);
        }
    }
}
