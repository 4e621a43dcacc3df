//! What the data plane is asked to do.

use std::{collections::BTreeSet, net::IpAddr};

use proxy_common::maps::LOOPBACK;

use super::{FlowLogOutput, local_clients::End, network::Link};
use crate::model::{
    Port, ServiceName,
    floating::Floating,
    settings::{Limits, Policy, Service, Timeouts},
    tenancy::Networks,
};

/// Where to attach.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Empty means every interface but loopback, also those that appear later.
    pub interfaces: Vec<String>,
    /// Also serve this namespace's own processes.
    pub loopback: bool,
    /// The namespace is a node's, shared with kube-proxy, masquerade and the host's sockets.
    pub host_network: bool,
    /// Where listen ports are served on a node. Empty means at the default route's interface.
    pub pod_ips: Vec<IpAddr>,
    /// Where to record each flow that opens or closes.
    pub flow_log: Option<FlowLogOutput>,
}

impl Options {
    pub(super) fn covers(&self, link: &Link) -> bool {
        if let Some(end) = End::of(link) {
            self.host_network && end == End::Far
        } else if self.loopback && link.index == LOOPBACK {
            true
        } else if self.interfaces.is_empty() {
            link.ordinary && link.name != super::host_routes::DEVICE
        } else {
            self.interfaces.contains(&link.name)
        }
    }
}

/// The whole desired state. Applying one writes only what differs from the last.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub services: Vec<PlannedService>,
    /// Services whose name the resolver has not answered for yet. They keep the addresses that a
    /// predecessor left them.
    pub unanswered: BTreeSet<ServiceName>,
    /// The addresses of the cluster's Pods. One that a Service does not admit is refused early.
    pub known_clients: Networks,
    pub limits: Limits,
    pub timeouts: Timeouts,
    pub floating: Option<Floating>,
    /// With it, the floating addresses take wrapped packets.
    pub tunnel: Option<PlannedTunnel>,
    /// Ports of the gateway's own, never used as source ports.
    pub reserved_ports: Vec<Port>,
}

impl Plan {
    pub(super) fn floating_addresses(&self) -> &[IpAddr] {
        self.floating
            .as_ref()
            .map_or(&[], |floating| &floating.addresses)
    }

    pub(super) fn policies(&self) -> &[Policy] {
        self.tunnel.as_ref().map_or(&[], |tunnel| &tunnel.policies)
    }

    /// Of the Services, and then of the policies.
    pub(super) fn names(&self) -> impl Iterator<Item = &ServiceName> {
        let services = self.services.iter().map(|planned| &planned.service.name);
        services.chain(self.policies().iter().map(|policy| &policy.name))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedTunnel {
    pub policies: Vec<Policy>,
    /// The destinations that no policy may reach.
    pub forbidden: Networks,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedService {
    pub service: Service,
    /// The target's addresses, or why it has none.
    pub addresses: Result<Vec<IpAddr>, String>,
}
