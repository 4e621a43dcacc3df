//! A planned move and a crash, under Outfall and under keepalived with conntrackd.
//!
//! Each round gives each of them a new lab with two members. The address is moved to the standby,
//! which then crashes. The two take turns at going first.

use std::{thread, time::Duration};

use indicatif::ProgressBar;
use serde::Serialize;

use super::{
    Effort, config, fill, flows_of, group,
    keepalived::Keepalived,
    probe::{self, Outcome, Probe},
};
use crate::{
    PATIENCE, Signal,
    bench::Spread,
    eventually,
    floating::{Group, HEARTBEAT_PORT},
    raw::{Frame, Tap},
    wait::poll_for,
};

/// The probe runs for this long before an event, so that its flows are in a steady state.
const BEFORE: Duration = Duration::from_millis(200);
/// And for this long after it, which takes in the old owner's last second of forwarding.
const AFTER: Duration = Duration::from_millis(1500);
const VRRP: u8 = 112;
const UDP: u8 = 17;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub event: &'static str,
    /// In the table, beside the probe's.
    pub flows: u32,
    pub rounds: usize,
    pub outfall: Figures,
    pub keepalived: Figures,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub udp_stall_ms: Spread,
    pub tcp_stall_ms: Spread,
    /// Of all rounds.
    pub worst_udp_stall_ms: f64,
    pub lost: usize,
}

/// What keeps the address and the flows on the two members of a group.
pub trait Contestant {
    /// Returns once one member serves the address.
    fn start(group: &mut Group, flows: u32) -> Self;
    /// Waits until there is one owner, whose standby has so many flows.
    fn settled(&self, group: &Group, flows: u64) -> usize;
    fn is_owner(&self, group: &Group, member: usize) -> bool;
    fn begin_move(&self, group: &Group, owner: usize);
    fn kill(&self, group: &Group, member: usize);
}

struct Outfall;

impl Contestant for Outfall {
    fn start(group: &mut Group, flows: u32) -> Self {
        group.start_all(config(group, flows));
        Self
    }

    fn settled(&self, group: &Group, flows: u64) -> usize {
        let roles = group.settled();
        eventually("the standby has every flow", || {
            flows_of(group, roles.standby) >= flows
        });
        roles.owner
    }

    fn is_owner(&self, group: &Group, member: usize) -> bool {
        group.status(member)["role"] == "owner"
    }

    fn begin_move(&self, group: &Group, owner: usize) {
        let answer = group.members[owner].request("POST", "/move");
        assert_eq!(answer.status, 200, "{answer:?}");
    }

    fn kill(&self, group: &Group, member: usize) {
        group.members[member].signal(Signal::SIGKILL);
    }
}

pub fn measure(effort: Effort, progress: &ProgressBar) -> Vec<Row> {
    let mut rows = Vec::new();
    for flows in [0, effort.flows_in_a_move] {
        progress.set_message(format!("moves among {flows} flows"));
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for number in 0..effort.moves {
            for is_ours in [number % 2 == 0, number % 2 == 1] {
                match is_ours {
                    true => ours.push(round::<Outfall>(flows)),
                    false => theirs.push(round::<Keepalived>(flows)),
                }
                progress.tick();
            }
        }
        for (index, event) in ["planned move", "crash"].into_iter().enumerate() {
            rows.push(Row {
                event,
                flows,
                rounds: effort.moves,
                outfall: Figures::of(ours.iter().map(|round| &round[index])),
                keepalived: Figures::of(theirs.iter().map(|round| &round[index])),
            });
        }
    }
    rows
}

/// The outcomes of a planned move and of a crash.
fn round<C: Contestant>(flows: u32) -> [Outcome; 2] {
    let mut group = group(2);
    let contestant = C::start(&mut group, flows);
    let group = &group;
    fill(group, flows);
    let watch = |event: &dyn Fn(usize)| {
        let probe = Probe::open(group);
        let owner = contestant.settled(group, u64::from(flows) + probe::CONNECTIONS as u64);
        let outcome = probe.during(|| {
            thread::sleep(BEFORE);
            event(owner);
            thread::sleep(AFTER);
        });
        eventually("the address has moved", || {
            contestant.is_owner(group, 1 - owner)
        });
        outcome
    };
    let planned = watch(&|owner| contestant.begin_move(group, owner));
    let crash = watch(&|owner| {
        cut_after_a_heartbeat(group, owner);
        contestant.kill(group, owner);
    });
    [planned, crash]
}

/// The standby counts from the last heartbeat, so the moment of a crash alone moves its stall by a
/// whole interval. This is the worst moment.
fn cut_after_a_heartbeat(group: &Group, member: usize) {
    let host = &group.members[member];
    let tap = group.lab.node().tap(host.name());
    tap.heard();
    let heartbeat = poll_for(PATIENCE, Duration::ZERO, || {
        Tap::await_any([&tap], PATIENCE);
        tap.heard().into_iter().find(is_heartbeat)
    });
    heartbeat.expect("the owner sends a heartbeat");
    group.lab.cut(host);
}

/// Both contestants send theirs by IPv4, with no options.
fn is_heartbeat(Frame { packet, .. }: &Frame) -> bool {
    let to_heartbeat_port = || packet[22..24] == HEARTBEAT_PORT.to_be_bytes();
    packet[0] == 0x45 && (packet[9] == VRRP || packet[9] == UDP && to_heartbeat_port())
}

impl Figures {
    fn of<'a>(rounds: impl Iterator<Item = &'a Outcome> + Clone) -> Self {
        let in_ms = |stall: Duration| stall.as_secs_f64() * 1e3;
        let udp = rounds.clone().map(|round| in_ms(round.udp_stall));
        Self {
            udp_stall_ms: Spread::of(udp.clone()),
            tcp_stall_ms: Spread::of(rounds.clone().map(|round| in_ms(round.tcp_stall))),
            worst_udp_stall_ms: udp.fold(0.0, f64::max),
            lost: rounds.map(|round| round.lost).sum(),
        }
    }
}
