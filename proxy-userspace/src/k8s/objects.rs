//! The few fields of Pods and nodes that a proxy reads. The rest is skipped in parsing, so a node's
//! list of images, say, takes no memory.

use std::{collections::BTreeMap, fmt::Debug, net::IpAddr};

pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference as Owner;
use k8s_openapi::{
    api::{apps::v1::DaemonSet, core::v1 as core_v1},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
/// Since its version 1, and before.
const KARPENTER_TAINTS: [&str; 2] = ["karpenter.sh/disrupted", "karpenter.sh/disruption"];
const SHUTDOWN_TAINTS: [&str; 2] = [
    "node.kubernetes.io/out-of-service",
    "node.cloudprovider.kubernetes.io/shutdown",
];

/// A kind of object that can be read and watched.
pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}

impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static>
    Object for K
{
}

/// Passes over annotations and managed fields, which are most of an object's metadata.
pub fn slim_metadata<'de, D: Deserializer<'de>>(metadata: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Slim {
        name: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        labels: Option<BTreeMap<String, String>>,
        owner_references: Option<Vec<Owner>>,
        deletion_timestamp: Option<Time>,
        deletion_grace_period_seconds: Option<i64>,
    }
    Slim::deserialize(metadata).map(|slim| ObjectMeta {
        name: slim.name,
        uid: slim.uid,
        resource_version: slim.resource_version,
        labels: slim.labels,
        owner_references: slim.owner_references,
        deletion_timestamp: slim.deletion_timestamp,
        deletion_grace_period_seconds: slim.deletion_grace_period_seconds,
        ..ObjectMeta::default()
    })
}

/// The spec of the Pods that a DaemonSet makes.
pub fn pod_template(daemon_set: &DaemonSet) -> Option<&core_v1::PodSpec> {
    daemon_set.spec.as_ref()?.template.spec.as_ref()
}

#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = core_v1::Pod)]
#[serde(default)]
pub struct Pod {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,

    containers: Vec<Container>,
    init_containers: Vec<Container>,
    restart_policy: String,
    active_deadline_seconds: Option<u64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Container {
    image: String,
    ports: Vec<ContainerPort>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerPort {
    name: String,
    container_port: u16,
}

#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = core_v1::Node)]
#[serde(default)]
pub struct Node {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    spec: NodeSpec,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
    taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    #[serde(default)]
    reason: String,
}

#[derive(Clone, Debug, Deserialize)]
struct PodIp {
    ip: String,
}

impl Status {
    fn holding(&self, kind: &str) -> Option<&Condition> {
        (self.conditions.iter())
            .find(|condition| condition.r#type == kind && condition.status == "True")
    }

    fn is_ready(&self) -> bool {
        self.holding("Ready").is_some()
    }
}

impl Pod {
    /// The object that controls it, if that is of this kind.
    pub fn controller(&self, kind: &str) -> Option<&Owner> {
        let mut owners = self.owner_references().iter();
        owners.find(|owner| owner.controller == Some(true) && owner.kind == kind)
    }

    /// Why it is about to be evicted or preempted.
    pub fn disruption(&self) -> Option<&str> {
        Some(&self.status.holding("DisruptionTarget")?.reason)
    }

    pub fn always_restarts(&self) -> bool {
        self.spec.restart_policy == "Always" && self.spec.active_deadline_seconds.is_none()
    }

    pub fn images(&self) -> Vec<String> {
        let containers = (self.spec.containers.iter()).chain(&self.spec.init_containers);
        containers
            .map(|container| container.image.clone())
            .collect()
    }

    /// Whether its Services send it new connections.
    pub fn takes_traffic(&self) -> bool {
        self.status.is_ready() && self.metadata.deletion_timestamp.is_none()
    }

    /// None once it has ended, since another Pod may have them by then.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let has_ended = matches!(&*self.status.phase, "Succeeded" | "Failed");
        let held = self.status.pod_ips.iter().filter(move |_| !has_ended);
        held.filter_map(|entry| entry.ip.parse().ok())
    }

    pub fn port_named(&self, name: &str) -> Option<u16> {
        let mut ports = self
            .spec
            .containers
            .iter()
            .flat_map(|container| &container.ports);
        Some(ports.find(|port| port.name == name)?.container_port)
    }
}

impl Node {
    /// Whether its owner or its cloud says that the machine is off.
    pub fn is_shut_down(&self) -> bool {
        !self.is_ready() && SHUTDOWN_TAINTS.iter().any(|key| self.has_taint(key))
    }

    pub fn is_ready(&self) -> bool {
        self.status.is_ready()
    }

    /// A shortage for which kubelet evicts Pods.
    pub fn pressure(&self) -> Option<&'static str> {
        let mut kinds = ["MemoryPressure", "DiskPressure", "PIDPressure"].into_iter();
        kinds.find(|kind| self.status.holding(kind).is_some())
    }

    pub fn taints(&self) -> &[Taint] {
        &self.spec.taints
    }

    pub fn is_leaving(&self) -> bool {
        self.metadata.deletion_timestamp.is_some() || self.has_taint(AUTOSCALER_TAINT)
    }

    pub fn is_cordoned(&self) -> bool {
        self.spec.unschedulable || KARPENTER_TAINTS.iter().any(|key| self.has_taint(key))
    }

    pub fn is_healthy(&self) -> bool {
        self.status.is_ready() && !self.is_leaving() && !self.is_cordoned()
    }

    fn has_taint(&self, key: &str) -> bool {
        self.spec.taints.iter().any(|taint| taint.key == key)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn ready(status: &str) -> Value {
        let other = json!({"type": "Other", "status": "True"});
        json!({"conditions": [other, {"type": "Ready", "status": status}]})
    }

    fn deleted() -> Value {
        json!({"deletionTimestamp": "2026-01-01T00:00:00Z"})
    }

    #[test]
    fn a_node_is_leaving_cordoned_or_healthy_by_its_marks() {
        let read = |key: &str, value: Value| {
            let mut node = json!({"status": ready("True")});
            node[key] = value;
            let node: Node = from_value(node).unwrap();
            [node.is_leaving(), node.is_cordoned(), node.is_healthy()]
        };
        let tainted = |key| read("spec", json!({"taints": [{"key": key}]}));
        let (leaving, cordoned) = ([true, false, false], [false, true, false]);
        assert_eq!(read("metadata", deleted()), leaving);
        assert_eq!(tainted("ToBeDeletedByClusterAutoscaler"), leaving);
        assert_eq!(read("spec", json!({"unschedulable": true})), cordoned);
        assert_eq!(tainted("karpenter.sh/disrupted"), cordoned);
        assert_eq!(read("status", ready("Unknown")), [false; 3]);
        let mere_candidate = tainted("DeletionCandidateOfClusterAutoscaler");
        assert_eq!(mere_candidate, [false, false, true]);
    }

    #[test]
    fn only_a_ready_pod_that_stays_takes_traffic() {
        let takes = |pod| from_value::<Pod>(pod).unwrap().takes_traffic();
        assert!(takes(json!({"status": ready("True")})));
        assert!(!takes(json!({"status": ready("False")})));
        assert!(!takes(
            json!({"status": ready("True"), "metadata": deleted()})
        ));
        assert!(!takes(json!({})));
    }
}
