//! The evidence by node: which nodes route to the marker, and so have applied the withdrawals
//! that came before it.

pub(super) mod calls;
mod report;
mod roll;

use std::{collections::HashSet, sync::Arc, time::Duration};

use calls::Calls;
use roll::{Node, Roll, Word};

use super::{Call, CallId, Check, Testimony};
use crate::model::{
    ServiceName,
    survey::{Findings, Marker, NodeName, Post, Roster, Standing, Survey},
    witness::{DIAL_TIME, MarkerQuery, Token},
};

/// The time limit of a call to a witness.
pub(super) const CALL_TIME: Duration = DIAL_TIME.saturating_mul(3);
/// A node that has lagged so long holds the drain also when an API outage voids the marker.
const STUCK_AFTER: Duration = Duration::from_secs(2);

/// What the marker does for one Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cover {
    /// No marker can speak for it.
    None,
    /// One could, but none does now.
    Missing,
    Marked,
}

pub(super) struct Nodes {
    survey: Survey,
    /// The marker that the words in `roll` are about. They are kept until there is another.
    asked: Option<Arc<Marker>>,
    /// When the marker `asked` became void.
    voided_at: Option<Duration>,
    /// The nodes that have seen an earlier marker of the same series. Syncs do not overlap, so
    /// the one that brought it has ended by the time that they see this one.
    primed: HashSet<NodeName>,
    /// A node that is not primed has seen the marker, perhaps in mid-sync.
    needs_another: bool,
    roll: Roll,
    calls: Calls,
    /// When a node last ceased to be awaited.
    changed_at: Duration,
}

impl Nodes {
    pub fn new() -> Self {
        Self {
            survey: Survey::Unavailable("no marker is published for this run".into()),
            asked: None,
            voided_at: None,
            primed: HashSet::new(),
            needs_another: false,
            roll: Roll::default(),
            calls: Calls::default(),
            changed_at: Duration::ZERO,
        }
    }

    pub fn follow(&mut self, now: Duration, survey: Survey) {
        let known = self.findings().map(|it| it.roster.clone());
        self.survey = survey;
        let Findings { marker, roster, .. } = self.findings().cloned().unwrap_or_default();
        let token = |marker: &Option<Arc<Marker>>| marker.as_ref().map(|it| it.token);
        let is_new = marker.is_some() && (token(&marker) != token(&self.asked) || self.is_void());
        if is_new {
            let series = |marker: &Option<Arc<Marker>>| marker.as_ref().map(|it| it.series);
            if series(&marker) != series(&self.asked) {
                self.primed.clear();
            } else if token(&marker) != token(&self.asked) {
                let confirmed = self.roll.iter().filter(|(_, node)| node.is_confirmed());
                self.primed.extend(confirmed.map(|(name, _)| name.clone()));
            }
            self.needs_another = false;
            self.roll = Roll::default();
            self.calls.forget_plans();
            (self.asked, self.voided_at) = (marker, None);
        } else if marker.is_none() {
            self.voided_at.get_or_insert(now);
        }
        if is_new || known.is_none_or(|known| !Arc::ptr_eq(&known, &roster)) {
            self.enrol(now, &roster);
        }
    }

