//! Why does this drain wait? Each line of `outfall status`, and of a report's `open`, is worded here.
//!
//! | reason | the drain waits until | worded in | decided in |
//! |---|---|---|---|
//! | `routed`, `unknown` | enough probes in a row have reached other Pods | [`Drain::probe_waits`] | `probes` |
//! | `routed`, `unknown` | the EndpointSlices withdraw this Pod, and a marker follows | [`Drain::marker_waits`] | `nodes`, `veto`; `evidence/endpoints/routing` says when one is due |
//! | `routed`, `unknown` | each node's witness has seen the marker | [`Drain::node_waits`] | `nodes` |
//! | `routed` | the floating addresses have moved | [`Drain::move_waits`] | `floating/election` |
//! | `arrivals` | no new flow has come for the quiet period | [`Drain::arrival_waits`] | `service` |
//! | `connections`, `unknown` | a scan finds no live flow | [`Drain::flow_waits`] | `scans` |
//! | `routed`, `unknown` | recent probes agree, and the marker is verified | [`Drain::closing_waits`] | [`Drain::advance`] |
//!
//! `routed` means that the evidence is against an exit, and `unknown` that there is none.
//! `service` gives up a wait for routing after `giveUpAfter`, and the drain can then end `idle`.

use std::{collections::HashSet, time::Duration};

use hyper::Uri;

use super::{
    Answer, Drain, Phase,
    cluster_view::{ClusterView, EndpointState, NodeName, WitnessPod},
    nodes::{Coverage, table::NodeState},
    probes::{Tracker, schedule::FinalStreaks},
};
use crate::model::{
    ServiceName,
    drain::{
        NodeSummary, Outcome, Progress,
        Reason::{self, Arrivals, Connections, Routed, Unknown},
        Report, Wait,
    },
    floating::Departure,
    traffic::Work,
};

/// The most nodes that get a line of their own. The summary counts them all.
const MAX_NODE_WAITS: usize = 20;

impl Drain {
    pub fn progress(&self, now: Duration) -> Progress {
        Progress {
            elapsed_seconds: seconds(now),
            remaining_seconds: seconds(self.deadline().saturating_sub(now)),
            waiting: self.waits(now, !matches!(self.phase, Phase::Reopened(_))),
            nodes: self.node_summary(),
        }
    }

    pub(super) fn finish(&mut self, now: Duration, outcome: Outcome) -> Report {
        let open = self.waits(now, !matches!(self.phase, Phase::Reopened(Outcome::Safe)));
        self.phase = Phase::Finished(outcome);
        let unchecked = (self.services.iter())
            .filter(|(_, service)| service.check.is_none() && self.departure.is_none());
        Report {
            outcome,
            dry_run: false,
            duration_seconds: seconds(now),
            open,
            unchecked: unchecked.map(|(name, _)| name.clone()).collect(),
            omitted: 0,
            nodes: self.node_summary(),
            witness_calls: self.nodes.calls_made(),
            probes: self.scheduler.sent,
            closed_idle: self.closed_idle,
            moved_flows: self.departure.as_ref().map(|departure| match departure {
                Departure::Free { moved_flows } => *moved_flows,
                _ => 0,
            }),
        }
    }

    fn waits(&self, now: Duration, with_routing: bool) -> Vec<Wait> {
        let mut waits = self.flow_waits(now);
        waits.extend(self.move_waits());
        if with_routing {
            waits.extend(self.probe_waits());
            waits.extend(self.marker_waits());
            waits.extend(self.node_waits(now));
        }
        if !matches!(self.phase, Phase::Reopened(_)) {
            waits.extend(self.arrival_waits());
            waits.extend(self.closing_waits());
        }
        waits.sort_by_key(|wait| (wait.service.clone(), wait.reason, wait.family));
        waits
    }

    fn move_waits(&self) -> Option<Wait> {
        let detail = match self.departure.as_ref()? {
            Departure::Free { .. } => return None,
            Departure::Moving(detail) => detail,
            Departure::NoSuccessor => "no other member can take the floating addresses",
        };
        Some(Wait::new(None, Routed, detail.into()))
    }

    fn probe_waits(&self) -> Vec<Wait> {
        let mut waits = Vec::new();
        for (name, service) in &self.services {
            for tracker in service
                .trackers()
                .filter(|tracker| tracker.cleared_at.is_none())
            {
                let (reason, detail) = why_not_cleared(tracker);
                waits.push(self.tracker_wait(name, tracker, reason, detail));
            }
            for canary in service.canaries().filter(|canary| !canary.has_checked()) {
                let detail = "probes are checking the marker".into();
                waits.push(self.tracker_wait(name, canary, Routed, detail));
            }
        }
        waits
    }

