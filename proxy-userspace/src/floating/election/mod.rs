//! Who owns the floating addresses? A state machine with no I/O and no clock, so that a seeded
//! simulation (`tests/`) can run it on virtual time.
//!
//! It follows VRRP (RFC 9568) with no pre-emption, and is no consensus: two members may both forward
//! for a while. Each has its own `shares` of the source ports, and they merge their flows when they meet.
//!
//! ```text
//!          a crash, a hand-over, or nobody answers
//! Backup ───────────────────────────────────────────> Owner
//!    ^                                                  │ another has a higher epoch
//!    └───────────────────── Yielding <──────────────────┘
//!      announced, quiet for a second, and all confirmed
//! ```
//!
//! `owner` has the rules of the owner, `backup` those of the other two, and `reports` words the result.

mod backup;
mod messages;
mod owner;
mod reports;
mod shares;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

pub use messages::*;
pub use reports::Refusal;

use crate::model::floating::{Floating, MoveReason};

/// A member is dead after so many heartbeats that did not come.
const MISSED: u32 = 3;
/// After a move, packets with no flow are dropped for this long before they are rejected.
const SETTLING: Duration = Duration::from_secs(2);
/// Flows that were last known to be current longer ago may have had their ports given out again.
const STALE: Duration = Duration::from_secs(10);
/// A heartbeat that is heard this soon after a pause may have been waiting since before it.
const BACKLOG: Duration = Duration::from_millis(10);

pub struct Election {
    me: IpAddr,
    members: Vec<IpAddr>,
    interval: Duration,
    peers: BTreeMap<IpAddr, Peer>,
    /// What this member says of itself, and so most of its state.
    own: Advert,
    /// The last advert that was sent, and when.
    sent: Option<(Advert, Duration)>,
    polled_at: Duration,
    highest_epoch: u64,
    duties: Duties,
    leading: owner::Leading,
    following: backup::Following,
    /// It answers for the addresses, which begins and ends with an announcement.
    is_answering: bool,
    /// When this member's flows were last known to be current.
    fresh_at: Duration,
    /// It has forwarded until then, and the owner has yet to confirm that it knows.
    served_until: Option<Duration>,
    /// When it last found that its lease had lapsed. Its streams may be far behind by then.
    woke_at: Duration,
    /// At the last poll a link was down, which may be why it has heard nobody.
    was_unfit: bool,
    leaving_since: Option<Duration>,
    /// Why it has taken the addresses, until the caller has taken note.
    pub takeover: Option<MoveReason>,
}

struct Peer {
    advert: Advert,
    heard_at: Duration,
    is_live: bool,
    /// When it was first heard, or first after it had been dead.
    met_at: Duration,
    /// Its silence has once been put down to this member's own pause.
    was_excused: bool,
}

impl Peer {
    fn dead_at(&self) -> Duration {
        let interval = Duration::from_millis(self.advert.interval_millis.into());
        let interval = interval.clamp(*Floating::INTERVALS.start(), *Floating::INTERVALS.end());
        self.heard_at + MISSED * interval
    }
}

impl Election {
    /// `left` is the lease that the previous process left in the kernel.
    pub fn new(
        me: IpAddr,
        members: &[IpAddr],
        interval: Duration,
        left: Terms,
        now: Duration,
    ) -> Self {
        let still_owns = left.owns && (left.is_permanent || now <= left.until);
        let mut rank = members.iter().filter(|member| **member < me).count() as u16;
        rank %= Floating::PORT_SHARES;
        Self {
            me,
            members: members.into(),
            interval,
            peers: BTreeMap::new(),
            own: Advert {
                state: if still_owns {
                    State::Owner
                } else {
                    State::Backup
                },
                share: if left.flows_epoch == 0 {
                    rank
                } else {
                    left.share
                },
                epoch: left.flows_epoch,
                flows_epoch: left.flows_epoch,
                claim: if left.owns { left.flows_epoch } else { 0 },
                ..Advert::default()
            },
            sent: None,
            polled_at: now,
            highest_epoch: left.flows_epoch,
            duties: Duties {
                lease: left,
                ..Duties::default()
            },
            leading: owner::Leading::default(),
            following: backup::Following::default(),
            is_answering: still_owns && left.answers,
            fresh_at: left.until,
            served_until: left.owns.then_some(left.until),
            woke_at: Duration::ZERO,
            was_unfit: false,
            leaving_since: None,
            takeover: None,
        }
    }

    pub fn configure(&mut self, members: &[IpAddr], interval: Duration) {
        (self.members, self.interval) = (members.into(), interval);
    }

    pub fn member(&self) -> IpAddr {
        self.me
    }

