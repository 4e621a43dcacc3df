//! Decides which tracks send a probe now.
//!
//! A row is built at full speed. Once it is complete a trickle keeps it recent, so that only the
//! end of the fresh row is left to send when everything else holds.

use std::{collections::HashMap, time::Duration};

use hyper::Uri;

use super::{
    Probe, ProbeId,
    nodes::CALL_TIME,
    track::{SEARCH, Track},
};
use crate::model::{Family, ServiceName};

/// Probes a second over all Services, and how many may be saved up.
pub(super) const RATE: f64 = 1000.0;
pub(super) const SAVED: f64 = 50.0;
/// Probes under way at once. Tracks that may be hanging get only half.
pub(super) const SLOTS: usize = 256;
/// Probes a second over all complete rows.
pub(super) const TRICKLE: f64 = 250.0;
/// The probes of the fresh rows that are sent after everything else holds, over all tracks.
const FINAL: f64 = 400.0;
/// The rest of a fresh row was sent at most this long before then.
pub(super) const LEAD: Duration = Duration::from_secs(10);

/// A track, with what is needed to probe for it.
pub(super) type Lane<'a> = (&'a ServiceName, &'a Uri, &'a mut Track);

#[derive(Default)]
pub(super) struct Pacer {
    /// Probes sent so far.
    pub sent: u64,
    tokens: f64,
    polled_at: Duration,
    under_way: HashMap<ProbeId, Ticket>,
}

pub(super) struct Ticket {
    pub service: ServiceName,
    pub family: Option<Family>,
    pub via: Option<Uri>,
    doubtful: bool,
}

/// What is asked of the fresh rows.
#[derive(Clone, Copy)]
pub(super) struct Freshness {
    /// The part of each row that is sent after everything else holds.
    final_part: f64,
}

impl Freshness {
    pub fn of<'a>(tracks: impl Iterator<Item = &'a Track>) -> Self {
        let cleared = tracks.filter(|track| track.cleared_at.is_some());
        let total: usize = cleared.map(Track::needed).sum();
        Self {
            final_part: (FINAL / total.max(1) as f64).min(1.0),
        }
    }

    /// The probes that a fresh row lacks, when everything else has held from `closing` on.
    pub fn missing(self, track: &Track, closing: Duration) -> usize {
        let last = (track.needed() as f64 * self.final_part).ceil() as usize;
        let recent = track.answered_since(closing.saturating_sub(LEAD));
        (track.needed().saturating_sub(recent))
            .max(last.saturating_sub(track.answered_since(closing)))
    }
}

impl Pacer {
    /// Frees the slot of a probe that has ended.
    pub fn settle(&mut self, id: ProbeId) -> Option<Ticket> {
        self.under_way.remove(&id)
    }

    /// The probes to send now. `patience` is `giveUpAfter`.
    pub fn poll(
        &mut self,
        now: Duration,
        mut lanes: Vec<Lane<'_>>,
        closing: Option<Duration>,
        patience: Duration,
    ) -> Vec<Probe> {
        let passed = now.saturating_sub(self.polled_at).as_secs_f64();
        self.polled_at = now;
        self.tokens = (self.tokens + passed * RATE).min(SAVED);

        let freshness = Freshness::of(lanes.iter().map(|lane| &*lane.2));
        let complete = |track: &Track| track.cleared_at.is_some() || track.is_full();
        let trickling = lanes.iter().filter(|lane| complete(lane.2));
        let demand: f64 = trickling.map(|lane| upkeep(lane.2)).sum();
        let granted = passed * (TRICKLE / demand.max(1.0)).min(1.0);
        let rest = rest(lanes.len(), patience);

        let mut queue = Vec::new();
        for lane in &mut lanes {
            let track = &mut *lane.2;
            track.forget_before(closing.unwrap_or(now).saturating_sub(LEAD));
            let more = match closing {
                _ if track.is_backing_off(now) => 0,
                Some(closing) if track.cleared_at.is_some() => freshness.missing(track, closing),
                _ if complete(track) => {
                    track.credit = (track.credit + granted * upkeep(track)).min(SAVED);
                    track.under_way() + track.credit as usize
                }
                _ if is_resting(track, now, rest) => 0,
                _ => track.missing(),
            };
            if let wanted @ 1.. = track.room_for(more) {
                queue.push((lane, wanted));
            }
        }
        // Whoever has waited longest goes first, and nobody gets two before all have had one.
        queue.sort_by_key(|(lane, _)| lane.2.turn);

        let time_limit = (patience / 2).clamp(Duration::from_secs(1), Duration::from_secs(2));
        let mut doubtful_slots = self.under_way.values().filter(|t| t.doubtful).count();
        let mut probes = Vec::new();
        while !queue.is_empty() {
            queue.retain_mut(|((service, url, track), wanted)| {
                let doubtful = track.is_doubtful();
                let no_slot =
                    self.under_way.len() >= SLOTS || (doubtful && doubtful_slots >= SLOTS / 2);
                if no_slot || self.tokens < 1.0 {
                    return false;
                }
                self.tokens -= 1.0;
                self.sent += 1;
                doubtful_slots += usize::from(doubtful);
                let (id, family) = (ProbeId(self.sent), track.family);
                track.send(now, id);
                let (service, via) = (service.clone(), track.via.clone());
                self.under_way.insert(
                    id,
                    Ticket {
                        service: service.clone(),
                        via: via.clone(),
                        family,
                        doubtful,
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

/// The probes a second that renew a row within [`LEAD`], with a margin. Fewer would do for the
/// fresh row, but could overlook routing that comes back and leaves again, and then the quiet
/// period would not cover the other nodes.
fn upkeep(track: &Track) -> f64 {
    1.1 * track.needed() as f64 / LEAD.as_secs_f64()
}

/// The pause after a broken row: longer with many tracks, but short enough to search for a
/// successor twice over within `patience`.
fn rest(tracks: usize, patience: Duration) -> Duration {
    let by_tracks = Duration::from_millis((tracks as u64 * 10).max(200));
    by_tracks.min(patience / (2 * SEARCH))
}

/// A long row was costly, so up to a second more passes before the next.
fn is_resting(track: &Track, now: Duration, rest: Duration) -> bool {
    track.last_break().is_some_and(|(at, length)| {
        let for_length = (rest / 40 * length.min(200) as u32).min(Duration::from_secs(1));
        now < at + rest + for_length
    })
}
