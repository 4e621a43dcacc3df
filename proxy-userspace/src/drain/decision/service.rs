//! The first two tests for one Service: not routed, and quiet.

use std::{sync::Arc, time::Duration};

use hyper::Uri;

use super::{
    HealthCheck,
    nodes::{Coverage, Nodes},
    probes::Tracker,
    scans::ServiceScan,
};
use crate::model::settings::DrainSettings;

/// The quiet period once every node is confirmed. It covers the packets that are on their way.
const LAST_PACKETS: Duration = Duration::from_secs(1);

pub(super) struct Service {
    /// When the drain learned of it, with this URL.
    since: Duration,
    /// With every family that the URL has had.
    pub check: Option<HealthCheck>,
    /// One for each family, from this Pod and from each of `witnesses`; none without a URL.
    trackers: Vec<Tracker>,
    witnesses: Arc<[Uri]>,
    pub coverage: Coverage,
    coverage_since: Duration,
    /// Since when the marker has stood in for this Pod's own probes.
    marker_suffices_since: Option<Duration>,
    /// Its own probes go on all the same, for one streak, to check the marker for all Services.
    is_canary: bool,
}

/// What the tests go by, besides the Service itself.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub settings: &'a DrainSettings,
    pub nodes: &'a Nodes,
    pub has_floating: bool,
}

impl Service {
    pub fn new(now: Duration, url: Option<Uri>) -> Self {
        Self {
            since: now,
            check: url.map(HealthCheck::unresolved),
            trackers: Vec::new(),
            witnesses: Arc::default(),
            coverage: Coverage::None,
            coverage_since: now,
            marker_suffices_since: None,
            is_canary: false,
        }
    }

    /// Makes trackers for `check`'s families. A family is never given up, since a lookup can lose
    /// half of its answer. Until one is known, a tracker with none stands in.
    pub fn follow(
        &mut self,
        check: &HealthCheck,
        witnesses: &Arc<[Uri]>,
        blank: impl Fn() -> Tracker,
    ) {
        let Some(HealthCheck { families, .. }) = &mut self.check else {
            return;
        };
        let known = check
            .families
            .iter()
            .all(|family| families.contains(family));
        if known && !self.trackers.is_empty() && self.witnesses == *witnesses {
            return;
        }
        families.extend(&check.families);
        families.sort();
        families.dedup();
        self.witnesses = witnesses.clone();

        let stand_in = families.is_empty().then_some(None);
        let mut old = std::mem::take(&mut self.trackers);
        for family in families.iter().copied().map(Some).chain(stand_in) {
            for via in [None].into_iter().chain(witnesses.iter().map(Some)) {
                let kept = old.iter().position(|tracker| tracker.is_for(family, via));
                self.trackers.push(match kept {
                    Some(at) => old.swap_remove(at),
                    None => blank().sent_by(family, via.cloned()),
                });
            }
        }
    }

    /// Takes what the marker now does for it. `suffices` is whether it stands in for the probes.
    pub fn set_coverage(
        &mut self,
        now: Duration,
        coverage: Coverage,
        suffices: bool,
        is_canary: bool,
    ) {
        if coverage != self.coverage {
            (self.coverage, self.coverage_since) = (coverage, now);
        }
        // Earlier probes are out of date for a check, and so are those from before a pause.
        if (is_canary && !self.is_canary) || (self.marker_suffices() && !suffices) {
            let own = self
                .trackers
                .iter_mut()
                .filter(|tracker| tracker.via.is_none());
            own.for_each(|tracker| tracker.restart(now));
        }
        self.marker_suffices_since = suffices.then(|| self.marker_suffices_since.unwrap_or(now));
        self.is_canary = is_canary;
    }

    /// The trackers that check the marker.
    pub fn canaries(&self) -> impl Iterator<Item = &Tracker> {
        (self.trackers.iter()).filter(|tracker| self.is_canary && tracker.via.is_none())
    }

    pub fn marker_suffices(&self) -> bool {
        self.marker_suffices_since.is_some()
    }

    /// The highest number that a streak has had.
    pub fn last_streak(&self) -> Option<u64> {
        self.trackers.iter().map(|tracker| tracker.number).max()
    }

    /// The trackers that count.
    pub fn trackers(&self) -> impl Iterator<Item = &Tracker> {
        (self.trackers.iter()).filter(|tracker| tracker.via.is_some() || !self.marker_suffices())
    }

