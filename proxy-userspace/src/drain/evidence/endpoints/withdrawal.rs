//! Whether a Service's EndpointSlices have withdrawn this Pod, read as kube-proxy reads them.
//!
//! For each family and port, kube-proxy routes to the ready endpoints, and where there is none to
//! those that are serving and terminating. Under a `Local` policy it looks only at its own node's.
//! Topology hints choose among ready endpoints and are ignored where they would leave none, so
//! they never bring a Pod back.

use std::{collections::HashSet, net::IpAddr};

use kube::ResourceExt;

use super::objects::{EndpointSlice, SERVICE_LABEL};
use crate::model::{Family, Port};

/// What one slice says about this Pod. Its size does not grow with the endpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Slice {
    pub service: String,
    family: Option<Family>,
    ports: Vec<String>,
    pub first_port: Option<Port>,
    pub ready: bool,
    /// This Pod is serving and terminating.
    pub fallback: bool,
    /// Another Pod is ready: anywhere, and on this node.
    successor: bool,
    local_successor: bool,
}

/// How a Service's slices are to be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    /// Those that the Service and this Pod share.
    pub families: Vec<Family>,
    pub local: bool,
}

/// Why some node may still send connections here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Listed {
    #[error("its {0} EndpointSlices list this Pod as ready")]
    Ready(Family),
    #[error("its {0} EndpointSlices list no other ready Pod")]
    NoSuccessor(Family),
    #[error("its traffic policy is Local, and no other Pod is ready for {0} on this node")]
    NoLocalSuccessor(Family),
}

impl Slice {
    pub fn of(slice: &EndpointSlice, pod_ips: &[IpAddr], node: &str) -> Self {
        let ports = slice.ports.iter().flatten();
        let mut this = Self {
            service: (slice.labels().get(SERVICE_LABEL).cloned()).unwrap_or_default(),
            family: match &*slice.address_type {
                "IPv4" => Some(Family::V4),
                "IPv6" => Some(Family::V6),
                _ => None,
            },
            first_port: ports.clone().next().and_then(|port| Port::new(port.port?)),
            ports: ports.map(|port| port.name.clone()).collect(),
            ..Self::default()
        };
        for endpoint in slice.endpoints.iter().flatten() {
            // kube-proxy uses only the first address.
            let Some(Ok(address)) = endpoint.addresses.first().map(|ip| ip.parse()) else {
                continue;
            };
            let is = &endpoint.conditions;
            let ready = is.ready.unwrap_or(true);
            if pod_ips.contains(&address) {
                this.ready |= ready;
                this.fallback |= is.serving.unwrap_or(true) && is.terminating.unwrap_or(false);
            } else {
                this.successor |= ready;
                this.local_successor |= ready && endpoint.node_name == node;
            }
        }
        this
    }
}

impl Policy {
    /// Passes if no node that has applied `slices` routes here, and another Pod has taken over.
    pub fn check<'a>(&self, slices: impl Iterator<Item = &'a Slice> + Clone) -> Result<(), Listed> {
        for &family in &self.families {
            let slices = slices.clone().filter(|slice| slice.family == Some(family));
            if slices.clone().any(|slice| slice.ready) {
                return Err(Listed::Ready(family));
            }
            let with_successor = slices.clone().filter(|slice| match self.local {
                true => slice.local_successor,
                false => slice.successor,
            });
            let taken_over: HashSet<_> = with_successor.flat_map(|slice| &slice.ports).collect();
            let mut exposed = slices
                .filter(|slice| slice.fallback)
                .flat_map(|slice| &slice.ports);
            if taken_over.is_empty() || exposed.any(|port| !taken_over.contains(port)) {
                return Err(match self.local {
                    true => Listed::NoLocalSuccessor(family),
                    false => Listed::NoSuccessor(family),
                });
            }
        }
        Ok(())
    }
}
