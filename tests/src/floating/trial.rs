//! A group under load that loses one owner after another, and the rules for what that may cost.
//!
//! A planned move may cost nothing. A crash may cost short connections that were established before
//! the successor took over, and those must be reset, not left hanging.

use std::{
    collections::BTreeMap,
    fmt,
    ops::Range,
    time::{Duration, Instant},
};

use serde::Serialize;

use super::{Crowd, End, Fate, Group, Kind, Roles, RunningCrowd};
use crate::{Launch, PATIENCE, Signal, wait::poll_for};

/// What is done to the owner. Afterwards it gets its link back, and is started again if need be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Fault {
    /// `outfall move`.
    Move,
    /// SIGTERM.
    Drain,
    KillOwner,
    CutOwner,
    /// Both a cut link and SIGKILL.
    PowerLoss,
}

impl Fault {
    pub const CRASHES: [Self; 3] = [Self::PowerLoss, Self::KillOwner, Self::CutOwner];
    pub const ALL: [Self; 5] = [
        Self::Move,
        Self::Drain,
        Self::KillOwner,
        Self::CutOwner,
        Self::PowerLoss,
    ];
}

pub struct Trial {
    lasting: RunningCrowd,
    short: RunningCrowd,
    pub group: Group,
    launch: Launch,
    udp_flows: usize,
    /// From each crash until its successor was seen to have announced itself.
    crashes: Vec<Range<Instant>>,
    verdict: Verdict,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    /// Empty if the rules were kept.
    pub failures: Vec<String>,
    pub faults: BTreeMap<Fault, u64>,
    /// The census, in a line.
    pub traffic: String,
    pub longest_stall_ms: u128,
    /// From SIGTERM to the exit.
    pub slowest_exit_ms: u128,
    /// How long before a crash any connection that it cost had been established.
    pub oldest_casualty_ms: u128,
    /// The crash that cost that connection, counted from 0.
    pub worst_crash: usize,
    /// From the end of the traffic until the owner counted no connection.
    pub count_down_ms: u128,
}

impl Trial {
    /// Starts the members, and the crowd on the lab's client.
    #[track_caller]
    pub fn start(mut group: Group, launch: impl Into<Launch>, crowd: Crowd) -> Self {
        let launch = launch.into();
        group.start_all(launch.clone());
        Self::load(group, launch, crowd)
    }

    /// The same for members that already run.
    #[track_caller]
    pub fn load(group: Group, launch: impl Into<Launch>, crowd: Crowd) -> Self {
        let lasting = Crowd {
            per_second: 0,
            ..crowd.clone()
        };
        let lasting = lasting.start(&group.lab.client);
        group.replicated();
        let udp_flows = crowd.udp;
        let short = Crowd {
            busy: 0,
            idle: 0,
            udp: 0,
            ..crowd
        };
        Self {
            lasting,
            short: short.start(&group.lab.client),
            group,
            launch: launch.into(),
            udp_flows,
            crashes: Vec::new(),
            verdict: Verdict::default(),
        }
    }

    /// Returns when the traffic flows again, and the group has settled.
    #[track_caller]
    pub fn inflict(&mut self, fault: Fault) {
        let Roles { owner, .. } = self.group.settled();
        let (lab, member) = (&self.group.lab, &self.group.members[owner]);
        let mut began = Instant::now();
        match fault {
            Fault::Move => drop(member.cli(&["move"]).success()),
            Fault::Drain => {
                member.signal(Signal::SIGTERM);
                assert!(member.wait_for_exit().success(), "a clean exit");
                let slowest = &mut self.verdict.slowest_exit_ms;
                *slowest = began.elapsed().as_millis().max(*slowest);
            }
            Fault::KillOwner => member.kill(),
            Fault::CutOwner => began = lab.cut(member),
            Fault::PowerLoss => {
                began = lab.cut(member);
                member.kill();
            }
        }
        self.group.successor_of(owner);
        if Fault::CRASHES.contains(&fault) {
            self.crashes.push(began..Instant::now());
        }
        self.lasting.await_answers();
        self.short.await_answers();

        lab.mend(member);
        if !member.is_running() {
            self.group.members[owner].launch(self.launch.clone());
        }
        self.group.await_member(owner);
        self.group.settled();
        *self.verdict.faults.entry(fault).or_default() += 1;
    }

    /// Closes the connections, and judges the run.
    #[track_caller]
    pub fn finish(self) -> Verdict {
        let (group, mut verdict) = (self.group, self.verdict);
        let mut census = self.short.stop();
        census.0.extend(self.lasting.stop().0);
        verdict.traffic = census.to_string();
        verdict.longest_stall_ms = census.longest_stall().as_millis();

        let mut unexcused = Vec::new();
        for fate in census.lost() {
            match age_at_crash(fate, &self.crashes) {
                Some((crash, age)) if age > verdict.oldest_casualty_ms => {
                    (verdict.worst_crash, verdict.oldest_casualty_ms) = (crash, age);
                }
                Some(_) => {}
                None => unexcused.push(fate),
            }
        }
        let failures = &mut verdict.failures;
        if !unexcused.is_empty() {
            let (count, first) = (unexcused.len(), Vec::from_iter(unexcused.iter().take(5)));
            failures.push(format!("{count} lost with no excuse, such as {first:?}"));
        }
        let sources = group.server.sources();
        if sources != group.addresses.into() {
            failures.push(format!("the target saw {sources:?}"));
        }
        let (peers, flows) = (group.server.udp_peers().len(), self.udp_flows);
        if peers != flows {
            failures.push(format!("{flows} UDP flows came from {peers} ports"));
        }
        let (closed, active) = (Instant::now(), || group.active(group.owner()));
        let is_zero = || (active() == 0).then_some(());
        if poll_for(PATIENCE, Duration::from_millis(100), is_zero).is_none() {
            failures.push(format!("the owner still counts {} connections", active()));
            let flows = group.members[group.owner()].cli(&["flows"]).success();
            let lines = flows
                .lines()
                .filter(|line| !line.to_lowercase().contains("udp"));
            lines.for_each(|line| eprintln!("{line}"));
            let sockets = group.lab.target.exec("ss -tanoi state established");
            eprintln!("the target has these open:\n{sockets}");
        }
        verdict.count_down_ms = closed.elapsed().as_millis();
        // A panic, unlike a verdict, would have shown the logs.
        if !verdict.failures.is_empty() {
            (group.members.iter()).for_each(|member| eprintln!("{}", member.log()));
        }
        verdict
    }
}

/// The crash that excuses this loss, and the age in milliseconds, which is 0 if it began during that.
fn age_at_crash(fate: &Fate, crashes: &[Range<Instant>]) -> Option<(usize, u128)> {
    let is_excusable = fate.kind == Kind::Short && fate.end == End::Reset;
    let established = fate.established.filter(|_| is_excusable)?;
    let overlaps = |crash: &Range<Instant>| established < crash.end && crash.start < fate.ended;
    let crash = crashes.iter().position(overlaps)?;
    let age = crashes[crash].start.saturating_duration_since(established);
    Some((crash, age.as_millis()))
}

impl Verdict {
    /// Prints it, and fails unless the rules were kept.
    #[track_caller]
    pub fn assert_passed(&self) {
        println!("{self}");
        assert!(self.failures.is_empty(), "{:#?}", self.failures);
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?}. {}. The slowest exit took {} ms, the oldest connection that a crash cost was \
             {} ms old, and the count was zero after {} ms.",
            self.faults,
            self.traffic,
            self.slowest_exit_ms,
            self.oldest_casualty_ms,
            self.count_down_ms
        )
    }
}
