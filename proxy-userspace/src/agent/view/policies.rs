//! What is kept of a policy.
//!
//! A newer release may store one that this release cannot read. That must neither stop the watch
//! nor let the policy's Pods go direct. So what can be read of it is refused, and a part that
//! cannot be read counts as no restriction.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tracing::warn;

use crate::{
    model::capture::{Action, Entry},
    operator::api::{
        AnyPolicy, ClusterEgressPolicy, Destination, EgressPolicy, EgressPolicySpec, PolicyStatus,
        Selector,
    },
};

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = EgressPolicy)]
pub struct PolicyObject {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = ClusterEgressPolicy)]
pub struct ClusterPolicyObject {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

/// Of either kind.
#[derive(Debug, PartialEq)]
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
    pub fn of_namespace(object: PolicyObject, last: Option<&Self>) -> Option<Self> {
        Some(Self::new(
            &object.metadata,
            &object.spec,
            &object.status,
            None,
            last,
        ))
    }

    pub fn of_cluster(object: ClusterPolicyObject, last: Option<&Self>) -> Option<Self> {
        let namespaces = Some(&object.spec["namespaceSelector"]);
        Some(Self::new(
            &object.metadata,
            &object.spec,
            &object.status,
            namespaces,
            last,
        ))
    }

    /// Of one that has been read whole, and of which no earlier version is known.
    pub fn of_read(policy: AnyPolicy<'_>) -> Self {
        let (spec, status) = (json!(policy.spec), json!(policy.status));
        let namespaces = policy.namespace_selector.map(|selector| json!(selector));
        Self::new(policy.metadata, &spec, &status, namespaces.as_ref(), None)
    }

    fn new(
        metadata: &ObjectMeta,
        spec: &Value,
        status: &Value,
        namespaces: Option<&Value>,
        last: Option<&Self>,
    ) -> Self {
        let read = || -> serde_json::Result<(EgressPolicySpec, Option<PolicyStatus>, _)> {
            let namespaces = namespaces.map(Selector::deserialize).transpose()?;
            Ok((
                Deserialize::deserialize(spec)?,
                Deserialize::deserialize(status)?,
                namespaces,
            ))
        };
        let read = read().inspect_err(|cause| {
            let (namespace, name) = (&metadata.namespace, &metadata.name);
            warn!(
                namespace,
                name, "cannot read a policy, so its destinations are refused: {cause}"
            );
        });
        let is_unreadable = read.is_err();
        let (spec, status, namespace_selector) =
            read.unwrap_or_else(|_| (salvage(spec), None, namespaces.map(salvage_selector)));
        let policy = AnyPolicy {
            metadata,
            spec: &spec,
            namespace_selector: namespace_selector.as_ref(),
            status: status.as_ref(),
        };
        let action = if is_unreadable {
            Action::Refuse
        } else {
            policy.action()
        };
        let mut entries = policy.entries(&action);
        // Until the operator has judged an edit, what it had accepted before goes on.
        let last = last.filter(|last| last.uid == metadata.uid && last.group == spec.proxy_group);
        if let Some(last) = last.filter(|_| action == Action::Wait) {
            for entry in &mut entries {
                let is_same = |old: &&Entry| old.to == entry.to && old.ports == entry.ports;
                if let Some(old) = last.entries.iter().find(is_same) {
                    entry.action = old.action.clone();
                }
            }
        }
        Self {
            uid: metadata.uid.clone(),
            group: spec.proxy_group,
            namespace_selector,
            pod_selector: spec.pod_selector,
            entries,
            is_unreadable,
        }
    }
}

fn salvage(spec: &Value) -> EgressPolicySpec {
    let destination = |entry: &Value| -> Destination {
        let widest = || or_default(&json!({"cidr": entry["cidr"], "host": entry["host"]}));
        Destination::deserialize(entry).unwrap_or_else(|_| widest())
    };
    EgressPolicySpec {
        pod_selector: salvage_selector(&spec["podSelector"]),
        to: spec["to"]
            .as_array()
            .into_iter()
            .flatten()
            .map(destination)
            .collect(),
        ..EgressPolicySpec::default()
    }
}

fn salvage_selector(selector: &Value) -> Selector {
    let expressions = selector["matchExpressions"]
        .as_array()
        .into_iter()
        .flatten();
    Selector {
        match_labels: or_default(&selector["matchLabels"]),
        match_expressions: expressions.flat_map(Deserialize::deserialize).collect(),
    }
}

fn or_default<T: DeserializeOwned + Default>(json: &Value) -> T {
    T::deserialize(json).unwrap_or_default()
}