    /// Those whose heartbeats count, and who get this member's. One that is no longer listed stays
    /// for as long as it is heard, so that it can hand over, or for as long as the owner hears it forward.
    pub fn peers(&self) -> Vec<IpAddr> {
        let heard = self.live().map(|(address, _)| address);
        let forwarding = self.other_owner().map(|(_, owner)| &owner.shares_in_use);
        let forwarding = forwarding.into_iter().flat_map(BTreeMap::values).copied();
        let mut peers = self.members.clone();
        for address in heard.chain(forwarding) {
            if !peers.contains(&address) {
                peers.push(address);
            }
        }
        peers.retain(|member| *member != self.me);
        peers
    }

    /// Takes in an authentic heartbeat. True if it has news, and so calls for a poll.
    pub fn hear(&mut self, now: Duration, from: IpAddr, advert: Advert) -> bool {
        self.highest_epoch = self.highest_epoch.max(advert.epoch);
        let is_awaited = self.awaits_standby();
        let before = self.peers.remove(&from);
        let known_claim = before.as_ref().map_or(0, |peer| peer.advert.claim);
        let has_claimed = advert.claim != 0 && advert.claim != known_claim;
        if has_claimed && self.duties.announce.is_some() {
            // It may have given way already, but the network still sends the traffic there.
            self.leading.contested_at = Some(now);
        }
        let before = before.filter(|peer| peer.is_live);
        if before.is_none() {
            // It need not wait an interval to hear of this member.
            self.sent = None;
        }
        let met_at = before.as_ref().map_or(now, |peer| peer.met_at);
        let is_news = is_awaited || before.is_none_or(|peer| peer.advert != advert);
        let peer = Peer {
            advert,
            heard_at: now,
            is_live: true,
            met_at,
            was_excused: false,
        };
        self.peers.insert(from, peer);
        is_news
    }

    /// Decides, and gives the advert to send if one is due. Every heartbeat that came before `now`
    /// must have been heard first, and the [duties](Self::duties) be in force before it is sent.
    pub fn poll(&mut self, now: Duration, facts: &Facts) -> Option<Advert> {
        let has_slept = now > self.polled_at + 2 * self.interval;
        let is_fit_again = self.was_unfit && facts.priority > Priority::Unfit;
        self.note_silences(now, has_slept || is_fit_again);
        self.was_unfit = facts.priority == Priority::Unfit;
        let is_listed = self.members.contains(&self.me);
        self.own.priority = match self.own.state {
            _ if is_listed => facts.priority,
            State::Backup => Priority::Unfit,
            _ => facts.priority.min(Priority::Leaving),
        };
        let is_leaving = self.own.priority <= Priority::Leaving;
        self.leaving_since = is_leaving.then(|| self.leaving_since.unwrap_or(now));
        let lease = self.duties.lease;
        let lapsed_at = (!lease.is_permanent && now > lease.until).then_some(lease.until);
        if lease.forwards && lapsed_at.is_some_and(|at| has_slept || self.woke_at <= at) {
            self.woke_at = now;
        }

        if self.own.state == State::Owner {
            self.step_down_if_due(now, lapsed_at);
        } else if self.own.state == State::Yielding && lapsed_at.is_some() {
            self.own.state = State::Backup;
        }
        if self.own.state != State::Owner {
            self.follow(now, facts);
        }
        if self.own.state == State::Owner {
            self.lead(now, facts);
        }
        self.choose_share();
        self.own.has_news = self.served_until.is_some();
        let epoch = self.own.epoch;
        self.own.request.take_if(|request| request.epoch != epoch);
        self.own.interval_millis = self.interval.as_millis() as u32;

        let has_left = !is_listed && self.own.state == State::Backup;
        let is_due = self.sent.as_ref().is_none_or(|(advert, at)| {
            *advert != self.own || (now >= *at + self.interval && !has_left)
        });
        if is_due {
            self.sent = Some((self.own.clone(), now));
        }
        self.write_duties(now, facts);
        is_due.then(|| self.own.clone())
    }

    /// When to poll again at the latest.
    pub fn next_poll(&self) -> Duration {
        const LONGEST_SLEEP: Duration = Duration::from_millis(100);
        let beat = self.sent.as_ref().map(|(_, at)| *at + self.interval);
        let live = self.peers.values().filter(|peer| peer.is_live);
        let deadlines = live.map(Peer::dead_at).chain(beat);
        (deadlines.filter(|at| *at > self.polled_at))
            .fold(self.polled_at + LONGEST_SLEEP, Duration::min)
    }

    pub fn duties(&self) -> &Duties {
        &self.duties
    }

    pub fn advert(&self) -> &Advert {
        &self.own
    }

