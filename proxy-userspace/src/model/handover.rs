//! What a gateway says when it leaves without a drain, since its data plane will be taken over.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::drain::Report;

/// Who takes the data plane over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Heir {
    /// The next container of this Pod.
    Container,
    /// The next Pod on this node, in the host's network namespace.
    Pod,
}

/// It has an `outcome`, like the report that it stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "outcome", rename_all = "lowercase")]
pub enum Handover {
    Handover { to: Heir },
}

/// How a gateway came to be free to exit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Parting {
    Drained(Box<Report>),
    HandedOver(Handover),
}

impl Parting {
    pub fn to(heir: Heir) -> Self {
        Self::HandedOver(Handover::Handover { to: heir })
    }
}

impl From<Report> for Parting {
    fn from(report: Report) -> Self {
        Self::Drained(Box::new(report))
    }
}

impl fmt::Display for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Handover { to } = self;
        let heir = match to {
            Heir::Container => "this Pod's next container",
            Heir::Pod => "this node's next Pod",
        };
        write!(f, "handover: forwarding stays in place for {heir}")
    }
}
