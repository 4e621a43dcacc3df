//! `IngressService`.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CommonStatus, ServicePort, values};
use crate::model::Protocol;

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "outfall.dev", version = "v1alpha1", kind = "IngressService")]
#[kube(doc = "A Service of this namespace, which clients outside reach at a group's address.")]
#[kube(namespaced, status = "IngressServiceStatus", derive = "PartialEq")]
#[kube(category = "outfall")]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.ports) || (oldSelf.hasValue() && !has(oldSelf.value().ports))",
    "optionalOldSelf": true,
    "message": "ports is required: list each port to publish",
}]))]
pub struct IngressServiceSpec {
    /// The ProxyGroup, of type ingress, that carries the traffic.
    #[schemars(length(max = 63), regex(pattern = values::LABEL))]
    pub proxy_group: String,
    /// The name of a Service in this namespace. It needs a ClusterIP.
    #[schemars(length(max = 63), regex(pattern = values::LABEL))]
    pub service: String,
    /// Each port is one of the group's address, and its targetPort one of that Service. It is
    /// required. A resource that was stored without it keeps the ports that it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64), extend("x-kubernetes-validations" = values::distinct_ports()))]
    pub ports: Option<Vec<ServicePort>>,
    /// The CIDRs or addresses that may connect. Absent admits anyone, and empty admits nobody. The
    /// group needs externalTrafficPolicy: Local, or its proxies would see only the nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "values::networks")]
    pub allow_from: Option<Vec<String>>,
    /// The most connections that each proxy carries for it. The group may cap it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 16_777_216), extend("format" = "int32"))]
    pub max_connections: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IngressServiceStatus {
    #[serde(flatten)]
    pub common: CommonStatus,
    /// Where clients reach each port.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub entrances: Vec<ExternalPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ExternalPort {
    #[schemars(schema_with = "values::protocol")]
    pub protocol: Protocol,
    #[schemars(extend("format" = "int32"))]
    pub port: u16,
    /// HOST:PORT at the balancer, or with a NodePort at one of the nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_port: Option<i32>,
}
