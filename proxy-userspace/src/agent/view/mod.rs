//! What the agent has seen of the cluster. An outage of the API leaves it as it is.
//!
//! `watches` keep a `table` for each kind, with digests of `pods`, `policies` and other `resources`.

mod pods;
mod policies;
mod resources;
mod table;
#[cfg(test)]
pub mod tests;
pub mod watches;

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Taint;

pub use self::{
    pods::{Pod, PodObject},
    policies::Policy,
    resources::{Group, Service},
    table::{Key, Table},
};
use crate::{k8s::networks::service_ranges, model::capture};

pub type Labels = BTreeMap<String, String>;

/// A clone is a cheap snapshot.
#[derive(Clone, Default)]
pub struct View {
    pub own_node: Table<OwnNode>,
    /// Those of this node that have a network of their own.
    pub pods: Table<Pod>,
    pub namespaces: Table<Labels>,
    pub resources: Resources,
    pub networks: Networks,
}

#[derive(Debug, PartialEq)]
pub struct OwnNode {
    pub resource_version: Option<String>,
    pub taints: Vec<Taint>,
    /// As in `containerd://2.0.1`.
    pub runtime: String,
}

/// What decides a Pod's entries.
#[derive(Clone, Default, PartialEq)]
pub struct Resources {
    pub policies: Table<Policy>,
    pub cluster_policies: Table<Policy>,
    /// Only those that are wrapped.
    pub services: Table<Service>,
    pub groups: Table<Group>,
    /// The one Secret, which has the keys by the groups' names.
    pub keys: Table<BTreeMap<String, capture::Key>>,
}

/// The cluster's own addresses.
#[derive(Clone, Default, PartialEq)]
pub struct Networks {
    /// With their ranges for Pods.
    pub nodes: Table<Vec<IpNet>>,
    pub api_servers: Table<Vec<IpAddr>>,
    pub service_cidrs: Table<Vec<IpNet>>,
    /// Empty where the API shows ServiceCIDRs.
    pub cluster_ips: Table<Vec<IpAddr>>,
    pub dns_service: Table<Vec<IpAddr>>,
    /// With a socket load balancer, answers come from these.
    pub dns_endpoints: Table<Vec<IpAddr>>,
}

impl View {
    /// The error names what has yet to be seen. A plan without that could free a Pod, or capture
    /// the cluster's own traffic.
    pub fn check_whole(&self) -> Result<(), String> {
        let (resources, networks) = (&self.resources, &self.networks);
        let parts = [
            ("its own Node", self.own_node.values().next().is_some()),
            ("Pods", self.pods.is_listed()),
            ("Namespaces", self.namespaces.is_listed()),
            ("EgressPolicies", resources.policies.is_listed()),
            (
                "ClusterEgressPolicies",
                resources.cluster_policies.is_listed(),
            ),
            ("EgressServices", resources.services.is_listed()),
            ("ProxyGroups", resources.groups.is_listed()),
            ("the Secret of keys", resources.keys.is_listed()),
            ("Nodes", networks.nodes.is_listed()),
            ("the API servers", networks.api_servers.is_listed()),
            ("ServiceCIDRs", networks.service_cidrs.is_listed()),
            ("Services", networks.cluster_ips.is_listed()),
            ("the DNS Service", networks.dns_service.is_listed()),
            ("the DNS endpoints", networks.dns_endpoints.is_listed()),
        ];
        let missing = parts.into_iter().filter(|(_, is_seen)| !is_seen);
        match Vec::from_iter(missing.map(|(name, _)| name)).join(", ") {
            names if names.is_empty() => Ok(()),
            names => Err(format!("the agent has yet to read {names} from the API")),
        }
    }
}

impl Networks {
    pub fn inside(&self) -> Vec<IpNet> {
        let shown = Vec::from_iter(items(&self.service_cidrs));
        let services = service_ranges(&shown, items(&self.cluster_ips));
        let hosts = items(&self.api_servers).map(IpNet::from);
        let others = items(&self.nodes).chain(hosts);
        others.chain(services.as_slice().iter().copied()).collect()
    }

    pub fn dns_servers(&self) -> impl Iterator<Item = IpAddr> {
        items(&self.dns_service).chain(items(&self.dns_endpoints))
    }
}

fn items<T: Copy>(table: &Table<Vec<T>>) -> impl Iterator<Item = T> {
    table.values().flat_map(|list| list.iter().copied())
}
