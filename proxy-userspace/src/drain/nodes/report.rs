//! Says which nodes hold a drain, and which are confirmed.

use std::time::Duration;

use super::{Nodes, roll::Word};
use crate::model::{
    drain::{NodeTally, Reason, Wait},
    survey::{NodeName, Post, Survey},
};

/// The most nodes that get a line of their own. The tally counts them all.
const WAITS: usize = 20;

impl Nodes {
    /// The nodes that are awaited: those that lag, then the silent ones, then the rest.
    pub fn waits(&self, now: Duration) -> Vec<Wait> {
        let Some(marker) = &self.asked else {
            return Vec::new();
        };
        if self.is_void() && !self.are_stuck_in_outage(now) {
            return Vec::new();
        }
        let sums = &self.roll.sums;
        let heard = sums
            .lagging
            .iter()
            .chain(&sums.silent)
            .map(|(_, name)| name);
        let unasked = (self.roll.iter())
            .filter(|(_, node)| node.is_awaited() && matches!(node.word, Word::Unasked));
        let wait = |name: &NodeName| {
            let node = self.roll.get(name)?;
            let (reason, family, detail) = match &node.word {
                Word::Lagging { detail, .. } => (
                    Reason::Routed,
                    marker.families.get(node.seen).copied(),
                    format!("its rules do not show the withdrawal yet; {detail}"),
                ),
                Word::Silent { cause, .. } => (Reason::Unknown, None, cause.clone()),
                _ => (
                    Reason::Unknown,
                    None,
                    "its witness has yet to answer".into(),
                ),
            };
            Some(Wait {
                node: Some(name.to_string()),
                family,
                ..Wait::new(None, reason, detail)
            })
        };
        let names = heard.chain(unasked.map(|(name, _)| name));
        names.take(WAITS).filter_map(wait).collect()
    }

    /// Why there is no marker to rely on, where no Service is to blame.
    pub fn lack(&self) -> Wait {
        let trouble = self.findings().map(|it| it.trouble.clone());
        let detail = match trouble {
            None => "the Kubernetes API has yet to tell the nodes".into(),
            Some(None) if self.superseded().is_some() => {
                "a second marker is due, since some nodes write one Service at a time".into()
            }
            Some(None) => "no marker has been published yet".into(),
            Some(Some(cause)) => format!("no marker can be relied on: {cause}"),
        };
        Wait::new(None, Reason::Unknown, detail)
    }

    /// `relied_on` says whether the marker can speak for any Service.
    pub fn tally(&self, relied_on: bool) -> NodeTally {
        let mut tally = NodeTally::default();
        if let Survey::Unavailable(cause) = &self.survey {
            tally.note = Some(cause.clone());
        }
        for (name, node) in self.roll.iter() {
            if relied_on && node.is_confirmed() && !self.is_void() {
                tally.confirmed.add(name);
            } else if relied_on && node.post != Post::Exempt {
                tally.awaited.add(name);
            } else {
                tally.unconfirmed.add(name);
            }
        }
        tally
    }
}
