//! `EgressService`.

use std::{borrow::Cow, collections::BTreeMap};

use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::{Condition, Selector, values};
use crate::model::Protocol;

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "outfall.dev", version = "v1alpha1", kind = "EgressService")]
#[kube(doc = "A target outside the cluster, which workloads reach as NAME.NAMESPACE.svc.")]
#[kube(namespaced, status = "EgressServiceStatus", derive = "PartialEq")]
#[kube(category = "outfall", shortname = "egress")]
#[serde(rename_all = "camelCase")]
pub struct EgressServiceSpec {
    /// The ProxyGroup that carries the traffic.
    #[schemars(length(max = 63), regex(pattern = values::LABEL))]
    pub proxy_group: String,
    /// An IP address or a DNS name.
    #[schemars(length(min = 1, max = 254), extend("x-kubernetes-validations" = [
        {
            "rule": "isIP(self) || self.matches('^([A-Za-z0-9_][-A-Za-z0-9_]*[.]?)+$')",
            "message": "write an IP address or a DNS name, with no scheme and no port",
        },
        {
            "rule": "!isIP(self) || ip(self).isGlobalUnicast()",
            "message": "a target cannot be loopback, link-local, multicast or unspecified",
        },
    ]))]
    pub target: String,
    #[schemars(length(min = 1, max = 64), extend("x-kubernetes-validations" = values::distinct_ports()))]
    pub ports: Vec<ServicePort>,
    /// Who may connect: CIDRs, and entries like {namespace: NAME} for a namespace's Pods. In a group
    /// with allowPolicies such an entry may have a podSelector. Absent admits the Pods of this
    /// namespace, and empty admits nobody.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256))]
    pub allow_from: Option<Vec<Client>>,
    /// The most connections that each proxy carries for it. The group may cap it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 16_777_216), extend("format" = "int32"))]
    pub max_connections: Option<u32>,
    /// The only interface that its packets may leave by. The group must grant it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = values::INTERFACE))]
    pub via: Option<String>,
    /// The address that the target sees. The group must grant it. In a group with addresses it is
    /// one of those, and in another only the proxies that have it get connections.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 45), extend("x-kubernetes-validations" = [{
        "rule": "isIP(self)",
        "message": "write one IP address",
    }]))]
    pub source_address: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServicePort {
    /// The default is as in tcp-5432.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), regex(pattern = values::LABEL))]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self != 'health'",
        "message": "the name health is taken by the proxies' own port",
    }]))]
    pub name: Option<String>,
    #[serde(default = "values::default_protocol")]
    #[schemars(schema_with = "values::protocol")]
    pub protocol: Protocol,
    /// The port that clients dial.
    #[schemars(range(min = 1, max = 65535), extend("format" = "int32"))]
    pub port: u16,
    /// The port on the target. The default is port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65535), extend("format" = "int32"))]
    pub target_port: Option<u16>,
}

impl EgressService {
    /// Whether `allowFrom` names a Pod by its namespace and labels. The proxies judge the CIDRs.
    pub fn admits(&self, namespace: &str, labels: &BTreeMap<String, String>) -> bool {
        let own = self.metadata.namespace.as_deref();
        let names = |client: &Client| match client {
            Client::Pods(pods) => {
                let mut selector = pods.pod_selector.iter();
                pods.namespace.as_deref().or(own) == Some(namespace)
                    && selector.all(|selector| selector.matches(labels))
            }
            Client::Network(_) | Client::Other(_) => false,
        };
        match &self.spec.allow_from {
            Some(clients) => clients.iter().any(names),
            None => own == Some(namespace),
        }
    }
}

/// An entry of `allowFrom`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Client {
    /// A CIDR or an address, not yet checked.
    Network(String),
    Pods(ClientPods),
    /// A schema cannot say "text or object", so the API server also admits a number, say.
    Other(serde_json::Value),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct ClientPods {
    /// The default is the resource's own.
    pub namespace: Option<String>,
    pub pod_selector: Option<Selector>,
}

impl JsonSchema for Client {
    fn schema_name() -> Cow<'static, str> {
        "Client".into()
    }

    /// With no `type`, each keyword applies to the values of its own kind.
    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-preserve-unknown-fields": true,
            "pattern": values::NETWORK,
            "maxLength": 49,
            // Unknown keys are kept here, and a misspelt podSelector must not admit the namespace.
            "anyOf": [
                {"required": ["namespace"], "maxProperties": 1},
                {"required": ["podSelector"], "maxProperties": 1},
                {"required": ["namespace", "podSelector"], "maxProperties": 2},
            ],
            "properties": {
                "namespace": {"type": "string", "maxLength": 63, "pattern": values::LABEL},
                "podSelector": Selector::json_schema(generator),
            },
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EgressServiceStatus {
    #[serde(flatten)]
    pub common: CommonStatus,
    /// What clients dial, as HOST:PORT with the first of its ports.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    /// The source address that the target sees, or several with commas between them. Where they
    /// are not fixed, or more than four, it says in words whose they are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The agents wrap its clients' packets, and tell the proxies which Pods allowFrom names.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub wrapped: bool,
    /// While it is wrapped, the group that carries it. In a move that is still the old one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy_group: Option<String>,
    /// While it is wrapped, the addresses that its name resolves to.
    #[serde(default, rename = "clusterIPs", skip_serializing_if = "Vec::is_empty")]
    pub cluster_ips: Vec<String>,
}

// An IngressService has it too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommonStatus {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready comes first. Each of the others tells of a problem, and is there only while that lasts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// Where the proxies listen for each port.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<ListenPort>,
    /// How many proxies serve it.
    #[serde(default)]
    pub proxies: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ListenPort {
    #[schemars(schema_with = "values::protocol")]
    pub protocol: Protocol,
    #[schemars(extend("format" = "int32"))]
    pub port: u16,
    #[schemars(extend("format" = "int32"))]
    pub listen_port: u16,
}
