//! What a proxy says when it leaves without a drain, since its datapath will be taken over.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::drain::Report;

/// Who takes the datapath over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NextProcess {
    /// The next container of this Pod.
    Container,
    /// The next Pod on this node, in the host's network namespace.
    Pod,
}

/// It has an `outcome`, like the report that it stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "outcome", rename_all = "lowercase")]
pub enum Handover {
    Handover { to: NextProcess },
}

/// Why a proxy may exit: the answer to its hook, and its termination message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ExitReport {
    Drained(Box<Report>),
    HandedOver(Handover),
}

impl ExitReport {
    pub fn to(next_process: NextProcess) -> Self {
        Self::HandedOver(Handover::Handover { to: next_process })
    }
}

impl From<Report> for ExitReport {
    fn from(report: Report) -> Self {
        Self::Drained(Box::new(report))
    }
}

impl fmt::Display for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Handover { to } = self;
        let next_process = match to {
            NextProcess::Container => "this Pod's next container",
            NextProcess::Pod => "this node's next Pod",
        };
        write!(f, "handover: forwarding stays in place for {next_process}")
    }
}
