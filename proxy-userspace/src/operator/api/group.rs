//! `ProxyGroup`.

use std::{borrow::Cow, collections::BTreeMap, net::IpAddr};

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Announce, Condition, FloatingAddress, KubeApiServer, NotReady, values};
use crate::model::Protocol;

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "outfall.dev", version = "v1alpha1", kind = "ProxyGroup")]
#[kube(doc = "Proxies that serve the same Services, and who may use them.")]
#[kube(
    status = "ProxyGroupStatus",
    derive = "PartialEq",
    category = "outfall"
)]
#[kube(scale(
    spec_replicas_path = ".spec.replicas",
    status_replicas_path = ".status.replicas",
    label_selector_path = ".status.selector"
))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "!self.hostNetwork || self.perNode",
        "message": "hostNetwork needs perNode: true, since a Pod must be replaced on its own node",
    },
    {
        "rule": "!self.hostNetwork || self.type == 'egress'",
        "message": "hostNetwork is for type egress; set service.type to be reached at the nodes",
    },
    {
        "rule": "self.hostNetwork || !(has(self.addresses) || has(self.announce))",
        "message": "addresses and announce need perNode: true and hostNetwork: true",
    },
    {
        "rule": "!has(self.allowPolicies) || !self.allowPolicies || (has(self.addresses) && size(self.addresses) > 0)",
        "message": "allowPolicies needs addresses, since the agents send to those",
    },
    {
        "rule": "!has(self.service) || self.type != 'egress'",
        "message": "service is for the types ingress and kube-apiserver",
    },
    {
        "rule": "self.type != 'ingress' || !has(self.service) || !has(self.service.type) || self.service.type != 'ClusterIP'",
        "message": "type ingress needs a service.type of LoadBalancer or NodePort",
    },
    {
        "rule": "!has(self.kubeAPIServer) || self.type == 'kube-apiserver'",
        "message": "kubeAPIServer needs type: kube-apiserver",
    },
    {
        "rule": "self.type != 'kube-apiserver' || !(has(self.allowedNamespaces) || has(self.allowedTargets) || has(self.maxConnections))",
        "message": "allowedNamespaces, allowedTargets and maxConnections limit Services, and type kube-apiserver has none",
    },
    {
        "rule": "self.type == 'egress' || !(has(self.deniedTargets) || has(self.grants))",
        "message": "deniedTargets and grants are for type egress",
    },
    {
        "rule": "self.type != 'ingress' || has(self.allowedNamespaces) || (oldSelf.hasValue() && !has(oldSelf.value().allowedNamespaces))",
        "optionalOldSelf": true,
        "message": "type ingress needs allowedNamespaces: list the namespaces that may publish at its address",
    },
    {
        "rule": "!has(self.service) || !has(self.service.loadBalancerSourceRanges) || (has(self.service.type) ? self.service.type == 'LoadBalancer' : self.type == 'ingress')",
        "message": "service.loadBalancerSourceRanges needs service.type: LoadBalancer",
    },
    {
        "rule": "!has(self.service) || !has(self.service.protocols) || self.type == 'ingress'",
        "message": "service.protocols is for type ingress",
    },
    {
        "rule": "(has(self.kubeAPIServer) ? self.kubeAPIServer.mode : 'auth') == (has(oldSelf.kubeAPIServer) ? oldSelf.kubeAPIServer.mode : 'auth')",
        "message": "kubeAPIServer.mode is immutable, since callers would lose their identity; make another group",
    },
]))]
pub struct ProxyGroupSpec {
    /// What the proxies do. It cannot be changed.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self == oldSelf",
        "message": "type is immutable; make another group",
    }]))]
    pub r#type: GroupType,
    /// How many proxies run, unless perNode is set.
    #[serde(default = "default_replicas")]
    #[schemars(range(min = 0, max = 1000))]
    pub replicas: i32,
    /// Run one proxy on each node that the class allows. It cannot be changed.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self == oldSelf",
        "message": "perNode is immutable; make another group and move the Services to it",
    }]))]
    pub per_node: bool,
    /// Run in the node's network namespace, so that targets see its address. It cannot be changed.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "self == oldSelf",
        "message": "hostNetwork is immutable; make another group and move the Services to it",
    }]))]
    pub host_network: bool,
    /// Floating addresses. One proxy at a time owns them all, targets see them, and connections
    /// move with them. Each must be unused, and reachable from every node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "values::floating_addresses")]
    pub addresses: Vec<String>,
    /// How the owner draws the traffic of the addresses to its node. The default is mode L2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub announce: Option<Announce>,
    /// Lets EgressPolicies and ClusterEgressPolicies use the group, and has the agents vouch for the
    /// clients of its EgressServices. NetworkPolicies then see only UDP to its addresses.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_policies: bool,
    /// The ProxyClass that shapes the Pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub proxy_class: Option<String>,
    /// How long a proxy waits before it exits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drain: Option<Drain>,
    /// The namespaces that may use the group. Type ingress requires it. Otherwise absent allows
    /// all, and empty allows none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 4096), inner(length(max = 63), regex(pattern = values::LABEL)))]
    pub allowed_namespaces: Option<Vec<String>>,
    /// The only targets allowed: CIDRs, addresses, DNS names, and names like *.example.com. Absent
    /// allows all but the cluster's own addresses and the clouds' metadata addresses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "values::targets")]
    pub allowed_targets: Option<Vec<String>>,
    /// Targets that are refused, whatever allowedTargets says. The entries have the same forms.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "values::targets")]
    pub denied_targets: Vec<String>,
    /// Which namespaces may use which via and sourceAddress. By default none may use any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub grants: Vec<Grant>,
    /// The cap on each Service's maxConnections, and its default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 16_777_216), extend("format" = "int32"))]
    pub max_connections: Option<u32>,
    /// How clients outside reach a group of type ingress or kube-apiserver.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<GroupService>,
    /// The settings of type kube-apiserver.
    #[serde(
        default,
        rename = "kubeAPIServer",
        skip_serializing_if = "Option::is_none"
    )]
    pub kube_api_server: Option<KubeApiServer>,
}