    /// What stopped this member, such as a paused virtual machine, may have stopped the others.
    fn note_silences(&mut self, now: Duration, was_deaf: bool) {
        self.polled_at = now;
        for peer in self.peers.values_mut().filter(|peer| peer.is_live) {
            if was_deaf && peer.heard_at < now && !peer.was_excused {
                (peer.heard_at, peer.was_excused) = (now, true);
            }
            peer.is_live = now < peer.dead_at();
            let has_forwarded = !peer.is_live && peer.advert.state != State::Backup;
            self.own.has_doubts |= has_forwarded && self.own.state == State::Owner;
        }
        (self.peers).retain(|address, peer| peer.is_live || self.members.contains(address));
    }

    fn live(&self) -> impl Iterator<Item = (IpAddr, &Advert)> + Clone {
        let live = self.peers.iter().filter(|(_, peer)| peer.is_live);
        live.map(|(address, peer)| (*address, &peer.advert))
    }

    /// The live peers that could own the addresses.
    fn eligible(&self) -> impl Iterator<Item = (IpAddr, &Advert)> + Clone {
        self.live().filter(|(address, advert)| {
            advert.priority > Priority::Unfit && self.members.contains(address)
        })
    }

    /// The peer with the best claim, among those that say that they own the addresses.
    fn other_owner(&self) -> Option<(IpAddr, &Advert)> {
        let owners = self
            .live()
            .filter(|(_, advert)| advert.state == State::Owner);
        owners.max_by_key(|(address, advert)| (advert.epoch, *address))
    }

    /// How far the owner has confirmed its stream, if this member's copy of the flows is current.
    fn confirmed_by(&self, owner: IpAddr, facts: &Facts) -> Option<Duration> {
        let stream = facts.streams.get(&owner)?;
        (stream.is_synced && stream.confirmed >= self.woke_at).then_some(stream.confirmed)
    }

    /// An owner whose lease has lapsed renews it only once it knows that the standby has not taken over.
    fn awaits_standby(&self) -> bool {
        let standby = self
            .own
            .standby
            .and_then(|standby| self.peers.get(&standby));
        self.duties.lease.until < self.woke_at
            && standby.filter(|peer| peer.is_live).is_some_and(|peer| {
                peer.heard_at < self.woke_at + BACKLOG || peer.advert.epoch > self.own.epoch
            })
    }

    fn write_duties(&mut self, now: Duration, facts: &Facts) {
        let (own, owns) = (&self.own, self.own.state == State::Owner);
        let follows = self.following.follows.filter(|_| !owns);
        let confirmed = follows.and_then(|owner| self.confirmed_by(owner, facts));
        let forwards = own.state != State::Backup || confirmed.is_some();
        let is_alone = owns
            && own.announced
            && self.leading.move_since.is_none()
            && (self.live()).all(|(_, advert)| advert.state == State::Backup && !advert.has_news);
        let before = self.duties.lease;
        let settled_at = if is_alone {
            before.settled_at
        } else {
            now + SETTLING
        };
        let beat_at = self.sent.as_ref().map_or(now, |(_, at)| *at);
        let flush = (self.leading.move_since).unwrap_or(self.following.flush.max(self.woke_at));
        let flush = (self.peers.values()).fold(flush, |flush, peer| flush.max(peer.met_at));
        let audit = Audit {
            since: settled_at,
            is_full: own.has_doubts,
        };
        self.duties = Duties {
            lease: Terms {
                forwards,
                answers: self.is_answering,
                owns,
                is_permanent: owns && own.standby.is_none(),
                until: if self.awaits_standby() {
                    before.until
                } else if forwards {
                    // It lapses an eighth of an interval before the standby takes over.
                    beat_at + MISSED * self.interval - self.interval / 8
                } else {
                    self.fresh_at
                },
                settled_at,
                took_over_at: self.leading.took_over_at.or(before.took_over_at),
                share: own.share,
                // The lease's length, and an interval for changes that are still on their way.
                port_hold: (MISSED + 1) * self.interval,
                flows_epoch: own.flows_epoch,
            },
            announce: (owns && own.hand_over.is_none()).then_some(own.epoch),
            route: match owns {
                true => Some(own.epoch),
                false => self.duties.route.filter(|_| self.is_answering),
            },
            pings: !owns
                && self.following.vacant_since.is_some()
                && own.priority > Priority::Leaving,
            replication: Replication {
                serves: owns,
                follows,
                contributes: self.served_until.is_some(),
                flush,
                forget: self.following.forget,
            },
            audit: (is_alone && now > settled_at && facts.audited < settled_at).then_some(audit),
        };
    }
}
