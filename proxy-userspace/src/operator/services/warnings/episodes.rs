//! From counts that change all the time to verdicts that seldom do.

use std::time::{Duration, Instant};

use crate::{model::symptoms::Attempts, operator::api::Condition};

/// How long failures must have stopped, at first. Each relapse doubles it, up to five times.
const TARGET_CALM: Duration = Duration::from_secs(30);
const CLIENTS_CALM: Duration = Duration::from_secs(60);
const MOST_DOUBLINGS: u32 = 5;
/// A failure within this time of the last is a relapse.
const RELAPSE: Duration = Duration::from_secs(3600);
/// How long a target's failure stands if nothing shows that it works again.
const FORGOTTEN: Duration = Duration::from_secs(24 * 3600);
/// The share of recent connections that must have failed, and how soon they cease to be recent.
const FAILING_SHARE: f64 = 0.1;
const HALF_LIFE: Duration = Duration::from_secs(30);
/// How long one kind of failure must be absent, at first, for the other to replace it.
const SUPERSEDED: Duration = Duration::from_secs(120);
const MOST_NAMED: usize = 3;

/// A run of failures. One that keeps coming back is held for longer, as with BGP's flap damping.
#[derive(Default)]
struct Episode {
    is_open: bool,
    last: Option<Instant>,
    relapses: u32,
}

impl Episode {
    fn note(&mut self, now: Instant) {
        if !self.is_open {
            self.relapses = match self.last.is_some_and(|last| now - last < RELAPSE) {
                true => (self.relapses + 1).min(MOST_DOUBLINGS),
                false => 0,
            };
        }
        (self.is_open, self.last) = (true, Some(now));
    }

    fn damped(&self, calm: Duration) -> Duration {
        calm * (1 << self.relapses)
    }

    fn end_after(&mut self, calm: Duration, now: Instant) {
        self.is_open &= self.last.is_some_and(|last| now - last < calm);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Refused,
    NoAnswer,
}

#[derive(Default)]
pub struct TargetHealth {
    episode: Episode,
    /// The episode's kind, and when that was last seen.
    failure: Option<(Failure, Instant)>,
    /// Since the episode's last failure.
    has_answered: bool,
    /// Recent connections, as of `weighed`.
    failed: f64,
    answered: f64,
    weighed: Option<Instant>,
}

impl TargetHealth {
    /// Takes what each proxy has counted since the last call.
    pub fn observe(&mut self, growths: &[Attempts], now: Instant) {
        let sum = |count: fn(&Attempts) -> u64| growths.iter().map(count).sum::<u64>();
        let (refused, unanswered) = (sum(|one| one.refused), sum(|one| one.unanswered));
        let failed = refused + unanswered;
        let answered = sum(|one| one.settled).saturating_sub(failed);
        let elapsed = now - self.weighed.replace(now).unwrap_or(now);
        let weight = 0.5_f64.powf(elapsed.div_duration_f64(HALF_LIFE));
        self.failed = self.failed * weight + failed as f64;
        self.answered = self.answered * weight + answered as f64;

        if failed == 0 || self.failed < (self.failed + self.answered) * FAILING_SHARE {
            self.has_answered |= answered > 0;
        } else if refused >= unanswered {
            self.fail(Failure::Refused, now);
        } else {
            self.fail(Failure::NoAnswer, now);
        }
        let calm = match self.has_answered {
            true => self.episode.damped(TARGET_CALM),
            false => FORGOTTEN,
        };
        self.episode.end_after(calm, now);
        self.failure.take_if(|_| !self.episode.is_open);
    }

    pub fn fail(&mut self, failure: Failure, now: Instant) {
        let absence = self.episode.damped(SUPERSEDED);
        let gives_way = |(old, seen): (Failure, Instant)| old == failure || now - seen > absence;
        if self.failure.is_none_or(gives_way) {
            self.failure = Some((failure, now));
        }
        self.has_answered = false;
        self.episode.note(now);
    }

    pub fn failure(&self) -> Option<Failure> {
        self.failure.map(|(failure, _)| failure)
    }
}

/// Of clients outside `allowFrom`, or of a policy's flows to what its group forbids.
#[derive(Default)]
pub struct Refusals {
    episode: Episode,
    /// The episode's first few, so that the condition is not written for each further one.
    named: Vec<String>,
    inherited: Option<Condition>,
}

pub enum Verdict<'a> {
    Named(&'a [String]),
    /// As the last leader has worded it.
    Inherited(&'a Condition),
}

impl Refusals {
    pub fn resume(&mut self, condition: &Condition, now: Instant) {
        self.inherited = Some(condition.clone());
        self.episode.note(now);
    }

    pub fn note(&mut self, mut names: impl Iterator<Item = String>, now: Instant) {
        self.episode.note(now);
        while self.named.len() < MOST_NAMED
            && let Some(name) = names.find(|name| !self.named.contains(name))
        {
            self.named.push(name);
        }
    }

    pub fn settle(&mut self, now: Instant) {
        let calm = self.episode.damped(CLIENTS_CALM);
        self.episode.end_after(calm, now);
        if !self.episode.is_open {
            (self.named, self.inherited) = (Vec::new(), None);
        }
    }

    pub fn verdict(&self) -> Option<Verdict<'_>> {
        let has_all = |old: &&Condition| self.named.iter().all(|name| old.message.contains(name));
        let inherited = self.inherited.as_ref().filter(has_all);
        let verdict = inherited.map_or(Verdict::Named(&self.named), Verdict::Inherited);
        self.episode.is_open.then_some(verdict)
    }
}