fn default_replicas() -> i32 {
    2
}

/// Gives some namespaces the use of interfaces and source addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    #[schemars(length(min = 1, max = 256), inner(length(max = 63), regex(pattern = values::LABEL)))]
    pub namespaces: Vec<String>,
    /// The interfaces that their EgressServices may name as via.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(regex(pattern = values::INTERFACE)))]
    pub via: Vec<String>,
    /// The addresses that their EgressServices and EgressPolicies may name as sourceAddress.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "values::addresses")]
    pub source_addresses: Vec<String>,
}

impl ProxyGroupSpec {
    /// A required field that a stored group may be without.
    pub fn lack(&self) -> Option<NotReady> {
        let why = "it publishes nothing until spec.allowedNamespaces is set";
        (self.r#type == GroupType::Ingress && self.allowed_namespaces.is_none())
            .then(|| NotReady::new("NoNamespaces", why))
    }

    /// In their order. Two spellings of one address count once.
    pub fn floating_addresses(&self) -> Vec<IpAddr> {
        let mut addresses = Vec::new();
        for address in self.addresses.iter().filter_map(|text| text.parse().ok()) {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        addresses
    }

    pub fn api_server(&self) -> Cow<'_, KubeApiServer> {
        (self.kube_api_server.as_ref()).map_or_else(Cow::default, Cow::Borrowed)
    }

    pub fn is_local(&self) -> bool {
        let policy = self
            .service
            .as_ref()
            .map(|service| service.external_traffic_policy);
        policy == Some(TrafficPolicy::Local)
    }

    /// What leads to the group from outside, if anything does.
    pub fn service_type(&self) -> ServiceType {
        let given = self.service.as_ref().and_then(|service| service.r#type);
        given.unwrap_or(match self.r#type {
            GroupType::Ingress => ServiceType::LoadBalancer,
            GroupType::Egress | GroupType::KubeApiserver => ServiceType::ClusterIP,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GroupService {
    /// The default is LoadBalancer for ingress, and ClusterIP for kube-apiserver.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub r#type: Option<ServiceType>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    /// With Local the proxies see the clients' own addresses, and only their nodes take traffic.
    #[serde(default)]
    pub external_traffic_policy: TrafficPolicy,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 317))]
    pub load_balancer_class: Option<String>,
    /// The CIDRs that the balancer admits. The default is anyone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "values::cidrs")]
    pub load_balancer_source_ranges: Vec<String>,
    /// The protocols that teams may publish. The default is TCP for a LoadBalancer, since many
    /// take no further change once they have ports of both, and both for a NodePort.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "values::protocols")]
    pub protocols: Option<Vec<Protocol>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ServiceType {
    ClusterIP,
    NodePort,
    LoadBalancer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TrafficPolicy {
    #[default]
    Cluster,
    Local,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum GroupType {
    #[default]
    Egress,
    Ingress,
    KubeApiserver,
}

impl GroupType {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Egress => "egress",
            Self::Ingress => "ingress",
            Self::KubeApiserver => "kube-apiserver",
        }
    }
}

// It serializes as the `drain` of a gateway's config.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "!has(self.deadline) || duration(self.deadline) > duration('0s')",
        "message": "deadline must be above zero",
    },
    {
        "rule": "!has(self.closeIdleAfter) || duration(self.closeIdleAfter) > duration('0s')",
        "message": "closeIdleAfter must be above zero; leave it out for never",
    },
]))]
pub struct Drain {
    /// The longest a drain waits. The default is 5m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "values::duration")]
    pub deadline: Option<String>,
    /// How long no new flow may come once a proxy is no longer routed. The default is 10s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "values::duration")]
    pub quiet_period: Option<String>,
    /// The quiet time after which a drain gives up on routing. The default is 30s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "values::duration")]
    pub give_up_after: Option<String>,
    /// A drain resets flows that have been idle for this long. The default is never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "values::duration")]
    pub close_idle_after: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProxyGroupStatus {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// Where the Pods run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The label selector of the Pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,
    /// How many Pods there should be.
    #[serde(default)]
    pub desired_replicas: i32,
    /// How many Pods there are.
    #[serde(default)]
    pub replicas: i32,
    #[serde(default)]
    pub ready_replicas: i32,
    /// How many Pods are as the group and its class now say.
    #[serde(default)]
    pub updated_replicas: i32,
    /// The hash of the group's current config, as a proxy's /status shows it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_hash: Option<String>,
    /// How many Pods have applied that config.
    #[serde(default)]
    pub configured_replicas: i32,
    /// The floating addresses that are in force, and where they are.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<FloatingAddress>,
    /// The addresses that targets see: the floating ones, or else the proxies' own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub source_addresses: Vec<String>,
    /// Where a group of type kube-apiserver serves the API.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The CA of its certificate, as PEM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<String>,
    /// A name in the certificate that the operator has issued, for kubectl's tls-server-name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server_name: Option<String>,
}