    /// Those of this Pod's own probes.
    pub fn own_trackers(&self) -> impl Iterator<Item = &Tracker> {
        self.trackers().filter(|tracker| tracker.via.is_none())
    }

    /// The trackers that may send probes, each with its URL.
    pub fn candidates(&mut self) -> impl Iterator<Item = (&Uri, &mut Tracker)> {
        let (url, suffices) = (
            self.check.as_ref().map(|check| &check.url),
            self.marker_suffices_since.is_some(),
        );
        let is_canary = self.is_canary;
        let counted = self.trackers.iter_mut().filter(move |tracker| {
            tracker.via.is_some() || !suffices || (is_canary && !tracker.has_checked())
        });
        counted.filter_map(move |tracker| Some((url?, tracker)))
    }

    /// When this Pod's node stopped routing here, if it has or the test is skipped.
    pub fn cleared_at(&self) -> Option<Duration> {
        let start = self.marker_suffices_since.unwrap_or(self.since);
        (self.own_trackers()).try_fold(start, |latest, tracker| {
            Some(latest.max(tracker.cleared_at?))
        })
    }

    /// Whether all the evidence that can be had is in.
    pub fn is_proven(&self, nodes: &Nodes) -> bool {
        self.trackers().all(|tracker| tracker.cleared_at.is_some())
            && match self.coverage {
                Coverage::None => true,
                Coverage::Missing => false,
                Coverage::Marked => nodes.settled_at().is_some(),
            }
    }

    /// Whether it is cleared and quiet, or else given up, going by a scan begun at `scan.at`.
    pub fn is_unrouted_and_quiet(&self, scan: &ServiceScan, context: Context<'_>) -> bool {
        let (now, give_up_after) = (scan.at, context.settings.give_up_after);
        let has_successor =
            self.marker_suffices() || self.trackers().any(Tracker::successor_answers);
        let settled = |tracker: &Tracker| {
            // Where others reach a successor, a witness that still reaches this Pod is stuck.
            let is_stuck = tracker.via.is_some() && tracker.answers_here() && has_successor;
            tracker.cleared_at.is_some() || (tracker.has_given_up(now, give_up_after) && !is_stuck)
        };
        let nodes_settled = match self.coverage {
            Coverage::None => true,
            Coverage::Missing => {
                let since = self
                    .coverage_since
                    .max(self.cleared_at().unwrap_or_default());
                now.saturating_sub(since) >= give_up_after
                    && !context.nodes.are_stuck_in_outage(now)
            }
            Coverage::Marked => context.nodes.are_given_up(now, give_up_after),
        };
        nodes_settled
            && self.canaries().all(Tracker::has_checked)
            && self.trackers().all(settled)
            && self.quiet_left(scan, context).is_zero()
    }

    /// How much longer no new flow may come.
    pub fn quiet_left(
        &self,
        scan: &ServiceScan,
        Context {
            settings,
            nodes,
            has_floating,
        }: Context<'_>,
    ) -> Duration {
        // No route leads to this very proxy, so the quiet period may have passed before the drain.
        if has_floating && self.check.is_none() {
            let quiet = scan.work.since_arrival.unwrap_or(Duration::MAX);
            return settings.quiet_period.saturating_sub(quiet);
        }
        let proven = self.is_proven(nodes);
        let short = settings.quiet_period.min(LAST_PACKETS);
        let all_nodes_asked = match self.coverage {
            Coverage::Marked => !nodes.has_exempt() && !nodes.has_external_service(),
            _ => !self.witnesses.is_empty() && !nodes.are_known(),
        };
        let quiet = if proven && all_nodes_asked {
            short
        } else {
            settings.quiet_period
        };

        let arrival = scan.arrival.unwrap_or_default().max(self.since);
        let after_arrival = arrival.saturating_add(if proven {
            quiet
        } else {
            settings.give_up_after
        });
        let cleared = self.trackers().filter_map(|tracker| tracker.cleared_at);
        let after_routing = cleared
            .chain(self.marker_suffices_since)
            .map(|at| at.saturating_add(quiet));
        let last_node = nodes
            .settled_at()
            .filter(|_| self.coverage == Coverage::Marked);
        let after_nodes = last_node.map(|at| at.max(self.coverage_since) + short);
        let end = after_routing
            .chain(after_nodes)
            .fold(after_arrival, Duration::max);
        end.saturating_sub(scan.at)
    }
}