    fn marker_waits(&self) -> Vec<Wait> {
        let (mut waits, mut lacks_marker) = (Vec::new(), false);
        for (name, service) in &self.services {
            match (service.coverage, self.nodes.endpoint_state(name)) {
                // While probes do not clear it either, they say as much.
                (Coverage::Missing, Some(EndpointState::Listed(cause))) => {
                    let wait = Wait::new(Some(name), Routed, cause.clone());
                    waits.extend(service.cleared_at().map(|_| wait));
                }
                (Coverage::Missing, _) => lacks_marker = true,
                _ => {}
            }
        }
        if lacks_marker {
            let (reason, detail) = self.why_no_marker();
            waits.push(Wait::new(None, reason, detail));
        }
        waits
    }

    fn why_no_marker(&self) -> (Reason, String) {
        let trouble = self.nodes.snapshot().map(|snapshot| &snapshot.trouble);
        let is_vetoed = self.is_marker_vetoed();
        let (reason, detail) = match trouble {
            _ if is_vetoed && self.resets_unready && !self.may_turn_unready => (
                Routed,
                "the Service proxy resets an unready Pod's connections, so this one still serves",
            ),
            _ if is_vetoed => (
                Routed,
                "the Service proxy may route here until this Pod fails its readiness probe",
            ),
            None => (Unknown, "the Kubernetes API has yet to tell the nodes"),
            Some(Some(cause)) => return (Unknown, format!("no marker can be relied on: {cause}")),
            Some(None) if self.nodes.needs_another && self.nodes.superseded().is_some() => (
                Unknown,
                "a second marker is due, since some nodes write one Service at a time",
            ),
            Some(None) => (
                Unknown,
                "no marker is in force; one follows once every Service has withdrawn this Pod",
            ),
        };
        (reason, detail.into())
    }

    /// The nodes that lag, then the silent ones, then those that have yet to answer.
    fn node_waits(&self, now: Duration) -> Vec<Wait> {
        let (nodes, table) = (&self.nodes, &self.nodes.table);
        let counts =
            self.relies_on_marker() && (!nodes.is_void() || nodes.are_stuck_in_outage(now));
        let Some(marker) = nodes.asked.as_ref().filter(|_| counts) else {
            return Vec::new();
        };
        let wait = |name: &NodeName| {
            let node = table.get(name)?;
            let (reason, family, detail) = match &node.state {
                NodeState::Lagging { detail, .. } => (
                    Routed,
                    marker.families.get(node.seen).copied(),
                    format!("its rules do not show the withdrawal yet; {detail}"),
                ),
                NodeState::Silent { cause, .. } => (Unknown, None, cause.clone()),
                _ => (Unknown, None, "its witness has yet to answer".into()),
            };
            Some(Wait {
                node: Some(name.to_string()),
                family,
                ..Wait::new(None, reason, detail)
            })
        };
        let asked = table.totals.lagging.iter().chain(&table.totals.silent);
        let unasked = (table.iter())
            .filter(|(_, node)| node.is_awaited() && matches!(node.state, NodeState::Unasked));
        let names = (asked.map(|(_, name)| name)).chain(unasked.map(|(name, _)| name));
        names.take(MAX_NODE_WAITS).filter_map(wait).collect()
    }

    /// Before routing is settled, only real arrivals are named.
    fn arrival_waits(&self) -> impl Iterator<Item = Wait> {
        self.services.iter().filter_map(|(name, service)| {
            let scan = self.scans.of_service(name)?;
            let left = service.quiet_left(&scan, self.context()).as_secs_f64();
            let detail = if left == 0.0 {
                return None;
            } else if service.is_proven(&self.nodes) {
                format!("{left:.1} s of the quiet period are left")
            } else {
                let arrival = scan.arrival.filter(|time| !time.is_zero())?;
                let ago = scan.at.saturating_sub(arrival).as_secs_f64();
                format!("a new flow came {ago:.1} s ago")
            };
            Some(Wait::new(Some(name), Arrivals, detail))
        })
    }

    fn flow_waits(&self, now: Duration) -> Vec<Wait> {
        let unknown = |name, cause: &str| Wait::new(name, Unknown, cause.to_owned());
        let names = self.services.keys();
        match self.scans.census(now) {
            Err(cause) if self.services.is_empty() => vec![unknown(None, &cause)],
            Err(cause) => names.map(|name| unknown(Some(name), &cause)).collect(),
            Ok(census) => {
                let busy = census.iter().filter_map(|(name, work)| {
                    Some(Wait::new(Some(name), Connections, live_flows(work)?))
                });
                let uncounted = names.filter(|name| !census.contains_key(name));
                busy.chain(uncounted.map(|name| unknown(Some(name), "its flows were not counted")))
                    .collect()
            }
        }
    }

