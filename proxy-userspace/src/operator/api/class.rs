//! `ProxyClass`.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Raw;

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "outfall.dev", version = "v1alpha1", kind = "ProxyClass")]
#[kube(doc = "What a group's Pods look like. Each group that uses it says whether it fits.")]
#[kube(plural = "proxyclasses", derive = "PartialEq", category = "outfall")]
#[serde(rename_all = "camelCase")]
pub struct ProxyClassSpec {
    /// The proxy's image. The default is the operator's. A change is an upgrade in place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512), regex(pattern = "^[!-~]+$"))]
    pub image: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^(Always|IfNotPresent|Never)$"))]
    pub image_pull_policy: Option<String>,
    /// As in a Pod. The default is the operator's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub image_pull_secrets: Vec<Raw>,
    /// Of the proxy's container. Unless memory is given, it is derived from flows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<Raw>,
    /// The size of each proxy's flow table. The default is 262144.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 16, max = 16_777_216), extend("format" = "int32"))]
    pub flows: Option<u32>,
    /// For health checks and metrics. The default is 9002. Listen ports begin at 10000.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1024, max = 9999), extend("format" = "int32"))]
    pub http_port: Option<u16>,
    /// Of the Pods.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Of the Pods.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Raw>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Raw>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub topology_spread_constraints: Vec<Raw>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime_class_name: Option<String>,
    /// Merged over the proxy container's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub security_context: Option<Raw>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_security_context: Option<Raw>,
    /// More variables for the proxy's container.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<Raw>,
    /// A tunnel belongs here, with restartPolicy: Always, so that it outlives the drain.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extra_init_containers: Vec<Raw>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extra_containers: Vec<Raw>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extra_volumes: Vec<Raw>,
    /// For the proxy's container.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extra_volume_mounts: Vec<Raw>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics: Option<ClassMetrics>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ClassMetrics {
    /// Make a headless Service that lists each of the group's Pods once, for scraping.
    #[serde(default)]
    pub enabled: bool,
    /// Of that Service.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Show status and metrics to callers that do not send the UID of the Pod as their key.
    #[serde(default)]
    pub public: bool,
}
