//! What must hold at each step, and once the faults have ended.

use std::{collections::BTreeSet, time::Duration};

use super::{address, host::Flow, index, ms, network::MOST_HOSTS, world::World};
use crate::{
    floating::election::{Advert, Priority, State},
    model::floating::{Floating, MoveReason},
};

/// An error says what was wrong, and then all that had happened.
pub type Verdict = Result<(), String>;

/// A flow that is younger than this may not have reached the other members.
const LAG: Duration = ms(500);

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    /// Whatever happens, the members agree once it is over.
    Recovers,
    /// With one fault at a time, flows survive, and nobody uses a stale table.
    KeepsFlows,
    /// With only planned moves, no packet is dropped.
    Seamless,
}

pub struct Judge {
    promise: Promise,
    /// The flows that must survive.
    flows: BTreeSet<Flow>,
    /// Each takeover's host and reason.
    pub takeovers: Vec<(usize, MoveReason)>,
    /// The accepted requests that have yet to cause a move.
    pub requests: u32,
    /// When each host last had a reason not to own the addresses.
    troubled_at: [Duration; MOST_HOSTS],
    /// Each announcement's time, host and epoch.
    announcements: Vec<(Duration, usize, u64)>,
    /// Whether each host could open flows or answered, a step ago.
    was_active: [bool; MOST_HOSTS],
    merging_at: Duration,
    /// When two members that had never met last had the same share.
    guessed_at: Duration,
    adverts: [Option<Advert>; MOST_HOSTS],
    history: Vec<(Duration, String)>,
}

impl Judge {
    pub fn new(promise: Promise) -> Self {
        Self {
            promise,
            flows: BTreeSet::new(),
            takeovers: Vec::new(),
            requests: 0,
            troubled_at: Default::default(),
            announcements: Vec::new(),
            was_active: Default::default(),
            merging_at: Duration::ZERO,
            guessed_at: Duration::ZERO,
            adverts: Default::default(),
            history: Vec::new(),
        }
    }

    pub fn note(&mut self, now: Duration, what: String) {
        self.history.push((now, what));
    }

    pub fn note_advert(&mut self, now: Duration, host: usize, advert: &Advert) {
        if self.adverts[host].as_ref() != Some(advert) {
            self.adverts[host] = Some(advert.clone());
            self.note(now, format!("{host}: {advert:?}"));
        }
    }
}

impl World {
    pub fn require(&self, holds: bool, fault: impl Fn() -> String) -> Verdict {
        if holds {
            return Ok(());
        }
        let history = self.judge.history.iter();
        let history = String::from_iter(history.map(|(at, what)| format!("\n{at:.2?} {what}")));
        Err(format!("{} at {:.2?}{history}", fault(), self.now))
    }

    pub fn note_troubles(&mut self) {
        for (me, host) in self.hosts.iter().enumerate() {
            let is_well = host.runs(self.now)
                && host.priority(self.now) == Priority::Willing
                && host.members.contains(&address(me));
            if !is_well {
                self.judge.troubled_at[me] = self.now;
            }
        }
    }

    /// The packets of every flow now go to this host.
    pub fn check_destination(&self, host: usize) -> Verdict {
        let has_flows = self.judge.promise < Promise::Seamless || self.has_flows(host);
        self.require(has_flows, || format!("announced without the flows: {host}"))
    }

    pub fn check_packet(&mut self, host: usize, has_opened: bool) -> Verdict {
        // Only a process can replicate.
        if has_opened && self.hosts[host].runs(self.now) {
            self.judge.flows.insert(self.now);
        }
        let may_drop = self.judge.promise < Promise::Seamless;
        self.require(has_opened || may_drop, || {
            format!("nobody forwards: {host}")
        })
    }

    /// A member that begins to forward or to answer has the current flows.
    pub fn check_tables(&mut self) -> Verdict {
        let now = self.now;
        if self.is_merging() {
            self.judge.merging_at = now;
        }
        let is_merging = now < self.judge.merging_at + LAG;
        for me in 0..self.hosts.len() {
            let host = &self.hosts[me];
            let is_active =
                now >= host.cut_off_until && (host.opens_flows(now) || host.answers(now));
            let was_active = std::mem::replace(&mut self.judge.was_active[me], is_active);
            let is_backup =
                (host.election()).is_some_and(|own| own.advert().state == State::Backup);
            let may_lack = self.judge.promise == Promise::Recovers || (is_merging && is_backup);
            let is_sound = !is_active || was_active || may_lack || self.has_flows(me);
            self.require(is_sound, || format!("stale flows: {me}"))?;
        }
        Ok(())
    }

    /// Members that may open flows have different shares, or part soon after they first meet.
    pub fn check_shares(&mut self) -> Verdict {
        let (now, mut shares) = (self.now, [None; Floating::PORT_SHARES as usize]);
        for (me, host) in self.hosts.iter().enumerate() {
            if self.hosts.len() <= shares.len()
                && now >= host.cut_off_until
                && host.opens_flows(now)
                && let Some(other) = shares[usize::from(host.lease.share)].replace(me)
            {
                if self.judge.promise == Promise::Recovers && !self.have_met(me, other) {
                    self.judge.guessed_at = now;
                }
                let is_excused = now < self.judge.guessed_at + LAG;
                self.require(is_excused, || format!("one share for two: {other}, {me}"))?;
            }
        }
        Ok(())
    }

