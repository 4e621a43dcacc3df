//! What a drain asks of the endpoint watch, and what it learns: which Services have withdrawn this
//! Pod, which marker proves that to a node, and which nodes there are.
//!
//! The large parts are shared, so a copy is cheap and a reader tells by [`Arc::ptr_eq`] what has
//! not changed.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::HealthCheck;
use crate::model::{Family, ServiceName, witness::Token};

/// What a drain wants watched. It changes with the config, and as health URLs resolve.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WatchRequest {
    pub pod_ips: Vec<IpAddr>,
    /// The Services that have a `healthCheck`.
    pub services: BTreeMap<ServiceName, HealthCheck>,
    pub marker: Option<MarkerRequest>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MarkerRequest {
    /// Follow this marker with another of its series.
    Replace(Token),
    /// Prove that this marker is not void, though a watch may have died in silence. That deletes
    /// its slices, so no further node can see it.
    Verify(Token),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ClusterView {
    /// The first answers are on their way. This holds a drain, so it must not last.
    #[default]
    Pending,
    /// There are no witnesses to ask, for this cause. The drain makes do with its own probes.
    Unavailable(String),
    Known(Snapshot),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// A Service of the request that is missing here has yet to be looked at.
    pub services: Arc<BTreeMap<ServiceName, EndpointState>>,
    /// The marker in force. It is gone the moment that it is void.
    pub marker: Option<Arc<Marker>>,
    /// That marker has passed a [`MarkerRequest::Verify`].
    pub is_verified: bool,
    pub node_list: Arc<NodeList>,
    /// Why the rest may be out of date, or a marker that is due is missing.
    pub trouble: Option<String>,
}

/// What a Service's EndpointSlices say about this Pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EndpointState {
    /// A node that has applied them sends nothing here.
    Withdrawn,
    /// Some node may still send connections here, for this cause.
    Listed(String),
    /// No marker can speak for it, for this cause. It keeps its probes and the quiet period.
    Unmatched(String),
}

/// Published after the withdrawals, so a node that routes to it has applied them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marker {
    pub token: Token,
    /// The token of the first marker for the same withdrawals, none of which was undone since.
    pub series: Token,
    /// This Pod is terminating but still serving, which not every Service proxy takes for a withdrawal.
    pub is_serving: bool,
    /// A node must have seen it in each of them. Never empty.
    pub families: Vec<Family>,
    /// The Services that were withdrawn before it was published, as the request gave them.
    pub covers: BTreeMap<ServiceName, HealthCheck>,
    /// A balancer outside the cluster may lead here, and no witness speaks for it.
    pub has_external_service: bool,
}

pub type NodeName = Arc<str>;

/// The nodes that count. One that is gone, or is known to be shut down, is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeList {
    /// The node that this Pod runs on.
    pub own: Option<NodeName>,
    pub nodes: BTreeMap<NodeName, WitnessPod>,
}

/// Where a node's witness runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WitnessPod {
    At(SocketAddr),
    /// The node should have a witness, but none runs there.
    Missing,
    /// The node cannot run a witness.
    Exempt,
}
