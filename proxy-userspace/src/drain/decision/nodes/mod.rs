//! Do the other nodes still route here? Probes show only this node's rules.
//!
//! The marker is published after the withdrawals, so a node that routes to it has applied them.
//! Each node's witness is asked whether it does. `table` keeps the answers, and `schedule` decides
//! whom to ask now.

pub mod schedule;
pub mod table;

use std::{collections::HashSet, sync::Arc, time::Duration};

use schedule::CallScheduler;
use table::{Node, NodeState, NodeTable};

use super::{
    Call, CallId, HealthCheck, WitnessAnswer,
    cluster_view::{
        ClusterView, EndpointState, Marker, MarkerRequest, NodeList, NodeName, Snapshot, WitnessPod,
    },
};
use crate::model::{
    ServiceName,
    witness::{DIAL_TIME, MarkerQuery, Token},
};

/// The time limit of a call to a witness.
pub(super) const CALL_TIME: Duration = DIAL_TIME.saturating_mul(3);
/// A node that has lagged so long holds the drain also when an API outage voids the marker.
const STUCK_AFTER: Duration = Duration::from_secs(2);

/// What the marker does for one Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Coverage {
    /// No marker can speak for it.
    None,
    /// One could, but none does now.
    Missing,
    Marked,
}

/// How far a [`MarkerRequest::Verify`] has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Verification {
    NotAsked,
    Asked,
    /// The drain has gone on, and a marker can be verified only once.
    Outdated,
}

pub(super) struct Nodes {
    pub view: ClusterView,
    /// The marker that the states in `table` are about. They are kept until there is another.
    pub asked: Option<Arc<Marker>>,
    /// When the marker `asked` became void.
    voided_at: Option<Duration>,
    /// The nodes that have seen an earlier marker of the same series. Syncs do not overlap, so
    /// the one that brought it has ended by the time that they see this one.
    saw_earlier_marker: HashSet<NodeName>,
    /// Some other node has seen the marker, perhaps in mid-sync.
    pub needs_another: bool,
    verification: Verification,
    pub table: NodeTable,
    calls: CallScheduler,
    /// When a node last ceased to be awaited.
    changed_at: Duration,
}

impl Nodes {
    pub fn new() -> Self {
        Self {
            view: ClusterView::Unavailable("no marker is published for this run".into()),
            asked: None,
            voided_at: None,
            saw_earlier_marker: HashSet::new(),
            needs_another: false,
            verification: Verification::NotAsked,
            table: NodeTable::default(),
            calls: CallScheduler::default(),
            changed_at: Duration::ZERO,
        }
    }

    pub fn follow(&mut self, now: Duration, view: ClusterView) {
        let known = self.snapshot().map(|snapshot| snapshot.node_list.clone());
        self.view = view;
        let Snapshot {
            marker, node_list, ..
        } = self.snapshot().cloned().unwrap_or_default();
        let token = |marker: &Option<Arc<Marker>>| marker.as_ref().map(|marker| marker.token);
        let is_new = marker.is_some() && (token(&marker) != token(&self.asked) || self.is_void());
        if is_new {
            let series = |marker: &Option<Arc<Marker>>| marker.as_ref().map(|marker| marker.series);
            if series(&marker) != series(&self.asked) {
                self.saw_earlier_marker.clear();
            } else if token(&marker) != token(&self.asked) {
                let confirmed = self.table.iter().filter(|(_, node)| node.is_confirmed());
                self.saw_earlier_marker
                    .extend(confirmed.map(|(name, _)| name.clone()));
            }
            (self.needs_another, self.verification) = (false, Verification::NotAsked);
            self.table = NodeTable::default();
            self.calls.forget_plans();
            (self.asked, self.voided_at) = (marker, None);
        } else if marker.is_none() {
            self.voided_at.get_or_insert(now);
        }
        if is_new || known.is_none_or(|known| !Arc::ptr_eq(&known, &node_list)) {
            self.set_nodes(now, &node_list);
        }
    }