    fn enrol(&mut self, now: Duration, roster: &Roster) {
        let names = self.roll.iter().map(|(name, _)| name);
        let gone = names.filter(|&name| !roster.nodes.contains_key(name));
        for name in Vec::from_iter(gone.cloned()) {
            if self.roll.take(&name).is_some_and(|node| node.is_awaited()) {
                self.changed_at = now;
            }
        }
        for (name, &post) in &roster.nodes {
            if self.roll.get(name).is_some_and(|node| node.post == post) {
                continue;
            }
            let before = self.roll.take(name).map(|node| (node.word, node.seen));
            let (word, seen) = before.unwrap_or((Word::Unasked, 0));
            let mut turn = 0;
            let word = match (word, post) {
                (Word::Confirmed, _) => Word::Confirmed,
                (_, Post::Exempt) => Word::Unasked,
                (word, Post::Vacant) => word.silent(now, "no witness runs there".into()),
                (word, Post::At(_)) => {
                    // This Pod's node goes first, since its answer ends the probes.
                    let is_own = roster.own.as_ref() == Some(name);
                    let due = if is_own { Duration::ZERO } else { now };
                    turn = self.calls.plan(name.clone(), due, false);
                    word
                }
            };
            self.roll.put(
                name.clone(),
                Node {
                    post,
                    word,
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
            let node = self.roll.get(&name)?;
            let Post::At(address) = node.post else {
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
        let due = self.calls.poll(now, &self.roll);
        due.into_iter().filter_map(call).collect()
    }

    pub fn record(&mut self, now: Duration, id: CallId, testimony: Testimony) {
        let current = |name: &_| self.roll.get(name).is_some_and(|node| node.turn == id.0);
        let Some(name) = self.calls.settle(id).filter(current) else {
            return;
        };
        let Some(mut node) = self.roll.take(&name) else {
            return;
        };
        let families = self.asked.as_ref().map_or(0, |it| it.families.len());
        let sums = &self.roll.sums;
        self.needs_another |= testimony == Testimony::SeenMidSync && !self.primed.contains(&name);
        let due = match testimony {
            Testimony::Seen | Testimony::SeenMidSync => {
                node.seen += 1;
                node.word = match node.seen >= families {
                    true => Word::Confirmed,
                    false => Word::Unasked,
                };
                // Its other family follows at once, ahead of the queue.
                Duration::ZERO
            }
            Testimony::Unseen(why) => {
                node.word = node.word.lagging(now, why);
                now + calls::pause(sums.lagging.len())
            }
            Testimony::Silent(why) => {
                node.word = node.word.silent(now, why);
                now + calls::pause(sums.silent.len())
            }
        };
        if node.is_confirmed() {
            self.changed_at = now;
        } else {
            let doubtful = matches!(node.word, Word::Silent { .. });
            node.turn = self.calls.plan(name.clone(), due, doubtful);
        }
        self.roll.put(name, node);
    }

    pub fn cover(&self, name: &ServiceName, check: &Check) -> Cover {
        let findings = match &self.survey {
            Survey::Unavailable(_) => return Cover::None,
            Survey::Pending => return Cover::Missing,
            Survey::Found(findings) => findings,
        };
        // Through an outage, nobody would learn that the marker is void.
        let marker = (findings.marker.as_ref()).filter(|_| findings.trouble.is_none());
        let marker = marker.filter(|_| self.superseded().is_none());
        let covered = marker.and_then(|it| it.covers.get(name)).is_some_and(|it| {
            it.url == check.url && check.families.iter().all(|f| it.families.contains(f))
        });
        match self.standing(name) {
            Some(Standing::Unmatched(_)) => Cover::None,
            Some(Standing::Withdrawn) if covered => Cover::Marked,
            _ => Cover::Missing,
        }
    }

    /// The marker, once it has done all that it can and another must follow.
    pub fn superseded(&self) -> Option<Token> {
        let sums = &self.roll.sums;
        let is_due = self.needs_another && sums.awaited == sums.silent.len();
        self.asked.as_ref().filter(|_| is_due).map(|it| it.token)
    }

    /// Whether the marker was published with this Pod still serving.
    pub fn marker_is_serving(&self) -> bool {
        self.asked.as_ref().is_some_and(|it| it.is_serving)
    }

    pub fn standing(&self, name: &ServiceName) -> Option<&Standing> {
        self.findings()?.services.get(name)
    }

    /// Whether the API has told of nodes, for which a list of witnesses then cannot speak.
    pub fn are_known(&self) -> bool {
        self.findings().is_some()
    }

    pub fn own_is_confirmed(&self) -> bool {
        let own = self.findings().and_then(|it| it.roster.own.as_ref());
        let own = own.and_then(|name| self.roll.get(name));
        own.is_some_and(Node::is_confirmed) && !self.needs_another
    }

    /// Since when no node is awaited.
    pub fn settled_at(&self) -> Option<Duration> {
        (self.roll.sums.awaited == 0).then_some(self.changed_at)
    }

    /// Whether a balancer outside may lead here, and needs the quiet period.
    pub fn has_entrance(&self) -> bool {
        self.asked.as_ref().is_some_and(|it| it.has_entrance)
    }

    /// Whether some node can give no evidence, and needs the quiet period.
    pub fn has_exempt(&self) -> bool {
        self.roll.sums.exempt > 0
    }

    /// Whether every node that is awaited has been silent for `patience`.
    pub fn are_given_up(&self, now: Duration, patience: Duration) -> bool {
        let sums = &self.roll.sums;
        let latest = sums.silent.last();
        sums.silent.len() == sums.awaited
            && latest.is_none_or(|(since, _)| now.saturating_sub(*since) >= patience)
    }

    /// Whether a node was stuck when the API was lost. The outage must not let it off.
    pub fn are_stuck_in_outage(&self, now: Duration) -> bool {
        let heard_until = self.voided_at.unwrap_or(now);
        let first = self.roll.sums.lagging.first();
        self.findings().is_some_and(|it| it.trouble.is_some())
            && first.is_some_and(|(since, _)| heard_until >= *since + STUCK_AFTER)
    }

    pub fn calls_made(&self) -> u64 {
        self.calls.sent
    }

    fn is_void(&self) -> bool {
        self.voided_at.is_some()
    }

    fn findings(&self) -> Option<&Findings> {
        match &self.survey {
            Survey::Found(findings) => Some(findings),
            _ => None,
        }
    }
}
