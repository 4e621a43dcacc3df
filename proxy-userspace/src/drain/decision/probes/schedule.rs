//! Decides which trackers send a probe now, within a rate limit that all share.
//!
//! A streak is built at full speed. Routing can come back, so the exit needs a *final streak* of
//! recent probes. A complete streak is therefore refreshed slowly, and only the end of the final one
//! is left to send when everything else holds.

use std::{collections::HashMap, time::Duration};

use hyper::Uri;

use super::{SEARCH, Tracker};
use crate::{
    drain::decision::{Probe, ProbeId, nodes::CALL_TIME},
    model::{Family, ServiceName},
};

/// Probes a second over all Services, and how many may be saved up.
pub const RATE: f64 = 1000.0;
pub const BURST: f64 = 50.0;
/// Probes under way at once. Trackers that may be hanging get only half.
pub const SLOTS: usize = 256;
/// Probes a second over all complete streaks.
pub const REFRESH_RATE: f64 = 250.0;
/// The probes of the final streaks that are sent after everything else holds, over all trackers.
const FINAL: f64 = 400.0;
/// The rest of a final streak was sent at most this long before then.
pub const MAX_AGE: Duration = Duration::from_secs(10);

/// A tracker, with what is needed to probe for it.
pub type Candidate<'a> = (&'a ServiceName, &'a Uri, &'a mut Tracker);

#[derive(Default)]
pub struct ProbeScheduler {
    /// Probes sent so far.
    pub sent: u64,
    tokens: f64,
    polled_at: Duration,
    under_way: HashMap<ProbeId, InFlight>,
}

pub struct InFlight {
    pub service: ServiceName,
    pub family: Option<Family>,
    pub via: Option<Uri>,
    may_hang: bool,
}

/// What is asked of the final streaks.
#[derive(Clone, Copy)]
pub struct FinalStreaks {
    /// The part of each streak that is sent after everything else holds.
    final_part: f64,
}

impl FinalStreaks {
    pub fn of<'a>(trackers: impl Iterator<Item = &'a Tracker>) -> Self {
        let cleared = trackers.filter(|tracker| tracker.cleared_at.is_some());
        let total: usize = cleared.map(Tracker::needed).sum();
        Self {
            final_part: (FINAL / total.max(1) as f64).min(1.0),
        }
    }

    /// The probes that a final streak lacks, when everything else has held from `closing` on.
    pub fn missing(self, tracker: &Tracker, closing: Duration) -> usize {
        let last = (tracker.needed() as f64 * self.final_part).ceil() as usize;
        let recent = tracker.answered_since(closing.saturating_sub(MAX_AGE));
        (tracker.needed().saturating_sub(recent))
            .max(last.saturating_sub(tracker.answered_since(closing)))
    }
}

impl ProbeScheduler {
    /// Frees the slot of a probe that has ended.
    pub fn complete(&mut self, id: ProbeId) -> Option<InFlight> {
        self.under_way.remove(&id)
    }

    /// The probes to send now. `give_up_after` is `giveUpAfter`.
    pub fn poll(
        &mut self,
        now: Duration,
        mut candidates: Vec<Candidate<'_>>,
        closing: Option<Duration>,
        give_up_after: Duration,
    ) -> Vec<Probe> {
        let passed = now.saturating_sub(self.polled_at).as_secs_f64();
        self.polled_at = now;
        self.tokens = (self.tokens + passed * RATE).min(BURST);

        let final_streaks = FinalStreaks::of(candidates.iter().map(|candidate| &*candidate.2));
        let complete = |tracker: &Tracker| tracker.cleared_at.is_some() || tracker.is_full();
        let refreshing = candidates.iter().filter(|candidate| complete(candidate.2));
        let demand: f64 = refreshing.map(|candidate| refresh_rate(candidate.2)).sum();
        let granted = passed * (REFRESH_RATE / demand.max(1.0)).min(1.0);
        let rest = rest(candidates.len(), give_up_after);

        let mut queue = Vec::new();
        for candidate in &mut candidates {
            let tracker = &mut *candidate.2;
            tracker.forget_before(closing.unwrap_or(now).saturating_sub(MAX_AGE));
            let more = match closing {
                _ if tracker.is_backing_off(now) => 0,
                Some(closing) if tracker.cleared_at.is_some() => {
                    final_streaks.missing(tracker, closing)
                }
                _ if complete(tracker) => {
                    tracker.credit = (tracker.credit + granted * refresh_rate(tracker)).min(BURST);
                    tracker.under_way() + tracker.credit as usize
                }
                _ if is_resting(tracker, now, rest) => 0,
                _ => tracker.missing(),
            };
            if let wanted @ 1.. = tracker.room_for(more) {
                queue.push((candidate, wanted));
            }
        }
        // Whoever has waited longest goes first, and nobody gets two before all have had one.
        queue.sort_by_key(|(candidate, _)| candidate.2.turn);

        let time_limit = (give_up_after / 2).clamp(Duration::from_secs(1), Duration::from_secs(2));
        let mut hanging_slots = self.under_way.values().filter(|sent| sent.may_hang).count();
        let mut probes = Vec::new();
        while !queue.is_empty() {
            queue.retain_mut(|((service, url, tracker), wanted)| {
                let may_hang = tracker.may_hang();
                let no_slot =
                    self.under_way.len() >= SLOTS || (may_hang && hanging_slots >= SLOTS / 2);
                if no_slot || self.tokens < 1.0 {
                    return false;
                }
                self.tokens -= 1.0;
                self.sent += 1;
                hanging_slots += usize::from(may_hang);
                let (id, family) = (ProbeId(self.sent), tracker.family);
                tracker.send(now, id);
                let (service, via) = (service.clone(), tracker.via.clone());
                self.under_way.insert(
                    id,
                    InFlight {
                        service: service.clone(),
                        via: via.clone(),
                        family,
                        may_hang,
                    },
                );
                probes.push(Probe {
                    id,
                    url: url.clone(),
                    family,
                    time_limit: if via.is_some() { CALL_TIME } else { time_limit },
                    service,
                    via,
                });
                *wanted -= 1;
                *wanted > 0
            });
        }
        probes
    }
}

/// The probes a second that renew a streak within [`MAX_AGE`], with a margin. Fewer would do for the
/// final streak, but could overlook routing that comes back and leaves again, and then the quiet
/// period would not cover the other nodes.
fn refresh_rate(tracker: &Tracker) -> f64 {
    1.1 * tracker.needed() as f64 / MAX_AGE.as_secs_f64()
}

/// The pause after a broken streak: longer with many trackers, but short enough to search for a
/// successor twice over within `give_up_after`.
fn rest(trackers: usize, give_up_after: Duration) -> Duration {
    let by_trackers = Duration::from_millis((trackers as u64 * 10).max(200));
    by_trackers.min(give_up_after / (2 * SEARCH))
}

/// A long streak was costly, so up to a second more passes before the next.
fn is_resting(tracker: &Tracker, now: Duration, rest: Duration) -> bool {
    tracker.last_break().is_some_and(|(at, length)| {
        let for_length = (rest / 40 * length.min(200) as u32).min(Duration::from_secs(1));
        now < at + rest + for_length
    })
}
