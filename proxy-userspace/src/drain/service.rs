//! The first two tests for one Service: not routed, and quiet.

use std::time::Duration;

use hyper::Uri;

use super::{Check, track::Track, work::Load};
use crate::model::{
    ServiceName,
    drain::{Reason, Wait},
    settings::DrainSettings,
};

pub(super) struct Service {
    /// When the drain learned of it, with this URL.
    pub since: Duration,
    pub url: Option<Uri>,
    /// One for each family; none without a URL.
    pub tracks: Vec<Track>,
}

impl Service {
    /// Makes tracks for `check`'s families. A family is never given up, since a lookup can lose
    /// half of its answer. Until one is known, a track with none stands in.
    pub fn follow(&mut self, now: Duration, check: &Check, first_row: u64, risk: f64) {
        if check.families.is_empty() && self.tracks.is_empty() {
            self.tracks.push(Track::new(now, None, first_row, risk));
        }
        for &family in &check.families {
            self.tracks.retain(|track| track.family.is_some());
            if self.tracks.iter().all(|track| track.family != Some(family)) {
                self.tracks
                    .push(Track::new(now, Some(family), first_row, risk));
            }
        }
    }

    /// When the test for routing ended, if it holds or is skipped.
    pub fn cleared_at(&self) -> Option<Duration> {
        let mut tracks = self.tracks.iter();
        tracks.try_fold(self.since, |latest, track| {
            Some(latest.max(track.cleared_at?))
        })
    }

    /// Whether it is cleared and quiet, or else given up, going by a scan begun at `load.at`.
    pub fn lets_go(&self, load: &Load, settings: &DrainSettings) -> bool {
        let settled = |track: &Track| {
            track.cleared_at.is_some() || track.is_hopeless(load.at, settings.give_up_after)
        };
        self.tracks.iter().all(settled) && self.quiet_left(load, settings).is_zero()
    }

    /// How much longer no new flow may come.
    fn quiet_left(&self, load: &Load, settings: &DrainSettings) -> Duration {
        let arrival = load.arrival.unwrap_or_default().max(self.since);
        let cleared = self
            .tracks
            .iter()
            .filter_map(|track| track.cleared_at)
            .max();
        let after_routing = cleared.map(|at| at.saturating_add(settings.quiet_period));
        let after_arrival = arrival.saturating_add(match self.cleared_at() {
            Some(_) => settings.quiet_period,
            None => settings.give_up_after,
        });
        after_arrival
            .max(after_routing.unwrap_or_default())
            .saturating_sub(load.at)
    }

    /// The families that are not cleared.
    pub fn unproven(&self, name: &ServiceName) -> impl Iterator<Item = Wait> {
        let open = self
            .tracks
            .iter()
            .filter(|track| track.cleared_at.is_none());
        open.map(move |track| {
            let (reason, detail) = track.explain();
            Wait {
                service: Some(name.clone()),
                family: track.family,
                reason,
                detail,
            }
        })
    }

    /// What the test for quiet waits for. Before routing is settled, only real arrivals count.
    pub fn unquiet(&self, load: &Load, settings: &DrainSettings) -> Option<(Reason, String)> {
        let left = self.quiet_left(load, settings).as_secs_f64();
        let detail = match (self.cleared_at(), load.arrival) {
            _ if left == 0.0 => return None,
            (Some(_), _) => format!("{left:.1} s of the quiet period are left"),
            (None, Some(arrival)) if !arrival.is_zero() => {
                let ago = load.at.saturating_sub(arrival).as_secs_f64();
                format!("a new flow came {ago:.1} s ago")
            }
            (None, _) => return None,
        };
        Some((Reason::Arrivals, detail))
    }
}
