//! Does a node still route a Service here? A balancer picks at random, so one answer from another
//! Pod proves nothing.
//!
//! A [`Tracker`] counts the *streak* of consecutive probes that other Pods have answered, for one
//! Service and family from one node. The Service is *cleared* when the streak reaches its
//! `threshold`, with a successor in it. `schedule` shares the probe rate among the trackers.

pub mod schedule;
mod streak;
pub mod threshold;

use std::time::Duration;

use hyper::Uri;
use streak::{Pending, Search, Streak};

use super::{Answer, ProbeId};
use crate::model::Family;

/// The most probes of one streak that are under way at once.
const WINDOW: usize = 32;
/// After so many results with no successor among them, there is taken to be none.
const SEARCH: u32 = 20;
/// The most probes that check a marker, so that its cost does not grow with the backends.
const CANARY_LENGTH: usize = 1000;
/// The pause after a witness has declined a probe.
const BACK_OFF: Duration = Duration::from_millis(100);

pub struct Tracker {
    pub family: Option<Family>,
    /// The witness that sends its probes, unless this Pod does.
    pub via: Option<Uri>,
    /// When that witness declined the last probe that it was asked for.
    pub declined_at: Option<Duration>,
    /// Numbers the streaks. Each must be longer than the last.
    pub number: u64,
    /// Since when the streak has been long enough, with a successor in it.
    pub cleared_at: Option<Duration>,
    /// The probe that it last sent, which gives its place in the queue.
    pub turn: u64,
    /// Probes that it may send to keep a cleared streak recent.
    pub credit: f64,
    risk: f64,
    pub streak: Streak,
    /// What broke the last streak, when, and how long that streak was.
    pub broken: Option<(Answer, Duration, usize)>,
    search: Search,
}

impl Tracker {
    pub fn new(now: Duration, number: u64, risk: f64) -> Self {
        Self {
            family: None,
            via: None,
            declined_at: None,
            number,
            cleared_at: None,
            turn: 0,
            credit: 0.0,
            risk,
            streak: Streak {
                needed: threshold::streak_length(risk, number, 0),
                ..Streak::default()
            },
            broken: None,
            search: Search {
                since: now,
                ..Search::default()
            },
        }
    }

    pub fn sent_by(self, family: Option<Family>, via: Option<Uri>) -> Self {
        Self {
            family,
            via,
            ..self
        }
    }

    pub fn is_for(&self, family: Option<Family>, via: Option<&Uri>) -> bool {
        self.family == family && self.via.as_ref() == via
    }

    /// Forgets all that it has seen.
    pub fn restart(&mut self, now: Duration) {
        *self = Self::new(now, self.number + 1, self.risk).sent_by(self.family, self.via.take());
    }

    pub fn send(&mut self, now: Duration, id: ProbeId) {
        self.turn = id.0;
        self.credit = (self.credit - 1.0).max(0.0);
        self.streak.pending.push_back(Pending {
            id,
            sent: now,
            answer: None,
        });
    }

    /// Takes a probe's result. One from an earlier streak says nothing about this one.
    pub fn record(&mut self, now: Duration, id: ProbeId, answer: Answer) {
        let Some(pending) = self
            .streak
            .pending
            .iter_mut()
            .find(|pending| pending.id == id)
        else {
            return;
        };
        self.search.note(now, &answer);
        self.declined_at = None;
        if let Answer::Elsewhere { pod, draining } = answer {
            pending.answer = Some((pod, draining));
            self.streak.advance();
        } else {
            self.broken = Some((answer, now, self.streak.length));
            self.number += 1;
            self.streak = Streak::default();
        }
        self.judge(now);
    }

    /// Drops a probe that was never sent. It cannot have been on its way here, so the streak stands.
    pub fn decline(&mut self, now: Duration, id: ProbeId) {
        self.streak.pending.retain(|pending| pending.id != id);
        self.streak.advance();
        self.search.lost = true;
        self.declined_at = Some(now);
        self.judge(now);
    }

    fn judge(&mut self, now: Duration) {
        let was_cleared = self.cleared_at.is_some();
        self.streak.needed =
            threshold::streak_length(self.risk, self.number, self.streak.pods.len());
        // When the others all drain too, routing comes back here as they leave.
        if !self.streak.has_successor() {
            self.cleared_at = None;
        } else if self.streak.length >= self.streak.needed {
            self.cleared_at.get_or_insert(now);
        }
        if was_cleared {
            self.search.since = now;
        }
    }

    pub fn is_backing_off(&self, now: Duration) -> bool {
        self.declined_at.is_some_and(|at| now < at + BACK_OFF)
    }

    /// Whether it was this Pod's answer that broke the last streak.
    pub fn answers_here(&self) -> bool {
        matches!(self.broken, Some((Answer::Here, ..)))
    }

    pub fn needed(&self) -> usize {
        self.streak.needed
    }

    /// Whether the streak has its length, with or without a successor.
    pub fn is_full(&self) -> bool {
        self.streak.length >= self.streak.needed
    }

    /// Whether it has checked a marker: its first streak is broken, or long enough.
    pub fn has_checked(&self) -> bool {
        self.broken.is_some() || self.is_full() || self.streak.length >= CANARY_LENGTH
    }

    /// Whether it has yet to get an answer, or its URL may hang.
    pub fn may_hang(&self) -> bool {
        self.streak.length == 0 && !self.answers_here()
    }

    /// How many more probes it sends now, to lengthen the streak by `more`. The window opens with
    /// the streak, so a URL that hangs holds one connection.
    pub fn room_for(&self, more: usize) -> usize {
        let window = (self.streak.length + 1).min(WINDOW);
        more.min(window).saturating_sub(self.streak.pending.len())
    }

    pub fn under_way(&self) -> usize {
        self.streak.pending.len()
    }

    pub fn missing(&self) -> usize {
        self.streak.needed.saturating_sub(self.streak.length)
    }

    /// When the last streak broke, and its length.
    pub fn last_break(&self) -> Option<(Duration, usize)> {
        self.broken.as_ref().map(|&(_, at, length)| (at, length))
    }

    /// How many probes of the streak were sent at `time` or later.
    pub fn answered_since(&self, time: Duration) -> usize {
        self.streak.sent.len() - self.streak.sent.partition_point(|&sent| sent < time)
    }

    pub fn forget_before(&mut self, time: Duration) {
        let old = self.streak.sent.len() - self.answered_since(time);
        self.streak.sent.drain(..old);
    }

    pub fn successor_answers(&self) -> bool {
        self.cleared_at.is_some()
            || (self.search.successor.is_some() && self.search.results < SEARCH)
    }

    /// Whether the Service works, and has only draining proxies behind it. The status says so
    /// only later, once the streak [is full](Self::is_full).
    pub fn has_only_draining_backends(&self) -> bool {
        !self.successor_answers() && self.search.answered
    }

    /// Whether it has looked for a successor for `give_up_after`, and in earnest, and found none.
    pub fn has_given_up(&self, now: Duration, give_up_after: Duration) -> bool {
        self.cleared_at.is_none()
            && now.saturating_sub(self.search.since) >= give_up_after
            && (self.search.lost || self.search.results >= SEARCH)
    }
}
