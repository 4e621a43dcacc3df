//! What is kept of Outfall's resources.
//!
//! A newer release may store what this one cannot read. Such an object stops no watch: it stays in
//! force as it was last read.

use std::net::IpAddr;

use kube::{Resource, ResourceExt, core::DeserializeGuard};
use tracing::warn;

use super::Labels;
use crate::{
    k8s::addresses,
    model::capture::{Action, Entry},
    operator::api::{AnyPolicy, Client, EgressService, ListenPort, ProxyGroup, Selector},
};

/// Of either kind.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    uid: Option<String>,
    group: String,
    /// Only a cluster policy has one.
    pub namespace_selector: Option<Selector>,
    pub pod_selector: Selector,
    pub entries: Vec<Entry>,
    pub is_unreadable: bool,
}

impl Policy {
    pub fn of<K>(object: DeserializeGuard<K>, last: Option<&Self>) -> Option<Self>
    where
        K: Resource<DynamicType = ()>,
        for<'a> &'a K: Into<AnyPolicy<'a>>,
    {
        let uid = object.uid();
        let last = last.filter(|last| last.uid == uid);
        let Some(object) = readable(object) else {
            return Some(Self {
                uid,
                is_unreadable: true,
                ..last.cloned().unwrap_or_default()
            });
        };
        let policy: AnyPolicy = (&object).into();
        let (group, action) = (&policy.spec.proxy_group, policy.action());
        let mut entries = policy.entries(&action);
        // Until the operator has judged an edit, what it had accepted before goes on.
        if let Some(last) = last.filter(|last| action == Action::Wait && last.group == *group) {
            for entry in &mut entries {
                let is_same = |old: &&Entry| old.to == entry.to && old.ports == entry.ports;
                if let Some(old) = last.entries.iter().find(is_same) {
                    entry.action = old.action.clone();
                }
            }
        }
        Some(Self {
            uid,
            group: group.clone(),
            namespace_selector: policy.namespace_selector.cloned(),
            pod_selector: policy.spec.pod_selector.clone(),
            entries,
            is_unreadable: false,
        })
    }
}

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
            name, "cannot read this version of a {kind}, so it is passed over: {cause}"
        );
    };
    object.0.inspect_err(report).ok()
}
