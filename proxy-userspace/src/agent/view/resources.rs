//! What is kept of EgressServices and ProxyGroups.
//!
//! A newer release may store what this one cannot read. Such an object stops no watch: it stays in
//! force as it was last read.

use std::net::IpAddr;

use kube::{Resource, ResourceExt, core::DeserializeGuard};
use tracing::warn;

use super::Labels;
use crate::{
    k8s::addresses,
    operator::api::{Client, EgressService, ListenPort, ProxyGroup},
};

/// An EgressService that is wrapped.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub group: String,
    pub cluster_ips: Vec<IpAddr>,
    pub ports: Vec<ListenPort>,
    /// With only its namespace and its spec.
    object: EgressService,
}

impl Service {
    pub fn of(object: DeserializeGuard<EgressService>, last: Option<&Self>) -> Option<Self> {
        let Some(whole) = readable(object) else {
            return last.cloned();
        };
        let status = whole.status.filter(|status| status.wrapped)?;
        let mut object = EgressService::new("", whole.spec);
        object.metadata.namespace = whole.metadata.namespace;
        Some(Self {
            group: status.proxy_group?,
            cluster_ips: addresses::parse(&status.cluster_ips).collect(),
            ports: status.common.ports,
            object,
        })
    }

    pub fn admits(&self, namespace: &str, labels: &Labels) -> bool {
        self.object.admits(namespace, labels)
    }

    /// Those of which it may admit a Pod.
    pub fn namespaces(&self) -> Vec<&str> {
        let own = self.object.metadata.namespace.as_deref();
        let Some(clients) = &self.object.spec.allow_from else {
            return Vec::from_iter(own);
        };
        let named = clients.iter().filter_map(|client| match client {
            Client::Pods(pods) => pods.namespace.as_deref().or(own),
            Client::Network(_) | Client::Other(_) => None,
        });
        named.collect()
    }
}

/// A ProxyGroup with floating addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    /// Those that are in its proxies' config.
    pub addresses: Vec<IpAddr>,
}

impl Group {
    pub fn of(object: DeserializeGuard<ProxyGroup>, last: Option<&Self>) -> Option<Self> {
        let Some(group) = readable(object) else {
            return last.cloned();
        };
        Self::of_read(group)
    }

    pub fn of_read(group: ProxyGroup) -> Option<Self> {
        let floating = group.status?.addresses;
        let texts = floating.iter().map(|floating| &floating.address);
        let addresses = Vec::from_iter(addresses::parse(texts));
        (!addresses.is_empty()).then_some(Self { addresses })
    }
}

fn readable<K: Resource<DynamicType = ()>>(object: DeserializeGuard<K>) -> Option<K> {
    let (namespace, name) = (object.namespace(), object.name_any());
    let report = |cause: &_| {
        let kind = K::kind(&());
        warn!(
            namespace,
            name, "cannot read this version of the {kind}, so it is passed over: {cause}"
        );
    };
    object.0.inspect_err(report).ok()
}
