//! The first two tests for one Service: not routed, and quiet.

use std::{sync::Arc, time::Duration};

use hyper::Uri;

use super::{
    Check,
    nodes::{Cover, Nodes},
    track::Track,
    work::Load,
};
use crate::model::{drain::Reason, settings::DrainSettings};

/// The quiet period once every node is confirmed. It covers the packets that are on their way.
const LAST_PACKETS: Duration = Duration::from_secs(1);

pub(super) struct Service {
    /// When the drain learned of it, with this URL.
    since: Duration,
    /// With every family that the URL has had.
    pub check: Option<Check>,
    /// One for each family, from this Pod and from each of `witnesses`; none without a URL.
    tracks: Vec<Track>,
    witnesses: Arc<[Uri]>,
    pub cover: Cover,
    cover_since: Duration,
    /// Since when the marker has stood in for this Pod's own probes.
    vouched_at: Option<Duration>,
    /// Its own probes go on all the same, for one row, to check the marker for all Services.
    is_sentinel: bool,
}

/// What the tests go by, besides the Service itself.
#[derive(Clone, Copy)]
pub(super) struct Scene<'a> {
    pub settings: &'a DrainSettings,
    pub nodes: &'a Nodes,
}

impl Service {
    pub fn new(now: Duration, url: Option<Uri>) -> Self {
        Self {
            since: now,
            check: url.map(Check::unresolved),
            tracks: Vec::new(),
            witnesses: Arc::default(),
            cover: Cover::None,
            cover_since: now,
            vouched_at: None,
            is_sentinel: false,
        }
    }

    /// Makes tracks for `check`'s families. A family is never given up, since a lookup can lose
    /// half of its answer. Until one is known, a track with none stands in.
    pub fn follow(&mut self, check: &Check, witnesses: &Arc<[Uri]>, blank: impl Fn() -> Track) {
        let Some(Check { families, .. }) = &mut self.check else {
            return;
        };
        let known = check.families.iter().all(|it| families.contains(it));
        if known && !self.tracks.is_empty() && self.witnesses == *witnesses {
            return;
        }
        families.extend(&check.families);
        families.sort();
        families.dedup();
        self.witnesses = witnesses.clone();

        let stand_in = families.is_empty().then_some(None);
        let mut old = std::mem::take(&mut self.tracks);
        for family in families.iter().copied().map(Some).chain(stand_in) {
            for via in [None].into_iter().chain(witnesses.iter().map(Some)) {
                let kept = old.iter().position(|it| it.is_for(family, via));
                self.tracks.push(match kept {
                    Some(at) => old.swap_remove(at),
                    None => blank().aimed(family, via.cloned()),
                });
            }
        }
    }

    /// Takes what the marker now does for it. `vouches` is whether it stands in for the probes.
    pub fn take_cover(&mut self, now: Duration, cover: Cover, vouches: bool, is_sentinel: bool) {
        if cover != self.cover {
            (self.cover, self.cover_since) = (cover, now);
        }
        // Earlier probes are out of date for a check, and so are those from before a pause.
        if (is_sentinel && !self.is_sentinel) || (self.is_vouched() && !vouches) {
            let own = self.tracks.iter_mut().filter(|track| track.via.is_none());
            own.for_each(|track| track.restart(now));
        }
        self.vouched_at = vouches.then(|| self.vouched_at.unwrap_or(now));
        self.is_sentinel = is_sentinel;
    }

    /// The tracks that check the marker.
    pub fn sentinels(&self) -> impl Iterator<Item = &Track> {
        (self.tracks.iter()).filter(|track| self.is_sentinel && track.via.is_none())
    }

    pub fn is_vouched(&self) -> bool {
        self.vouched_at.is_some()
    }

    /// The highest number that a row has had.
    pub fn last_row(&self) -> Option<u64> {
        self.tracks.iter().map(|track| track.number).max()
    }

    /// The tracks that count.
    pub fn tracks(&self) -> impl Iterator<Item = &Track> {
        (self.tracks.iter()).filter(|track| track.via.is_some() || !self.is_vouched())
    }

    /// Those of this Pod's own probes.
    pub fn own_tracks(&self) -> impl Iterator<Item = &Track> {
        self.tracks().filter(|track| track.via.is_none())
    }