    pub fn check_takeover(&mut self, me: usize, reason: MoveReason) -> Verdict {
        let former = self.judge.announcements.last().map(|(_, host, _)| *host);
        self.judge.takeovers.push((me, reason));
        let Some(former) = former.filter(|_| self.judge.promise >= Promise::KeepsFlows) else {
            return Ok(());
        };
        let was_troubled = self.now < self.judge.troubled_at[former] + ms(2000);
        let is_planned = !matches!(reason, MoveReason::Failover | MoveReason::Election);
        let has_cause = match reason {
            MoveReason::Request => self.judge.requests > 0,
            _ => was_troubled && (is_planned || self.judge.promise < Promise::Seamless),
        };
        self.require(has_cause, || format!("no cause: {reason:?} to {me}"))?;
        let has_copy = self.has_copy(me, former);
        self.require(has_copy, || format!("took over without the flows: {me}"))?;
        self.judge.requests -= u32::from(reason == MoveReason::Request);
        if !is_planned {
            self.require(self.has_flows(me), || {
                format!("took over with stale flows: {me}")
            })?;
            // The youngest flows may be lost with their owner.
            self.judge.flows = &self.judge.flows & &self.hosts[me].flows;
        }
        Ok(())
    }

    /// An epoch is above every earlier one that its process can have heard of, or is a repetition.
    pub fn check_epoch(&mut self, me: usize, epoch: u64) -> Verdict {
        let (now, started_at) = (self.now, self.process(me).inbox.session);
        let is_known = |at: Duration, host: usize| match self.judge.promise {
            _ if host == me && at >= started_at => true,
            Promise::Recovers => false,
            Promise::KeepsFlows => at + LAG < now,
            Promise::Seamless => true,
        };
        let rises = (self.judge.announcements.iter()).all(|&(at, host, earlier)| {
            epoch > earlier || (me, epoch) == (host, earlier) || !is_known(at, host)
        });
        self.judge.announcements.push((now, me, epoch));
        self.require(rises, || format!("the epoch has fallen: {me}, {epoch}"))
    }

    /// A member may exit only when packets go elsewhere, and another has every flow that it has.
    pub fn check_departure(&self, me: usize) -> Verdict {
        let keeps = |other: usize| self.hosts[me].flows.is_subset(&self.hosts[other].flows);
        let is_safe = self.judge.promise < Promise::Seamless
            || (self.destination != Some(me) && (0..self.hosts.len()).any(|h| h != me && keeps(h)));
        self.require(is_safe, || format!("free too early: {me}"))
    }

    /// One owner has announced and gets the packets, its standby is in sync, and all agree on that.
    pub fn is_settled(&self) -> bool {
        let Some(owner) = self.destination.filter(|host| self.hosts[*host].is_owner()) else {
            return false;
        };
        let advert = self.election(owner).advert();
        let agrees = |me: usize| {
            let own = self.election(me).advert();
            let is_standby = advert.standby == Some(address(me));
            (own.state, own.owner) == (State::Backup, Some(address(owner)))
                && self.hosts[me].opens_flows(self.now) == is_standby
                && !self.hosts[me].answers(self.now)
        };
        (advert.announced && advert.in_sync && !advert.has_doubts && advert.hand_over.is_none())
            && self.hosts[owner].answers(self.now)
            && (self.hosts.iter()).all(|host| host.runs(self.now) && host.drain.is_none())
            && (0..self.hosts.len()).all(|me| me == owner || agrees(me))
    }

    /// Waits for that, and for it to last. It leaves time for a slow fabric to move three times.
    pub fn settle(&mut self) -> Verdict {
        let end = self.now + ms(20_000) + 3 * self.announce_time;
        let (owner, flows) = loop {
            self.run_until("agreement", end.saturating_sub(self.now), Self::is_settled)?;
            let owner = self.destination.expect("it is settled");
            let (flows, advert) = (
                self.hosts[owner].flows.clone(),
                self.election(owner).advert().clone(),
            );
            self.run(LAG)?;
            if self.is_settled() && advert == *self.election(owner).advert() {
                break (owner, flows);
            }
            self.require(self.now < end, || "no agreement lasts".into())?;
        };
        let standby = index(
            self.election(owner)
                .advert()
                .standby
                .expect("it is in sync"),
        );
        let has_copy = flows.is_subset(&self.hosts[standby].flows);
        self.require(has_copy, || format!("the standby lacks flows: {standby}"))?;
        let has_all = self.judge.promise == Promise::Recovers || self.has_flows(owner);
        self.require(has_all, || format!("flows were lost: {owner}"))
    }

    /// A process that has never heard another member can only guess that one's share.
    fn have_met(&self, one: usize, other: usize) -> bool {
        let knows = |me: usize, peer: usize| {
            (self.hosts[me].election()).is_some_and(|own| own.peers.contains_key(&address(peer)))
        };
        knows(one, other) && knows(other, one)
    }

    /// A former owner may still open flows while it copies its table to one that it did not hand over to.
    fn is_merging(&self) -> bool {
        let mut adverts = self
            .hosts
            .iter()
            .filter_map(|host| Some(host.election()?.advert()));
        adverts.any(|own| own.state == State::Yielding && own.flows_epoch != own.epoch)
    }

    fn has_flows(&self, host: usize) -> bool {
        self.holds(host, &self.judge.flows)
    }

    fn has_copy(&self, host: usize, of: usize) -> bool {
        self.holds(host, &self.hosts[of].flows)
    }

    fn holds(&self, host: usize, flows: &BTreeSet<Flow>) -> bool {
        let mut old = flows.range(..self.now - LAG);
        old.all(|flow| self.hosts[host].flows.contains(flow))
    }
}