    fn closing_waits(&self) -> Vec<Wait> {
        let Phase::Closing { since, .. } = self.phase else {
            return Vec::new();
        };
        let final_streaks = FinalStreaks::of(self.trackers());
        let mut waits = Vec::new();
        if self.nodes.awaits_verification() {
            let detail = "the Kubernetes API has yet to confirm that the withdrawals still stand";
            waits.push(Wait::new(None, Unknown, detail.into()));
        }
        for (name, service) in &self.services {
            for tracker in service
                .trackers()
                .filter(|tracker| tracker.cleared_at.is_some())
            {
                if let missing @ 1.. = final_streaks.missing(tracker, since) {
                    let detail = format!("the final check lacks {missing} of its probes");
                    waits.push(self.tracker_wait(name, tracker, Routed, detail));
                }
            }
        }
        waits
    }

    /// If a listed witness sends the probes, this names its node and its kube-proxy's health.
    fn tracker_wait(
        &self,
        name: &ServiceName,
        tracker: &Tracker,
        reason: Reason,
        mut detail: String,
    ) -> Wait {
        let witness = (tracker.via.as_ref()).and_then(|url| self.witness_infos.get(url));
        if let Some(witness) = witness.filter(|_| reason == Routed) {
            detail += &format!("; {}", witness.kube_proxy);
        }
        Wait {
            family: tracker.family,
            node: tracker.via.as_ref().map(|url| self.node_of(url)),
            ..Wait::new(Some(name), reason, detail)
        }
    }

    fn node_summary(&self) -> NodeSummary {
        let mut summary = NodeSummary::default();
        let relies_on_marker = self.relies_on_marker();
        for (name, node) in self.nodes.table.iter() {
            if relies_on_marker && node.is_confirmed() && !self.nodes.is_void() {
                summary.confirmed.add(name);
            } else if relies_on_marker && node.witness != WitnessPod::Exempt {
                summary.awaited.add(name);
            } else {
                summary.unconfirmed.add(name);
            }
        }

        let open = self
            .trackers()
            .filter(|tracker| tracker.cleared_at.is_none());
        let awaited: HashSet<_> = open.filter_map(|tracker| tracker.via.as_ref()).collect();
        let uses_listed = self.trackers().any(|tracker| tracker.via.is_some());
        for url in self.settings.witnesses.iter() {
            let names = match (uses_listed, awaited.contains(url)) {
                (false, _) => &mut summary.unconfirmed,
                (true, true) => &mut summary.awaited,
                (true, false) => &mut summary.confirmed,
            };
            names.add(&self.node_of(url));
        }

        summary.note = match &self.nodes.view {
            ClusterView::Unavailable(cause) => (!uses_listed).then(|| cause.clone()),
            _ => self.unmatched_note(),
        };
        summary
    }

    fn unmatched_note(&self) -> Option<String> {
        let names = self.services.keys();
        let mut unmatched = names.filter_map(|name| match self.nodes.endpoint_state(name)? {
            EndpointState::Unmatched(cause) => Some((name, cause)),
            _ => None,
        });
        let (name, cause) = unmatched.next()?;
        Some(match unmatched.count() {
            0 => format!("no marker speaks for {name}: {cause}"),
            others => format!("no marker speaks for {name} and {others} more: {cause}"),
        })
    }

    pub(super) fn relies_on_marker(&self) -> bool {
        (self.services.values()).any(|service| service.coverage != Coverage::None)
    }

    /// What a listed witness calls its node, or until it has answered its address.
    fn node_of(&self, witness: &Uri) -> String {
        let own = self
            .witness_infos
            .get(witness)
            .map(|info| info.node.as_str());
        let address = witness.authority().map(|address| address.as_str());
        let name = own.filter(|name| !name.is_empty()).or(address);
        name.unwrap_or_default().to_owned()
    }
}

fn why_not_cleared(tracker: &Tracker) -> (Reason, String) {
    let (length, needed) = (tracker.streak.length, tracker.streak.needed);
    match tracker.broken.as_ref().map(|(answer, ..)| answer) {
        _ if tracker.is_full() => (Routed, "only draining proxies answer".into()),
        _ if tracker.declined_at.is_some() => (Unknown, "its witness is at its rate limit".into()),
        Some(Answer::Lost(cause)) => (Unknown, format!("a probe brought no evidence: {cause}")),
        None if length == 0 => (Unknown, "no probe has come back yet".into()),
        None => (
            Routed,
            format!("other Pods have answered {length} of {needed} times"),
        ),
        Some(_) if tracker.successor_answers() => (
            Routed,
            format!("this Pod answered; others have since, {length} of {needed} times"),
        ),
        Some(_) => (Routed, "this Pod answers, and no successor does".into()),
    }
}

fn live_flows(work: &Work) -> Option<String> {
    let count = |n: u64, what: &str| format!("{n} {what}{}", if n == 1 { "" } else { "s" });
    let tcp = count(work.live_tcp, "open TCP connection");
    let udp = count(work.busy_udp, "busy UDP flow");
    match (work.live_tcp, work.busy_udp) {
        (0, 0) => None,
        (_, 0) => Some(tcp),
        (0, _) => Some(udp),
        _ => Some(format!("{tcp} and {udp}")),
    }
}

/// In whole milliseconds, which keeps the JSON short.
fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}
