//! What goes into the state machine, and what comes out.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use hyper::Uri;

use super::cluster_view::{ClusterView, NodeName};
use crate::model::{Family, ServiceName, drain::Report, traffic::Census, witness::MarkerQuery};

/// A Service, as far as a drain is concerned with it.
#[derive(Clone, Debug)]
pub struct ServicePlan {
    pub name: ServiceName,
    /// `None` skips the test for routing.
    pub check: Option<HealthCheck>,
    /// Overrides the drain's own setting.
    pub close_idle_after: Option<Duration>,
}

/// How a Service's routing is tested.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub url: Uri,
    /// Each is cleared by itself. Empty while the URL has not resolved.
    pub families: Vec<Family>,
}

impl HealthCheck {
    pub fn unresolved(url: Uri) -> Self {
        let families = Vec::new();
        Self { url, families }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProbeId(pub u64);

/// A request for one new connection to a health URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    pub id: ProbeId,
    pub url: Uri,
    pub family: Option<Family>,
    pub time_limit: Duration,
    pub service: ServiceName,
    /// The witness that is to send it, to the URL in its own config. `None` is this Pod.
    pub via: Option<Uri>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId(pub u64);

/// A question to one node's witness.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub id: CallId,
    pub node: NodeName,
    pub address: SocketAddr,
    pub query: MarkerQuery,
    pub time_limit: Duration,
}

/// What a witness says of the marker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WitnessAnswer {
    Seen,
    /// Seen on a node whose rules may be written one Service at a time. The sync that brought the
    /// marker may have yet to reach the withdrawals.
    SeenMidSync,
    /// With what may explain it.
    Unseen(String),
    /// No evidence, for this cause.
    Silent(String),
}

/// What a listed witness says of itself. It explains, and decides nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WitnessInfo {
    pub node: String,
    pub kube_proxy: String,
}

/// Who answered a probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Here,
    Elsewhere {
        pod: IpAddr,
        draining: bool,
    },
    /// No evidence, for this cause. It may have been on its way here.
    Lost(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// To be answered by [`Event::Probed`], [`Event::Relayed`] or [`Event::Declined`], also when
    /// it fails.
    Probe(Probe),
    /// To be answered by [`Event::Called`], also when it fails.
    Call(Call),
    /// Scan the flow table, and answer with [`Event::Scanned`].
    Scan { udp_window: Duration },
    /// Reset these Services' connections that have been idle so long. Until [`Event::Closed`]
    /// answers, it is not asked again.
    CloseIdle(BTreeMap<ServiceName, Duration>),
    /// The last action.
    Finish(Report),
}

#[derive(Clone, Debug)]
pub enum Event {
    Probed(ProbeId, Answer),
    /// A listed witness has sent the probe.
    Relayed(ProbeId, Answer, WitnessInfo),
    /// A listed witness was too busy to send it.
    Declined(ProbeId),
    Called(CallId, WitnessAnswer),
    /// Without this event, no marker is waited for.
    ClusterChanged(ClusterView),
    Scanned(Result<Census, String>),
    /// So many idle connections were reset.
    Closed(usize),
}