    fn set_nodes(&mut self, now: Duration, node_list: &NodeList) {
        let names = self.table.iter().map(|(name, _)| name);
        let gone = names.filter(|&name| !node_list.nodes.contains_key(name));
        for name in Vec::from_iter(gone.cloned()) {
            if self.table.take(&name).is_some_and(|node| node.is_awaited()) {
                self.changed_at = now;
            }
        }
        for (name, &witness) in &node_list.nodes {
            if self
                .table
                .get(name)
                .is_some_and(|node| node.witness == witness)
            {
                continue;
            }
            let before = self.table.take(name).map(|node| (node.state, node.seen));
            let (state, seen) = before.unwrap_or((NodeState::Unasked, 0));
            let mut turn = 0;
            let state = match (state, witness) {
                (NodeState::Confirmed, _) => NodeState::Confirmed,
                (_, WitnessPod::Exempt) => NodeState::Unasked,
                (state, WitnessPod::Missing) => state.silent(now, "no witness runs there".into()),
                (state, WitnessPod::At(_)) => {
                    // This Pod's node goes first, since its answer ends the probes.
                    let is_own = node_list.own.as_ref() == Some(name);
                    let due = if is_own { Duration::ZERO } else { now };
                    turn = self.calls.plan(name.clone(), due, false);
                    state
                }
            };
            self.table.put(
                name.clone(),
                Node {
                    witness,
                    state,
                    seen,
                    turn,
                },
            );
        }
    }

    /// The calls to make now.
    pub fn poll(&mut self, now: Duration) -> Vec<Call> {
        let Some(marker) = self.asked.as_ref().filter(|_| self.voided_at.is_none()) else {
            return Vec::new();
        };
        let call = |(id, name): (CallId, NodeName)| {
            let node = self.table.get(&name)?;
            let WitnessPod::At(address) = node.witness else {
                return None;
            };
            let query = MarkerQuery {
                token: marker.token,
                family: *marker.families.get(node.seen)?,
            };
            Some(Call {
                id,
                node: name,
                address,
                query,
                time_limit: CALL_TIME,
            })
        };
        let due = self.calls.poll(now, &self.table);
        due.into_iter().filter_map(call).collect()
    }

    pub fn record(&mut self, now: Duration, id: CallId, answer: WitnessAnswer) {
        let current = |name: &_| self.table.get(name).is_some_and(|node| node.turn == id.0);
        let Some(name) = self.calls.complete(id).filter(current) else {
            return;
        };
        let Some(mut node) = self.table.take(&name) else {
            return;
        };
        let families = self
            .asked
            .as_ref()
            .map_or(0, |marker| marker.families.len());
        let totals = &self.table.totals;
        self.needs_another |=
            answer == WitnessAnswer::SeenMidSync && !self.saw_earlier_marker.contains(&name);
        let due = match answer {
            WitnessAnswer::Seen | WitnessAnswer::SeenMidSync => {
                node.seen += 1;
                node.state = match node.seen >= families {
                    true => NodeState::Confirmed,
                    false => NodeState::Unasked,
                };
                // Its other family follows at once, ahead of the queue.
                Duration::ZERO
            }
            WitnessAnswer::Unseen(why) => {
                node.state = node.state.lagging(now, why);
                now + schedule::pause(totals.lagging.len())
            }
            WitnessAnswer::Silent(why) => {
                node.state = node.state.silent(now, why);
                now + schedule::pause(totals.silent.len())
            }
        };
        if node.is_confirmed() {
            self.changed_at = now;
        } else {
            let may_hang = matches!(node.state, NodeState::Silent { .. });
            node.turn = self.calls.plan(name.clone(), due, may_hang);
        }
        self.table.put(name, node);
    }

    pub fn coverage(&self, name: &ServiceName, check: &HealthCheck) -> Coverage {
        let snapshot = match &self.view {
            ClusterView::Unavailable(_) => return Coverage::None,
            ClusterView::Pending => return Coverage::Missing,
            ClusterView::Known(snapshot) => snapshot,
        };
        // Through an outage, nobody would learn that the marker is void.
        let marker = (snapshot.marker.as_ref()).filter(|_| snapshot.trouble.is_none());
        let marker = marker.filter(|_| self.superseded().is_none());
        let covered = marker
            .and_then(|marker| marker.covers.get(name))
            .is_some_and(|covered| {
                covered.url == check.url
                    && check.families.iter().all(|f| covered.families.contains(f))
            });
        match self.endpoint_state(name) {
            Some(EndpointState::Unmatched(_)) => Coverage::None,
            Some(EndpointState::Withdrawn) if covered => Coverage::Marked,
            _ => Coverage::Missing,
        }
    }

