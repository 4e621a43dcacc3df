//! What the owner does: it picks a standby, hands over when another is better placed, and steps
//! down for an owner with a higher epoch.

use std::{cmp::Reverse, net::IpAddr, time::Duration};

use super::{Advert, Election, Facts, MISSED, MoveRequest, Priority, State, backup::Following};
use crate::model::floating::{Floating, MoveReason};

/// How long a standby stays one while it copies the table again. Its flows are mostly right meanwhile.
const RESYNC: Duration = Duration::from_secs(5);
/// How long the winner of two owners waits for the other's flows before it announces again.
const MERGE: Duration = Duration::from_secs(2);
/// How long a move waits for a better successor than the standby to get its copy.
const BETTER_SUCCESSOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Leading {
    /// Since when it has wanted to hand over.
    pub move_since: Option<Duration>,
    pub took_over_at: Option<Duration>,
    /// When the standby was last in sync.
    in_sync_at: Duration,
    /// When another member was last seen to have announced the addresses.
    pub contested_at: Option<Duration>,
    /// Since when a member has known of a higher epoch, and of no other owner.
    outdated_since: Option<Duration>,
}

impl Election {
    /// `has_doubts` if the last owner may have forwarded packets that this member knows nothing of.
    pub(super) fn take_over(
        &mut self,
        now: Duration,
        facts: &Facts,
        reason: MoveReason,
        has_doubts: bool,
    ) {
        let is_planned = !matches!(reason, MoveReason::Failover | MoveReason::Election);
        self.leading = Leading {
            took_over_at: (!is_planned).then_some(now),
            ..Leading::default()
        };
        (self.own.state, self.own.owner) = (State::Owner, None);
        (self.own.has_doubts, self.takeover) = (has_doubts, Some(reason));
        self.raise_epoch(facts);
    }

    fn raise_epoch(&mut self, facts: &Facts) {
        self.highest_epoch = self.highest_epoch.saturating_add(1).max(facts.least_epoch);
        self.own.epoch = self.highest_epoch;
    }

    /// If its lease has lapsed, its flows are stale, and it must not forward by them.
    pub(super) fn step_down_if_due(&mut self, now: Duration, lapsed_at: Option<Duration>) {
        let own = (self.own.epoch, self.me);
        let other = self.other_owner();
        let is_outranked = other.is_some_and(|(address, advert)| (advert.epoch, address) > own);
        // With no standby, it is no worse an owner than none.
        let resigns = self.own.priority == Priority::Unfit && self.own.standby.is_some();
        if !is_outranked && !resigns {
            return;
        }
        // It has been answering for the addresses beside the other.
        let has_competed = is_outranked && lapsed_at.is_none() && self.own.hand_over.is_none();
        self.own = Advert {
            state: match lapsed_at {
                None if !resigns => State::Yielding,
                _ => State::Backup,
            },
            priority: self.own.priority,
            share: self.own.share,
            flows_epoch: self.own.flows_epoch,
            claim: self.own.claim.saturating_add(has_competed.into()),
            ..Advert::default()
        };
        self.fresh_at = lapsed_at.unwrap_or(now);
        self.served_until = Some(self.fresh_at);
        self.leading = Leading::default();
        self.following = Following::after_owning(now, &self.following);
    }

    pub(super) fn lead(&mut self, now: Duration, facts: &Facts) {
        self.settle_contest(now, facts);
        (self.own.flows_epoch, self.fresh_at) = (self.own.epoch, now);
        self.served_until = None;
        self.is_answering |= facts.announced == self.own.epoch;
        self.own.announced =
            facts.announced == self.own.epoch && self.leading.contested_at.is_none();
        let audit = self.duties.audit.filter(|audit| audit.is_full);
        self.own.has_doubts &= audit.is_none_or(|audit| facts.audited < audit.since);
        // A former owner that returns brings flows which this one may have reset meanwhile.
        let returns = |(_, advert): (_, &Advert)| advert.state == State::Backup && advert.has_news;
        let has_returned = self.live().any(returns);
        self.own.has_doubts |= has_returned;
        if !self.is_handing_over(facts) && !self.awaits_standby() {
            self.choose_standby(now, facts);
            self.plan_move(now, facts);
        }
        let forwarding = self.live().filter(|(address, advert)| {
            advert.state != State::Backup || Some(*address) == self.own.standby
        });
        self.own.shares_in_use = forwarding
            .map(|(address, advert)| (advert.share % Floating::PORT_SHARES, address))
            .collect();
        if self.own.hand_over.is_none() && self.duties.announce != Some(self.own.epoch) {
            self.own.claim = self.own.claim.saturating_add(1).max(self.own.epoch);
        }
    }

    /// A hand-over stands for as long as the successor is able, since it may have taken over already.
    fn is_handing_over(&self, facts: &Facts) -> bool {
        self.own.hand_over.is_some()
            && self.live().any(|(address, advert)| {
                Some(address) == self.own.standby
                    && !self.is_rival(advert)
                    && advert.priority > Priority::Leaving
                    && self.is_synced(facts, address)
            })
    }

