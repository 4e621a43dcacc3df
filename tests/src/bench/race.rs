//! Runs a workload on all lanes in turn, many times over, and sums the rounds up.

use std::{
    thread,
    time::{Duration, Instant},
};

use indicatif::ProgressBar;
use nix::{
    errno::Errno,
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use serde::Serialize;

use super::{
    Contestant,
    lane::{Family, Lane, MACS},
    workloads::{self, Slice},
};
use crate::{
    Lab,
    raw::{Packet, Program},
};

/// A median, with the quartiles or the range around it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut samples: Vec<f64> = samples.into_iter().collect();
        samples.sort_by(f64::total_cmp);
        let [low, median, high] =
            [1, 2, 3].map(|quarter| samples[(samples.len() - 1) * quarter / 4]);
        Self { median, low, high }
    }

    /// With the least and the greatest. Of an even number, the median lies between the middle two.
    pub fn range(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut samples: Vec<f64> = samples.into_iter().collect();
        samples.sort_by(f64::total_cmp);
        let last = samples.len() - 1;
        Self {
            median: samples[last / 2].midpoint(samples[last.div_ceil(2)]),
            low: samples[0],
            high: samples[last],
        }
    }
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub contestant: Contestant,
    pub whole: Spread,
    /// Of the differences from the race's first entry, its floor, within each round.
    pub over_wire: Spread,
    /// Of that difference divided by nftables', within each round. Only times have it.
    pub over_nftables: Option<Spread>,
}

#[derive(Clone, Serialize)]
pub struct Race {
    pub measure: String,
    pub unit: &'static str,
    pub family: &'static str,
    pub entries: Vec<Entry>,
}

impl Race {
    pub fn entry(&self, contestant: Contestant) -> Option<&Entry> {
        self.entries
            .iter()
            .find(|entry| entry.contestant == contestant)
    }
}

pub const PACKET: &str = "64-byte UDP packet";
pub const BULK: &str = "bulk TCP";
pub const MEDIAN: &str = "request and response, median";
pub const TAIL: &str = "request and response, 99th percentile";
pub const CONNECTION: &str = "new connection";

/// The unit of what several cores carry.
pub const FACTOR: &str = "times one core";

/// A name and a unit for each figure of a slice.
pub type Measures<'a> = &'a [(&'a str, &'static str)];

/// The figures of one slice, by round.
pub type Rounds = Vec<Vec<f64>>;

pub type Workload = fn(&Lab, &Lane, Family) -> Slice;

pub const WORKLOADS: [(Measures, Workload); 4] = [
    (&[(PACKET, "ns")], workloads::datagrams),
    (&[(BULK, "Gbit/s")], workloads::bulk),
    (&[(MEDIAN, "ns"), (TAIL, "ns")], workloads::latency),
    (&[(CONNECTION, "ns")], workloads::connections),
];

/// Time for a gateway to cache the next hops of the destinations that it has just seen.
const WARM_UP: Duration = Duration::from_millis(200);

pub fn all(
    lab: &Lab,
    lanes: &[Lane],
    family: Family,
    rounds: usize,
    progress: &ProgressBar,
) -> Vec<Race> {
    for daemon in lanes.iter().filter_map(|lane| lane.daemon.as_ref()) {
        pin(Pid::from_raw(daemon.id().cast_signed()));
    }
    let race = |(measures, workload): (Measures, Workload)| {
        let fit = lanes
            .iter()
            .filter(|lane| measures[0].0 != PACKET || lane.contestant != Contestant::Haproxy);
        let runners = fit.map(|lane| (lane.contestant, workload(lab, lane, family)));
        run(lab, measures, family, runners.collect(), rounds, progress)
    };
    WORKLOADS.into_iter().flat_map(race).collect()
}

