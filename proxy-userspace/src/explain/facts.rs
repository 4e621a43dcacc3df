//! All that an explanation is made from. `None` is what the caller may not read.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::{
    agent::{
        plan::Settings,
        view::{Labels, Networks},
    },
    k8s::addresses,
    model::{settings::Config, status::Status, tenancy::PodNetworks},
    operator::api::{ClusterEgressPolicy, EgressPolicy, EgressService, ProxyGroup},
};

#[derive(Default)]
pub struct Facts {
    pub pod: Pod,
    pub subject: Subject,
    pub namespace_labels: Option<Labels>,
    /// Those of the Pod's namespace.
    pub policies: Option<Vec<EgressPolicy>>,
    pub cluster_policies: Vec<ClusterEgressPolicy>,
    pub groups: Option<Vec<ProxyGroup>>,
    /// Of the groups that would carry the connection, by name.
    pub proxies: BTreeMap<String, Proxies>,
    pub agent: Option<Agent>,
    /// Those that the agents run with.
    pub settings: Settings,
    pub networks: Networks,
    /// Those of the destination's addresses that Pods have.
    pub pod_networks: PodNetworks,
    pub not_seen: Vec<String>,
}

/// What the destination has turned out to be. Services are named as `NAMESPACE/NAME`.
pub enum Subject {
    Egress(Box<EgressService>),
    /// Any other Service.
    Inside(String),
    Missing(String),
    Hidden(String),
    /// It has no addresses if its name could not be looked up.
    Host {
        name: Option<String>,
        addresses: Vec<IpAddr>,
    },
}

impl Default for Subject {
    fn default() -> Self {
        Self::Missing(String::new())
    }
}

/// That of the Pod's node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Agent {
    Absent,
    Unready,
    Ready,
}

#[derive(Default)]
pub struct Proxies {
    pub config: Option<Config>,
    /// Each with its status, if it has answered.
    pub pods: Vec<(Pod, Option<Status>)>,
}

impl Facts {
    pub fn namespace(&self) -> String {
        self.pod.namespace().unwrap_or_default()
    }

    pub fn node(&self) -> Option<&str> {
        node_of(&self.pod)
    }

    pub fn is_on_host_network(&self) -> bool {
        (self.pod.spec.as_ref()).is_some_and(|spec| spec.host_network == Some(true))
    }

    pub fn pod_addresses(&self) -> Vec<IpAddr> {
        let entries = self.pod.status.iter().flat_map(|status| &status.pod_ips);
        addresses::parse(entries.flatten().map(|entry| &entry.ip)).collect()
    }

    pub fn node_addresses(&self) -> Vec<IpAddr> {
        let entries = self.pod.status.iter().flat_map(|status| &status.host_ips);
        addresses::parse(entries.flatten().map(|entry| &entry.ip)).collect()
    }

    pub fn group(&self, name: &str) -> Option<&ProxyGroup> {
        (self.groups.iter().flatten()).find(|group| group.name_any() == name)
    }

    /// Where the operator runs.
    pub fn home(&self) -> Option<&str> {
        let mut groups = self.groups.iter().flatten();
        groups.find_map(|group| group.status.as_ref()?.namespace.as_deref())
    }
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}