    /// Whether a peer still says that it owns the addresses, and is not just handing them to this member.
    fn is_rival(&self, advert: &Advert) -> bool {
        advert.state == State::Owner
            && !(advert.hand_over.is_some() && advert.standby == Some(self.me))
    }

    /// The network may be sending the traffic to another member that has announced the addresses.
    /// Once that one has given way and its flows are here, this one announces them again.
    fn settle_contest(&mut self, now: Duration, facts: &Facts) {
        let has_rival = self.live().any(|(_, advert)| self.is_rival(advert));
        let is_outdated = self.live().any(|(_, advert)| {
            advert.epoch > self.own.epoch && advert.owner.is_none_or(|owner| owner == self.me)
        });
        // News of a higher epoch may come by way of others, before its owner is heard.
        let outdated_since = is_outdated.then(|| self.leading.outdated_since.unwrap_or(now));
        self.leading.outdated_since = outdated_since;
        let is_orphan = outdated_since.is_some_and(|since| now > since + MISSED * self.interval);
        if has_rival || (is_orphan && self.leading.contested_at.is_none()) {
            self.leading.contested_at = Some(now);
        }
        let is_merged = self.live().all(|(address, advert)| {
            advert.state == State::Backup || self.is_synced(facts, address)
        });
        let may_be_outranked = self.live().any(|(_, advert)| {
            advert.epoch > self.own.epoch && advert.owner.is_some_and(|owner| owner != self.me)
        });
        let is_over =
            |at: &mut Duration| !has_rival && !may_be_outranked && (is_merged || now > *at + MERGE);
        if self.leading.contested_at.take_if(is_over).is_some() {
            self.own.has_doubts = true;
            self.raise_epoch(facts);
        }
    }

    /// A standby stays until a better one has its copy.
    fn choose_standby(&mut self, now: Duration, facts: &Facts) {
        let (standby, candidate) = (self.own.standby, self.own.candidate);
        let requested = self.request().and_then(|request| request.to);
        let choices = || self.eligible().filter(|(_, advert)| !self.is_rival(advert));
        let is_ready = |(address, advert): &(IpAddr, &Advert)| {
            self.is_synced(facts, *address)
                && advert.flows_epoch != 0
                && advert.share != self.own.share
        };
        let rank = |choice @ (address, advert): &(IpAddr, &Advert)| {
            let is = |other: Option<IpAddr>| other == Some(*address);
            let is_chosen = (is(standby), is(candidate));
            (
                is(requested) && advert.priority > Priority::Leaving,
                advert.priority,
                is_chosen,
                is_ready(choice),
                Reverse(*address),
            )
        };
        let best = choices().max_by_key(rank).map(|(address, _)| address);
        let ready = choices().filter(is_ready).max_by_key(rank);
        let ready = ready.map(|(address, _)| address);
        let may_stay = now < self.leading.in_sync_at + RESYNC
            && choices()
                .any(|(address, advert)| Some(address) == standby && advert.flows_epoch != 0);

        self.own.standby = ready.or(standby.filter(|_| may_stay));
        self.own.candidate = best.filter(|_| best != self.own.standby);
        self.own.in_sync = ready.is_some();
        if self.own.in_sync {
            self.leading.in_sync_at = now;
        }
    }

    fn request(&self) -> Option<MoveRequest> {
        let others = self.live().filter_map(|(_, advert)| advert.request);
        let mut requests = self.own.request.into_iter().chain(others);
        requests.find(|request| request.epoch == self.own.epoch)
    }

    /// The standby is told to take over once it has confirmed all that came before the wish to move.
    fn plan_move(&mut self, now: Duration, facts: &Facts) {
        let (own, request) = (&self.own, self.request());
        let successor = (self.eligible()).find(|(address, advert)| {
            Some(*address) == own.standby && advert.priority > Priority::Leaving
        });
        let reason = successor.and_then(|(address, advert)| match request {
            Some(MoveRequest { to, .. }) if to.is_none_or(|to| to == address) => {
                Some(MoveReason::Request)
            }
            _ if advert.priority <= own.priority => None,
            _ if own.priority == Priority::Reluctant => Some(MoveReason::Cordon),
            _ => Some(MoveReason::Drain),
        });
        let since = reason.map(|_| self.leading.move_since.unwrap_or(now));
        let stream = own.standby.and_then(|standby| facts.streams.get(&standby));
        let is_up_to_date = since.zip(stream).is_some_and(|(since, stream)| {
            let awaits_better = own.candidate.is_some() && now < since + BETTER_SUCCESSOR;
            own.in_sync && stream.confirmed >= since && !awaits_better
        });
        self.leading.move_since = since;
        self.own.hand_over = reason.filter(|_| is_up_to_date);
    }

    /// A stream outlasts the member at its other end by seconds, so it must have worked since that came back.
    fn is_synced(&self, facts: &Facts, peer: IpAddr) -> bool {
        let both = facts.streams.get(&peer).zip(self.peers.get(&peer));
        both.is_some_and(|(stream, peer)| stream.is_synced && stream.confirmed >= peer.met_at)
    }
}