/// The first runner must be the floor: the wire, or for the packets of others plain routing.
pub fn run(
    lab: &Lab,
    measures: Measures,
    family: Family,
    runners: Vec<(Contestant, Slice)>,
    rounds: usize,
    progress: &ProgressBar,
) -> Vec<Race> {
    progress.set_message(format!("{}, {}", measures[0].0, family.name()));
    let (contestants, slices): (Vec<_>, _) = runners.into_iter().unzip();
    let samples = interleave(lab, slices, rounds, progress);
    let race = |(figure, &(measure, unit)): (usize, &(&str, &'static str))| {
        let costs = |own: &Rounds| {
            let rounds = own.iter().zip(&samples[0]);
            Vec::from_iter(rounds.map(|(round, wire)| round[figure] - wire[figure]))
        };
        let peer = (contestants.iter())
            .position(|contestant| *contestant == Contestant::Nftables && unit == "ns");
        let entry = |(contestant, own): (&Contestant, &Rounds)| Entry {
            contestant: *contestant,
            whole: Spread::of(own.iter().map(|round| round[figure])),
            over_wire: Spread::of(costs(own)),
            over_nftables: peer.map(|peer| {
                let rounds = costs(own).into_iter().zip(costs(&samples[peer]));
                Spread::of(rounds.map(|(own, peer)| own / peer))
            }),
        };
        Race {
            measure: measure.to_owned(),
            unit,
            family: family.name(),
            entries: contestants.iter().zip(&samples).map(entry).collect(),
        }
    };
    measures.iter().enumerate().map(race).collect()
}

/// In place of a race, keeps its load going for a profiler. It gives no figures.
pub fn hold(
    measures: Measures,
    mut runners: Vec<(Contestant, Slice)>,
    time: Duration,
    progress: &ProgressBar,
) -> Vec<Race> {
    let (measure, id) = (measures[0].0, std::process::id());
    progress.suspend(|| eprintln!("Holding \"{measure}\" for {time:?}, in process {id}."));
    let load = move || {
        pin(Pid::from_raw(0));
        let start = Instant::now();
        while start.elapsed() < time {
            runners.iter_mut().for_each(|(_, slice)| drop(slice()));
        }
    };
    thread::spawn(load).join().expect("hold a load");
    Vec::new()
}

/// Runs each slice once in every round, in a shuffled order. Gives each slice's figures by round.
pub fn interleave(
    lab: &Lab,
    mut slices: Vec<Slice>,
    rounds: usize,
    progress: &ProgressBar,
) -> Vec<Rounds> {
    let mut samples = vec![Vec::new(); slices.len()];
    lab.client.run(|| {
        pin(Pid::from_raw(0));
        slices.iter_mut().for_each(|slice| drop(slice()));
        thread::sleep(WARM_UP);
        let (mut order, mut rng): (Vec<usize>, _) =
            ((0..slices.len()).collect(), fastrand::Rng::with_seed(1));
        for _ in 0..rounds {
            rng.shuffle(&mut order);
            order
                .iter()
                .for_each(|&index| samples[index].push(slices[index]()));
            progress.inc(1);
        }
    });
    samples
}

/// Confines a thread to the last core that this process may use, ahead of all ordinary threads there.
fn pin(thread: Pid) {
    pin_to(thread, 0);
    let priority = libc::sched_param { sched_priority: 1 };
    let policy = libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK;
    // SAFETY: the kernel only reads `priority`.
    let status = unsafe { libc::sched_setscheduler(thread.as_raw(), policy, &priority) };
    Errno::result(status).expect("get a real-time priority");
}

/// Confines it to the core that is so many before the last.
pub fn pin_to(thread: Pid, before_last: usize) {
    let allowed = sched_getaffinity(Pid::this()).expect("read the affinity");
    let cores = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
    let core = cores.rev().nth(before_last);
    let mut one = CpuSet::new();
    one.set(core.expect("a core"))
        .and_then(|()| sched_setaffinity(thread, &one))
        .expect("pin a thread");
}

/// The program's own time for a datagram of a known flow. A run rewrites its packet, so each is a
/// run of its own, and the wire's program gives the cost of the kernel's stopwatch.
pub fn program_ns(lanes: &[Lane]) -> Vec<(&'static str, f64)> {
    let lane = lanes
        .iter()
        .find(|lane| lane.contestant == Contestant::Outfall)
        .expect("Outfall's lane");
    let programs = [
        Program::held_by(&lane.middle, c"outfall_eth"),
        Program::redirecting(lane.interface("out")),
    ];
    let interface = lane.interface("in");
    let measure = |family: Family| {
        let packet = Packet::udp(
            (lane.client(family), 999).into(),
            lane.front(family),
            &[0; 64],
        );
        let ethertype = family.ethertype().to_be_bytes();
        let frame = [MACS.as_flattened(), &ethertype, &packet.bytes()].concat();
        let mean = |program: &Program| {
            (0..200)
                .map(|_| program.time(&frame, interface))
                .sum::<f64>()
                / 200.0
        };
        let rounds = lane
            .middle
            .run(|| Spread::of((0..101).map(|_| mean(&programs[0]) - mean(&programs[1]))));
        (family.name(), rounds.median)
    };
    Family::BOTH.map(measure).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spread_is_the_quartiles_whatever_the_outliers() {
        assert_eq!(
            Spread::of([900.0, 3.0, 1.0, 4.0, 2.0]),
            Spread {
                median: 3.0,
                low: 2.0,
                high: 4.0
            }
        );
    }
}
