//! What a drain asks of the Kubernetes API, and what it learns: which Services have withdrawn
//! this Pod, which marker proves that to a node, and which nodes there are.
//!
//! The large parts are shared, so a copy is cheap and a reader tells by [`Arc::ptr_eq`] what has
//! not changed.

use std::{
    any::Any,
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use hyper::Uri;

use super::{Family, Port, ServiceName, witness::Token};

/// What a drain wants surveyed. It changes with the config, and as health URLs resolve.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Brief {
    pub pod_ips: Vec<IpAddr>,
    /// The Services that have a `healthCheck`.
    pub services: BTreeMap<ServiceName, Check>,
    /// A marker that is to be followed by another of its series.
    pub superseded: Option<Token>,
}

/// How the cluster's Service proxy is known to differ from kube-proxy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServiceProxy {
    /// It routes to a terminating Pod for as long as that is serving.
    pub routes_to_terminating: bool,
    /// It resets a Pod's open connections when the Pod turns unready.
    pub resets_unready: bool,
}

/// How a Service's routing is tested.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    pub url: Uri,
    /// Each is cleared by itself. Empty while the URL has not resolved.
    pub families: Vec<Family>,
}

impl Check {
    pub fn unresolved(url: Uri) -> Self {
        let families = Vec::new();
        Self { url, families }
    }
}

/// A port of this Pod that answers with a token, for as long as this value lives.
pub struct Beacon {
    pub port: Port,
    pub token: Token,
    /// Dropping it closes the port.
    pub guard: Box<dyn Any + Send + Sync>,
}

/// Opens a beacon with a port and a token that no earlier one had. Given a port, it takes the
/// first such one from there upwards.
pub type OpenBeacon = Box<dyn FnMut(Option<Port>) -> io::Result<Beacon> + Send + Sync>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Survey {
    /// The first answers are on their way. This holds a drain, so it must not last.
    #[default]
    Pending,
    /// There are no witnesses to ask, for this cause. The drain makes do with its own probes.
    Unavailable(String),
    Found(Findings),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// A Service of the brief that is missing here has yet to be looked at.
    pub services: Arc<BTreeMap<ServiceName, Standing>>,
    /// The marker in force. It is gone the moment that it is void.
    pub marker: Option<Arc<Marker>>,
    pub roster: Arc<Roster>,
    /// Why the rest may be out of date, or a marker that is due is missing.
    pub trouble: Option<String>,
}

/// What a Service's EndpointSlices say about this Pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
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
    /// The Services that were withdrawn before it was published, as the brief gave them.
    pub covers: BTreeMap<ServiceName, Check>,
    /// A balancer outside the cluster may lead here, and no witness speaks for it.
    pub has_entrance: bool,
}

pub type NodeName = Arc<str>;

/// The nodes that count. One that is gone, or is known to be shut down, is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roster {
    /// The node that this Pod runs on.
    pub own: Option<NodeName>,
    pub nodes: BTreeMap<NodeName, Post>,
}

/// Where a node's witness is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Post {
    At(SocketAddr),
    /// The node should have a witness, but none runs there.
    Vacant,
    /// The node cannot run a witness.
    Exempt,
}
