//! What every member but the owner does: it follows the owner, finishes yielding, or takes over.

use std::{cmp::Reverse, net::IpAddr, time::Duration};

use super::{Advert, Election, Facts, MISSED, Priority, STALE, State};
use crate::model::floating::MoveReason;

/// A former owner is done when no packet has reached it for this long.
pub(super) const QUIET: Duration = Duration::from_secs(1);
/// The least time for which nobody must have answered a ping. It outlasts one lost ARP request.
const LEAST_VACANCY: Duration = Duration::from_millis(1200);

#[derive(Default)]
pub(super) struct Following {
    pub follows: Option<IpAddr>,
    /// The owner whose last advert named this member as its standby.
    pub standby_of: Option<IpAddr>,
    /// Since when it has been fit, and heard no owner.
    pub vacant_since: Option<Duration>,
    /// While it yields: the later of the successor's announcement and the last packet.
    pub quiet_from: Duration,
    pub flush: Duration,
    pub forget: u64,
    /// Its table has had no floating flow since it last forgot them.
    is_empty: bool,
}

impl Following {
    pub fn after_owning(now: Duration, before: &Self) -> Self {
        Self {
            quiet_from: now,
            forget: before.forget,
            ..Self::default()
        }
    }
}

impl Election {
    pub(super) fn follow(&mut self, now: Duration, facts: &Facts) {
        self.own.epoch = self.highest_epoch;
        if self.own.priority == Priority::Unfit {
            self.own.state = State::Backup;
        }
        let owner = self
            .other_owner()
            .map(|(address, advert)| (address, advert.clone()));
        self.own.owner = owner.as_ref().map(|(address, _)| *address);
        self.following.follows = None;
        match owner {
            Some((address, advert)) => self.follow_owner(now, facts, address, &advert),
            None => self.fill_vacancy(now, facts),
        }
        match self.own.state {
            State::Yielding => (self.served_until, self.fresh_at) = (Some(now), now),
            State::Backup => self.is_answering = false,
            State::Owner => {}
        }
    }

    fn follow_owner(&mut self, now: Duration, facts: &Facts, owner: IpAddr, advert: &Advert) {
        let (is_standby, stream) = (advert.standby == Some(self.me), facts.streams.get(&owner));
        let confirmed = self.confirmed_by(owner, facts);
        self.following.vacant_since = None;
        self.following.standby_of = is_standby.then_some(owner);
        if confirmed.is_some() {
            (self.own.flows_epoch, self.fresh_at) = (advert.epoch, now);
        }
        if let Some(reason) = advert.hand_over
            && is_standby
            && confirmed.is_some()
            && advert.epoch >= self.highest_epoch
            && self.own.priority > Priority::Leaving
        {
            return self.take_over(now, facts, reason, advert.has_doubts);
        }

        // A router whose cache is stale may send packets here long after a move.
        let has_traffic = facts.last_stray_packet > self.following.quiet_from
            && now < facts.last_stray_packet + QUIET;
        if has_traffic && confirmed.is_some() && self.own.priority > Priority::Unfit {
            self.own.state = State::Yielding;
        }
        if self.own.state == State::Yielding {
            self.yield_to(now, facts, advert, confirmed);
        } else if let Some(until) = self.served_until {
            self.following.flush = until;
            let is_too_late = stream.is_none() && now > until + STALE;
            if confirmed >= Some(until) || is_too_late {
                self.served_until = None;
            }
        }

        let is_named = is_standby || advert.candidate == Some(self.me);
        let has_news = self.own.state == State::Yielding || self.served_until.is_some();
        if self.own.priority > Priority::Unfit && (is_named || has_news) {
            (self.following.follows, self.following.is_empty) = (Some(owner), false);
        } else if !has_news {
            // The owner may give their ports to other clients, and this member would not know.
            self.forget();
        }
    }

    /// It is done once the successor has announced, no packet has come for a second, and the
    /// successor has confirmed what the last one did.
    fn yield_to(
        &mut self,
        now: Duration,
        facts: &Facts,
        owner: &Advert,
        confirmed: Option<Duration>,
    ) {
        self.is_answering &= !owner.announced;
        let from = &mut self.following.quiet_from;
        *from = if owner.announced {
            facts.last_stray_packet.max(*from)
        } else {
            now
        };
        if now >= *from + QUIET {
            self.following.flush = *from;
            if confirmed >= Some(*from) {
                (self.own.state, self.served_until) = (State::Backup, None);
            }
        }
    }

    /// The standby takes over at once. Any other member first makes sure that nobody serves the
    /// addresses, as an owner does whose process has died with no standby.
    fn fill_vacancy(&mut self, now: Duration, facts: &Facts) {
        let former = self.following.standby_of.take();
        if self.own.priority == Priority::Unfit {
            self.following.vacant_since = None;
            return;
        }
        let knows_of_owner = |advert: &Advert| advert.owner.is_some_and(|owner| owner != self.me);
        let has_handed_over = self
            .live()
            .any(|(address, advert)| Some(address) == former && knows_of_owner(advert));
        // A standby drops its flows when its link goes down, and may be back before the owner knows.
        if former.is_some() && !has_handed_over && self.own.flows_epoch != 0 {
            return self.take_over(now, facts, MoveReason::Failover, true);
        }

        self.is_answering = false;
        let since = *self.following.vacant_since.get_or_insert(now);
        let unanswered_since = facts.last_pong.map_or(since, |pong| pong.max(since));
        if now < unanswered_since + LEAST_VACANCY.max((MISSED + 1) * self.interval) {
            return;
        }
        self.own.state = State::Backup;
        let rank = |address, advert: &Advert| {
            let is_willing = advert.priority > Priority::Leaving;
            (
                is_willing,
                advert.flows_epoch,
                advert.priority,
                Reverse(address),
            )
        };
        let own = rank(self.me, &self.own);
        if self.own.priority == Priority::Leaving
            || self.live().any(|(_, advert)| advert.owner.is_some())
            || self
                .eligible()
                .any(|(address, advert)| rank(address, advert) > own)
        {
            return;
        }
        if now > self.fresh_at + STALE && self.may_have_missed_an_owner() {
            self.forget();
        }
        if facts.forgotten == self.following.forget {
            self.take_over(now, facts, MoveReason::Election, true);
        }
    }

    fn may_have_missed_an_owner(&self) -> bool {
        let is_heard = |member: &IpAddr| self.peers.get(member).is_some_and(|peer| peer.is_live);
        self.highest_epoch > self.own.flows_epoch
            || !(self.members.iter()).all(|member| *member == self.me || is_heard(member))
    }

    fn forget(&mut self) {
        if !self.following.is_empty {
            self.following.is_empty = true;
            self.following.forget += 1;
            (self.own.flows_epoch, self.served_until) = (0, None);
        }
    }
}
