//! The evidence on one Service in one family from one node: a row of probes that other Pods
//! answered.

mod row;

use std::time::Duration;

use hyper::Uri;
use row::{Pending, Row, Search};

use super::{Answer, ProbeId, bound};
use crate::model::{Family, drain::Reason};

/// The most probes of one row that are under way at once.
const WINDOW: usize = 32;
/// After so many results with no successor among them, there is taken to be none.
pub(super) const SEARCH: u32 = 20;
/// The most probes that check a marker, so that its cost does not grow with the backends.
const CHECK_LENGTH: usize = 1000;
/// The pause after a witness has declined a probe.
const BACK_OFF: Duration = Duration::from_millis(100);

pub(super) struct Track {
    pub family: Option<Family>,
    /// The witness that sends its probes, unless this Pod does.
    pub via: Option<Uri>,
    /// When that witness declined the last probe that it was asked for.
    declined_at: Option<Duration>,
    /// Numbers the rows. A broken row's successor must be longer.
    pub number: u64,
    /// Since when the row has been long enough, with a successor in it.
    pub cleared_at: Option<Duration>,
    /// The probe that it last sent, which gives its place in the queue.
    pub turn: u64,
    /// Probes that it may send to keep a cleared row recent.
    pub credit: f64,
    risk: f64,
    row: Row,
    /// What broke the last row, when, and how long that row was.
    broken: Option<(Answer, Duration, usize)>,
    search: Search,
}

impl Track {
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
            row: Row {
                needed: bound::row_length(risk, number, 0),
                ..Row::default()
            },
            broken: None,
            search: Search {
                since: now,
                ..Search::default()
            },
        }
    }

    pub fn aimed(self, family: Option<Family>, via: Option<Uri>) -> Self {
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
        *self = Self::new(now, self.number + 1, self.risk).aimed(self.family, self.via.take());
    }

    pub fn send(&mut self, now: Duration, id: ProbeId) {
        self.turn = id.0;
        self.credit = (self.credit - 1.0).max(0.0);
        self.row.pending.push_back(Pending {
            id,
            sent: now,
            answer: None,
        });
    }

    /// Takes a probe's result. One from an earlier row says nothing about this one.
    pub fn record(&mut self, now: Duration, id: ProbeId, answer: Answer) {
        let Some(pending) = self.row.pending.iter_mut().find(|p| p.id == id) else {
            return;
        };
        self.search.note(now, &answer);
        self.declined_at = None;
        if let Answer::Elsewhere { pod, draining } = answer {
            pending.answer = Some((pod, draining));
            self.row.advance();
        } else {
            self.broken = Some((answer, now, self.row.length));
            self.number += 1;
            self.row = Row::default();
        }
        self.judge(now);
    }

    /// Drops a probe that was never sent. It cannot have been on its way here, so the row stands.
    pub fn decline(&mut self, now: Duration, id: ProbeId) {
        self.row.pending.retain(|pending| pending.id != id);
        self.row.advance();
        self.search.lost = true;
        self.declined_at = Some(now);
        self.judge(now);
    }

    fn judge(&mut self, now: Duration) {
        let was_cleared = self.cleared_at.is_some();
        self.row.needed = bound::row_length(self.risk, self.number, self.row.pods.len());
        // When the others all drain too, routing comes back here as they leave.
        if !self.row.has_successor() {
            self.cleared_at = None;
        } else if self.row.length >= self.row.needed {
            self.cleared_at.get_or_insert(now);
        }
        if was_cleared {
            self.search.since = now;
        }
    }

    pub fn is_backing_off(&self, now: Duration) -> bool {
        self.declined_at.is_some_and(|at| now < at + BACK_OFF)
    }

    /// Whether it was this Pod's answer that broke the last row.
    pub fn answers_here(&self) -> bool {
        matches!(self.broken, Some((Answer::Here, ..)))
    }

    pub fn needed(&self) -> usize {
        self.row.needed
    }

    /// Whether the row has its length, with or without a successor.
    pub fn is_full(&self) -> bool {
        self.row.length >= self.row.needed
    }

    /// Whether it has checked a marker: its first row is broken, or long enough.
    pub fn has_checked(&self) -> bool {
        self.broken.is_some() || self.is_full() || self.row.length >= CHECK_LENGTH
    }

    /// Whether it has yet to get an answer, or its URL may hang.
    pub fn is_doubtful(&self) -> bool {
        self.row.length == 0 && !self.answers_here()
    }

    /// How many more probes it sends now, to lengthen the row by `more`. The window opens with
    /// the row, so a URL that hangs holds one connection.
    pub fn room_for(&self, more: usize) -> usize {
        let window = (self.row.length + 1).min(WINDOW);
        more.min(window).saturating_sub(self.row.pending.len())
    }

    pub fn under_way(&self) -> usize {
        self.row.pending.len()
    }

    pub fn missing(&self) -> usize {
        self.row.needed.saturating_sub(self.row.length)
    }

    /// When the last row broke, and its length.
    pub fn last_break(&self) -> Option<(Duration, usize)> {
        self.broken.as_ref().map(|&(_, at, length)| (at, length))
    }

    /// How many probes of the row were sent at `time` or later.
    pub fn answered_since(&self, time: Duration) -> usize {
        self.row.sent.len() - self.row.sent.partition_point(|&sent| sent < time)
    }

    pub fn forget_before(&mut self, time: Duration) {
        let old = self.row.sent.len() - self.answered_since(time);
        self.row.sent.drain(..old);
    }

    pub fn successor_answers(&self) -> bool {
        self.cleared_at.is_some()
            || (self.search.successor.is_some() && self.search.results < SEARCH)
    }

    /// Whether the Service works, and has only draining proxies behind it.
    pub fn is_stranded(&self) -> bool {
        !self.successor_answers() && self.search.answered
    }

    /// Whether it has looked for a successor for `patience`, and in earnest, and found none.
    pub fn is_hopeless(&self, now: Duration, patience: Duration) -> bool {
        self.cleared_at.is_none()
            && now.saturating_sub(self.search.since) >= patience
            && (self.search.lost || self.search.results >= SEARCH)
    }

    /// Why it is not cleared.
    pub fn explain(&self) -> (Reason, String) {
        let Row { length, needed, .. } = self.row;
        let cause = self.broken.as_ref().map(|(answer, ..)| answer);
        let detail = match cause {
            _ if self.is_full() => "only draining proxies answer".into(),
            _ if self.declined_at.is_some() => {
                return (Reason::Unknown, "its witness is at its rate limit".into());
            }
            Some(Answer::Lost(cause)) => {
                return (
                    Reason::Unknown,
                    format!("a probe brought no evidence: {cause}"),
                );
            }
            None if length == 0 => return (Reason::Unknown, "no probe has come back yet".into()),
            Some(_) if !self.successor_answers() => {
                "this Pod answers, and no successor does".into()
            }
            Some(_) => format!("this Pod answered; others have since, {length} of {needed} times"),
            None => format!("other Pods have answered {length} of {needed} times"),
        };
        (Reason::Routed, detail)
    }
}
