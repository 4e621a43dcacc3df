//! Says what a drain waits for, and how it ended.

use std::time::Duration;

use super::{Drain, Phase};
use crate::{
    drain::{pace::Freshness, work},
    model::{
        ServiceName,
        drain::{Outcome, Progress, Reason, Report, Wait},
    },
};

impl Drain {
    pub fn progress(&self, now: Duration) -> Progress {
        let mut waiting = self.work_in_flight(now);
        if !matches!(self.phase, Phase::Reopened(_)) {
            waiting.extend(self.routing(now));
        }
        Progress {
            elapsed_seconds: seconds(now),
            remaining_seconds: seconds(self.deadline().saturating_sub(now)),
            waiting: sorted(waiting),
            nodes: self.tally(),
        }
    }

    pub(super) fn finish(&mut self, now: Duration, outcome: Outcome) -> Report {
        let mut open = self.work_in_flight(now);
        match self.phase {
            // Probing had stopped, so there is nothing new to say about routing.
            Phase::Reopened(Outcome::Safe) => {}
            Phase::Reopened(_) => open.extend(self.unproven(now)),
            _ => open.extend(self.routing(now)),
        }
        self.phase = Phase::Finished(outcome);
        let unchecked = self.services.iter().filter(|(_, s)| s.check.is_none());
        Report {
            outcome,
            dry_run: false,
            duration_seconds: seconds(now),
            open: sorted(open),
            unchecked: unchecked.map(|(name, _)| name.clone()).collect(),
            omitted: 0,
            nodes: self.tally(),
            witness_calls: self.nodes.calls_made(),
            probes: self.pacer.sent,
            closed_idle: self.closed_idle,
        }
    }

    /// What the first two tests wait for.
    fn routing(&self, now: Duration) -> Vec<Wait> {
        let freshness = Freshness::of(self.tracks());
        let mut waits = self.unproven(now);
        for (name, service) in &self.services {
            let load = self.scans.load(name);
            let unquiet = load.and_then(|load| service.unquiet(&load, self.scene()));
            waits.extend(unquiet.map(|why| wait(Some(name), why)));

            let Phase::Closing { since, .. } = self.phase else {
                continue;
            };
            for track in service.tracks().filter(|t| t.cleared_at.is_some()) {
                if let missing @ 1.. = freshness.missing(track, since) {
                    let why = (
                        Reason::Routed,
                        format!("the fresh row lacks {missing} of its probes"),
                    );
                    waits.push(self.track_wait(name, track, why));
                }
            }
        }
        waits
    }

    /// What the third test waits for.
    fn work_in_flight(&self, now: Duration) -> Vec<Wait> {
        let unknown = |name, cause: &str| wait(name, (Reason::Unknown, cause.to_owned()));
        let names = self.services.keys();
        match self.scans.census(now) {
            Err(cause) if self.services.is_empty() => vec![unknown(None, &cause)],
            Err(cause) => names.map(|name| unknown(Some(name), &cause)).collect(),
            Ok(census) => {
                let busy = (census.iter())
                    .filter_map(|(name, work)| Some(wait(Some(name), work::explain(work)?)));
                let uncounted = names.filter(|name| !census.contains_key(name));
                busy.chain(uncounted.map(|name| unknown(Some(name), "its flows were not counted")))
                    .collect()
            }
        }
    }
}

fn wait(service: Option<&ServiceName>, (reason, detail): (Reason, String)) -> Wait {
    Wait::new(service, reason, detail)
}

fn sorted(mut waits: Vec<Wait>) -> Vec<Wait> {
    waits.sort_by(|a, b| (&a.service, a.reason, a.family).cmp(&(&b.service, b.reason, b.family)));
    waits
}

/// In whole milliseconds, which keeps the JSON short.
fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}
