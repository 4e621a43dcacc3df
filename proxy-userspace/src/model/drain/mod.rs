//! What a drain says about itself, while it runs and when it ends.
//!
//! Nothing here names a target or a client, so any caller may see it.

mod nodes;

use std::{fmt, time::Duration};

pub use nodes::{NodeNames, NodeSummary};
use serde::{Deserialize, Serialize};

use super::{Family, ServiceName};

/// The time allowed for resetting both ends of one connection at the exit. The chart has it too.
pub const RESET_COST: Duration = Duration::from_micros(40);

/// The reason of the Event of a drain that has run out of time.
pub const DEADLINE_EVENT: &str = "DrainDeadline";
/// On that Event, a JSON object: for each Service that still had flows, how many, in words.
pub const OPEN_FLOWS_ANNOTATION: &str = "outfall.dev/open-flows";

/// How the cluster's Service proxy is known to differ from kube-proxy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServiceProxy {
    /// It routes to a terminating Pod for as long as that is serving.
    pub routes_to_terminating: bool,
    /// It resets a Pod's open connections when the Pod turns unready.
    pub resets_unready: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// Not routed, quiet and empty.
    Safe,
    /// Empty and long unused, but some Service may still be routed here, on some node.
    Idle,
    Deadline,
    Cancelled,
}

impl Outcome {
    pub const ALL: [Self; 4] = [Self::Safe, Self::Idle, Self::Deadline, Self::Cancelled];

    /// The word used in JSON and as a metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Safe => "safe",
            Self::Idle => "idle",
            Self::Deadline => "deadline",
            Self::Cancelled => "cancelled",
        }
    }

    /// Whether the wait ran its course, so that an exit cuts no flow.
    pub fn is_drained(self) -> bool {
        matches!(self, Self::Safe | Self::Idle)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Why a Service or a node holds a drain back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    /// New connections come here, or too few probes have shown that they do not.
    Routed,
    /// The quiet period has not passed.
    Arrivals,
    /// Flows are live.
    Connections,
    /// Probes or a witness bring no evidence, or the flow table cannot be read.
    Unknown,
}

impl Reason {
    pub const ALL: [Self; 4] = [
        Self::Routed,
        Self::Arrivals,
        Self::Connections,
        Self::Unknown,
    ];

    /// The word used in JSON and as a metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Routed => "routed",
            Self::Arrivals => "arrivals",
            Self::Connections => "connections",
            Self::Unknown => "unknown",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// One thing that a drain waits for. A Service can have several, also with one reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Wait {
    /// `None` when it concerns the whole proxy, as an unreadable table with no Service does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub family: Option<Family>,
    /// The node whose witness is awaited.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub reason: Reason,
    /// For people, such as "3 TCP connections are open".
    pub detail: String,
}

impl Wait {
    pub fn new(service: Option<&ServiceName>, reason: Reason, detail: String) -> Self {
        Self {
            service: service.cloned(),
            family: None,
            node: None,
            reason,
            detail,
        }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject = match (&self.service, &self.node) {
            (Some(service), Some(node)) => Some(format!("{service} on node {node}")),
            (Some(service), None) => Some(service.to_string()),
            (None, node) => node.as_ref().map(|node| format!("node {node}")),
        };
        match (subject, self.family) {
            (Some(subject), Some(family)) => write!(f, "{subject} ({family}): ")?,
            (Some(subject), None) => write!(f, "{subject}: ")?,
            (None, _) => {}
        }
        write!(f, "{}: {}", self.reason, self.detail)
    }
}

/// A drain under way.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    pub elapsed_seconds: f64,
    /// The time left until the deadline.
    pub remaining_seconds: f64,
    /// What concerns no one Service comes first, and the rest in the order of their names.
    pub waiting: Vec<Wait>,
    pub nodes: NodeSummary,
}

/// How a drain ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub outcome: Outcome,
    /// The run only observed, and changed nothing.
    pub dry_run: bool,
    pub duration_seconds: f64,
    /// What was not proven (`idle`), or was still awaited (`deadline`, `cancelled`).
    pub open: Vec<Wait>,
    /// Services with no `healthCheck`, whose routing was not tested.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unchecked: Vec<ServiceName>,
    /// How many entries [`Report::abridged`] left out of the two lists.
    pub omitted: usize,
    pub nodes: NodeSummary,
    /// Witnesses asked for a marker, repeats included.
    pub witness_calls: u64,
    /// Probes sent, also through listed witnesses.
    pub probes: u64,
    /// Flows ended by `closeIdleAfter`.
    pub closed_idle: u64,
    /// Flows that went to the next owner of the floating addresses. `None` without such addresses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moved_flows: Option<u64>,
}

impl Report {
    /// A copy whose compact JSON fits in `max_bytes`, by cutting its lists short. kubelet reads
    /// 10,240 bytes of a hook's answer and 4,096 of a termination message.
    pub fn abridged(&self, max_bytes: usize) -> Self {
        let entries = self.omitted + self.open.len() + self.unchecked.len();
        let mut short = Self {
            open: Vec::new(),
            unchecked: Vec::new(),
            omitted: entries,
            nodes: self.nodes.abridged(max_bytes / 4),
            ..*self
        };
        let mut room = max_bytes.saturating_sub(json_len(&short) + r#","unchecked":[]"#.len());
        short.open = fitting(&self.open, &mut room);
        short.unchecked = fitting(&self.unchecked, &mut room);
        short.omitted = entries - short.open.len() - short.unchecked.len();
        short
    }
}

fn json_len(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

/// The first `entries` that fit in `room` bytes of a JSON list.
fn fitting<T: Clone + Serialize>(entries: &[T], room: &mut usize) -> Vec<T> {
    let fit = |entry: &T| {
        *room = room.checked_sub(json_len(entry) + 1)?;
        Some(entry.clone())
    };
    entries.iter().map_while(fit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_abridged_report_fits_and_counts_what_it_left_out() {
        let names = (0..500).map(|n| ServiceName::new(&format!("\"{n}\"")).unwrap());
        let wait = |service| Wait {
            service: Some(service),
            family: Some(Family::V6),
            node: None,
            reason: Reason::Routed,
            detail: "this Pod answers".into(),
        };
        let mut nodes = NodeSummary {
            note: Some("é".repeat(900)),
            ..NodeSummary::default()
        };
        for list in [&mut nodes.confirmed, &mut nodes.awaited] {
            (0..5000).for_each(|n| list.add(&format!("{n:0253}")));
        }
        let report = Report {
            outcome: Outcome::Deadline,
            dry_run: false,
            duration_seconds: 300.0,
            open: names.clone().map(wait).collect(),
            unchecked: names.collect(),
            omitted: 0,
            nodes,
            witness_calls: 0,
            probes: 9,
            closed_idle: 0,
            moved_flows: Some(1_000_000),
        };
        for limit in [500, 4096, 10_240, 45_000] {
            let short = report.abridged(limit);
            assert!((limit - 120..=limit).contains(&json_len(&short)), "{limit}");
            assert_eq!(short.nodes.awaited.count, 5000);
            assert_eq!(
                short.open.len() + short.unchecked.len() + short.omitted,
                1000
            );
        }
        let whole = serde_json::to_string(&report.abridged(1 << 20)).unwrap();
        assert_eq!(serde_json::from_str::<Report>(&whole).unwrap(), report);
    }
}
