//! The kinds that only the endpoint watch reads, as slim as those of [`crate::k8s::objects`].

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{core::v1 as core_v1, discovery::v1 as discovery_v1},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::Resource;
use serde::Deserialize;

use crate::k8s::objects::slim_metadata;

/// The label that ties an EndpointSlice to its Service.
pub const SERVICE_LABEL: &str = "kubernetes.io/service-name";

#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = core_v1::Service)]
#[serde(default)]
pub struct Service {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: ServiceSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    #[serde(rename = "clusterIPs")]
    pub cluster_ips: Vec<String>,
    pub r#type: String,
    pub selector: BTreeMap<String, String>,
    pub ports: Vec<NamedPort>,
    pub internal_traffic_policy: String,
    pub external_traffic_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NamedPort {
    pub name: String,
    pub port: Option<u16>,
}

/// Its empty lists are written as `null`.
#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = discovery_v1::EndpointSlice)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointSlice {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub address_type: String,
    pub endpoints: Option<Vec<Endpoint>>,
    pub ports: Option<Vec<NamedPort>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoint {
    pub addresses: Vec<String>,
    pub conditions: Conditions,
    pub node_name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Conditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}