    /// The marker, once it has done all that it can and another must follow.
    pub fn superseded(&self) -> Option<Token> {
        let totals = &self.table.totals;
        let is_due = (self.needs_another && totals.awaited == totals.silent.len())
            || (self.verification == Verification::Outdated && !self.is_void());
        self.asked
            .as_ref()
            .filter(|_| is_due)
            .map(|marker| marker.token)
    }

    pub fn marker_request(&self) -> Option<MarkerRequest> {
        let asked = self
            .asked
            .as_ref()
            .filter(|_| self.verification == Verification::Asked && !self.is_void());
        let verify = asked.map(|marker| MarkerRequest::Verify(marker.token));
        self.superseded().map(MarkerRequest::Replace).or(verify)
    }

    pub fn ask_for_verification(&mut self) {
        self.verification = Verification::Asked;
    }

    pub fn awaits_verification(&self) -> bool {
        self.verification == Verification::Asked
            && !self.snapshot().is_some_and(|snapshot| snapshot.is_verified)
    }

    /// The exit is put off. Returns whether that takes a new marker.
    pub fn abandon_verification(&mut self) -> bool {
        let was_asked = self.verification == Verification::Asked;
        if was_asked {
            self.verification = Verification::Outdated;
        }
        was_asked
    }

    /// Whether the marker was published with this Pod still serving.
    pub fn marker_is_serving(&self) -> bool {
        self.asked.as_ref().is_some_and(|marker| marker.is_serving)
    }

    pub fn endpoint_state(&self, name: &ServiceName) -> Option<&EndpointState> {
        self.snapshot()?.services.get(name)
    }

    /// Whether the API has told of nodes, for which a list of witnesses then cannot speak.
    pub fn are_known(&self) -> bool {
        self.snapshot().is_some()
    }

    pub fn own_is_confirmed(&self) -> bool {
        let own = self
            .snapshot()
            .and_then(|snapshot| snapshot.node_list.own.as_ref());
        let own = own.and_then(|name| self.table.get(name));
        own.is_some_and(Node::is_confirmed) && !self.needs_another
    }

    /// Since when no node is awaited.
    pub fn settled_at(&self) -> Option<Duration> {
        (self.table.totals.awaited == 0).then_some(self.changed_at)
    }

    /// Whether a balancer outside may lead here, and needs the quiet period.
    pub fn has_external_service(&self) -> bool {
        self.asked
            .as_ref()
            .is_some_and(|marker| marker.has_external_service)
    }

    /// Whether some node can give no evidence, and needs the quiet period.
    pub fn has_exempt(&self) -> bool {
        self.table.totals.exempt > 0
    }

    /// Whether every node that is awaited has been silent for `give_up_after`.
    pub fn are_given_up(&self, now: Duration, give_up_after: Duration) -> bool {
        let totals = &self.table.totals;
        let latest = totals.silent.last();
        totals.silent.len() == totals.awaited
            && latest.is_none_or(|(since, _)| now.saturating_sub(*since) >= give_up_after)
    }

    /// Whether a node was stuck when the API was lost. The outage must not let it off.
    pub fn are_stuck_in_outage(&self, now: Duration) -> bool {
        let heard_until = self.voided_at.unwrap_or(now);
        let first = self.table.totals.lagging.first();
        self.snapshot()
            .is_some_and(|snapshot| snapshot.trouble.is_some())
            && first.is_some_and(|(since, _)| heard_until >= *since + STUCK_AFTER)
    }

    pub fn calls_made(&self) -> u64 {
        self.calls.sent
    }

    pub fn is_void(&self) -> bool {
        self.voided_at.is_some()
    }

    pub fn snapshot(&self) -> Option<&Snapshot> {
        match &self.view {
            ClusterView::Known(snapshot) => Some(snapshot),
            _ => None,
        }
    }
}