    /// The tracks that count, each with the URL to probe.
    pub fn lanes(&mut self) -> impl Iterator<Item = (&Uri, &mut Track)> {
        let (url, vouched) = (
            self.check.as_ref().map(|it| &it.url),
            self.vouched_at.is_some(),
        );
        let is_sentinel = self.is_sentinel;
        let counted = self.tracks.iter_mut().filter(move |track| {
            track.via.is_some() || !vouched || (is_sentinel && !track.has_checked())
        });
        counted.filter_map(move |track| Some((url?, track)))
    }

    /// When this Pod's node stopped routing here, if it has or the test is skipped.
    pub fn cleared_at(&self) -> Option<Duration> {
        let start = self.vouched_at.unwrap_or(self.since);
        (self.own_tracks()).try_fold(start, |latest, track| Some(latest.max(track.cleared_at?)))
    }

    /// Whether all the evidence that can be had is in.
    pub fn is_proven(&self, nodes: &Nodes) -> bool {
        self.tracks().all(|track| track.cleared_at.is_some())
            && match self.cover {
                Cover::None => true,
                Cover::Missing => false,
                Cover::Marked => nodes.settled_at().is_some(),
            }
    }

    /// Whether it is cleared and quiet, or else given up, going by a scan begun at `load.at`.
    pub fn lets_go(&self, load: &Load, scene: Scene<'_>) -> bool {
        let (now, patience) = (load.at, scene.settings.give_up_after);
        let has_successor = self.is_vouched() || self.tracks().any(Track::successor_answers);
        let settled = |track: &Track| {
            // Where others reach a successor, a witness that still reaches this Pod is stuck.
            let is_stuck = track.via.is_some() && track.answers_here() && has_successor;
            track.cleared_at.is_some() || (track.is_hopeless(now, patience) && !is_stuck)
        };
        let nodes_settled = match self.cover {
            Cover::None => true,
            Cover::Missing => {
                let since = self.cover_since.max(self.cleared_at().unwrap_or_default());
                now.saturating_sub(since) >= patience && !scene.nodes.are_stuck_in_outage(now)
            }
            Cover::Marked => scene.nodes.are_given_up(now, patience),
        };
        nodes_settled
            && self.sentinels().all(Track::has_checked)
            && self.tracks().all(settled)
            && self.quiet_left(load, scene).is_zero()
    }

    /// How much longer no new flow may come.
    fn quiet_left(&self, load: &Load, Scene { settings, nodes }: Scene<'_>) -> Duration {
        let proven = self.is_proven(nodes);
        let short = settings.quiet_period.min(LAST_PACKETS);
        let all_nodes_asked = match self.cover {
            Cover::Marked => !nodes.has_exempt() && !nodes.has_entrance(),
            _ => !self.witnesses.is_empty() && !nodes.are_known(),
        };
        let quiet = if proven && all_nodes_asked {
            short
        } else {
            settings.quiet_period
        };

        let arrival = load.arrival.unwrap_or_default().max(self.since);
        let after_arrival = arrival.saturating_add(if proven {
            quiet
        } else {
            settings.give_up_after
        });
        let cleared = self.tracks().filter_map(|track| track.cleared_at);
        let after_routing = cleared
            .chain(self.vouched_at)
            .map(|at| at.saturating_add(quiet));
        let last_node = nodes.settled_at().filter(|_| self.cover == Cover::Marked);
        let after_nodes = last_node.map(|at| at.max(self.cover_since) + short);
        let end = after_routing
            .chain(after_nodes)
            .fold(after_arrival, Duration::max);
        end.saturating_sub(load.at)
    }

    /// What the test for quiet waits for. Before routing is settled, only real arrivals count.
    pub fn unquiet(&self, load: &Load, scene: Scene<'_>) -> Option<(Reason, String)> {
        let left = self.quiet_left(load, scene).as_secs_f64();
        let detail = match (self.is_proven(scene.nodes), load.arrival) {
            _ if left == 0.0 => return None,
            (true, _) => format!("{left:.1} s of the quiet period are left"),
            (false, Some(arrival)) if !arrival.is_zero() => {
                let ago = load.at.saturating_sub(arrival).as_secs_f64();
                format!("a new flow came {ago:.1} s ago")
            }
            (false, _) => return None,
        };
        Some((Reason::Arrivals, detail))
    }
}
