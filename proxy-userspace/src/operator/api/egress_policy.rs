//! `EgressPolicy` and `ClusterEgressPolicy`, and how the operator and the agents both read them.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Condition, Selector, values};
use crate::{
    config,
    model::{
        Port, Protocol,
        capture::{Action, Entry, Scope, To},
        tenancy::TargetRule,
    },
};

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "outfall.dev", version = "v1alpha1", kind = "EgressPolicy")]
#[kube(doc = "Sends what some Pods of this namespace send to some destinations through a group.")]
#[kube(namespaced, status = "PolicyStatus", derive = "PartialEq")]
#[kube(plural = "egresspolicies", category = "outfall")]
#[serde(rename_all = "camelCase")]
pub struct EgressPolicySpec {
    /// The ProxyGroup that carries the traffic. It needs addresses and allowPolicies.
    #[schemars(length(max = 63), regex(pattern = values::LABEL))]
    pub proxy_group: String,
    /// The Pods whose connections it takes. {} selects all.
    pub pod_selector: Selector,
    /// The destinations that they reach through the group.
    #[schemars(length(min = 1, max = 256))]
    pub to: Vec<Destination>,
    /// The one of the group's addresses that targets see. The default is the first of the family.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 45), extend("x-kubernetes-validations" = [{
        "rule": "isIP(self)",
        "message": "write one IP address",
    }]))]
    pub source_address: Option<String>,
}

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "outfall.dev", version = "v1alpha1")]
#[kube(kind = "ClusterEgressPolicy", plural = "clusteregresspolicies")]
#[kube(doc = "An EgressPolicy for the Pods of several namespaces, which wins over their own.")]
#[kube(status = "PolicyStatus", derive = "PartialEq", category = "outfall")]
#[serde(rename_all = "camelCase")]
pub struct ClusterEgressPolicySpec {
    /// The namespaces whose Pods it selects from. {} selects all.
    pub namespace_selector: Selector,
    #[serde(flatten)]
    pub common: EgressPolicySpec,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "has(self.cidr) != has(self.host)",
        "message": "write either cidr or host",
    },
    {
        "rule": "!has(self.except) || (has(self.cidr) && self.except.all(e, !isCIDR(e) || !isCIDR(self.cidr) || (e != self.cidr && cidr(self.cidr).containsCIDR(e))))",
        "message": "each entry of except must be a smaller part of cidr",
    },
]))]
pub struct Destination {
    /// A network, as in 203.0.113.0/24.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "values::cidr")]
    pub cidr: Option<String>,
    /// The parts of cidr that are left out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "values::cidrs", extend("maxItems" = 32))]
    pub except: Vec<String>,
    /// A DNS name, or *.DOMAIN for every name under a domain but not the domain itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "values::host")]
    pub host: Option<String>,
    /// The default is every port of TCP and UDP, and ping.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub ports: Vec<DestinationPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct DestinationPort {
    #[serde(default = "values::default_protocol")]
    #[schemars(schema_with = "values::protocol")]
    pub protocol: Protocol,
    #[schemars(range(min = 1, max = 65535), extend("format" = "int32"))]
    pub port: u16,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PolicyStatus {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// How many Pods it selects. It may be some seconds behind.
    #[serde(default)]
    pub pods: i32,
    /// The source address that the destinations see. With one for each family, a comma parts them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// What the agents call it towards the group's proxies. A policy that is refused has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65535), extend("format" = "int32"))]
    pub number: Option<u16>,
}

impl Destination {
    /// With the host in lower case and without its trailing dot. The error names the bad value.
    pub fn read(&self) -> Result<(To, Vec<(Protocol, Port)>), String> {
        let network = |text: &String| {
            let network = config::target_rule(text).and_then(|rule| rule.network());
            network.ok_or_else(|| format!("{text:?} is no CIDR; write it as in 203.0.113.0/24"))
        };
        let to = match (&self.cidr, &self.host) {
            (Some(cidr), None) => To::Network {
                cidr: network(cidr)?,
                except: self.except.iter().map(network).collect::<Result<_, _>>()?,
            },
            (None, Some(host)) => match config::target_rule(host) {
                Some(TargetRule::Name(name)) => To::Name(name),
                Some(TargetRule::Domain(domain)) => To::Domain(domain),
                Some(TargetRule::Network(_)) | None => {
                    return Err(format!("{host:?}{}", values::NO_HOST));
                }
            },
            _ => return Err("write either cidr or host".into()),
        };
        let port = |asked: &DestinationPort| Some((asked.protocol, Port::new(asked.port)?));
        let ports = self.ports.iter().map(port).collect::<Option<_>>();
        Ok((to, ports.ok_or("0 is no port")?))
    }
}

/// A policy of either kind.
#[derive(Clone, Copy, Debug)]
pub struct AnyPolicy<'a> {
    pub metadata: &'a ObjectMeta,
    pub spec: &'a EgressPolicySpec,
    /// Only a ClusterEgressPolicy has one.
    pub namespace_selector: Option<&'a Selector>,
    pub status: Option<&'a PolicyStatus>,
}

impl<'a> From<&'a EgressPolicy> for AnyPolicy<'a> {
    fn from(policy: &'a EgressPolicy) -> Self {
        Self {
            metadata: &policy.metadata,
            spec: &policy.spec,
            namespace_selector: None,
            status: policy.status.as_ref(),
        }
    }
}

impl<'a> From<&'a ClusterEgressPolicy> for AnyPolicy<'a> {
    fn from(policy: &'a ClusterEgressPolicy) -> Self {
        Self {
            metadata: &policy.metadata,
            spec: &policy.spec.common,
            namespace_selector: Some(&policy.spec.namespace_selector),
            status: policy.status.as_ref(),
        }
    }
}

impl AnyPolicy<'_> {
    /// Whether it selects from the Pods of the namespace with this name and these labels.
    pub fn covers(&self, namespace: &str, labels: &BTreeMap<String, String>) -> bool {
        match self.namespace_selector {
            Some(selector) => selector.matches(labels),
            None => self.metadata.namespace.as_deref() == Some(namespace),
        }
    }

    /// What its status asks of the agents. A number is good only for the generation that the
    /// operator has judged, since an edit may name another group, or a host that is not allowed.
    pub fn action(&self) -> Action {
        let is_current = |status: &&PolicyStatus| {
            status.observed_generation.is_some()
                && status.observed_generation == self.metadata.generation
        };
        match self.status.filter(is_current).map(|status| status.number) {
            Some(Some(number)) => Action::Policy {
                gateway: self.spec.proxy_group.clone(),
                number,
            },
            Some(None) => Action::Refuse,
            None => Action::Wait,
        }
    }

    /// One for each entry of `to` that can be read. The operator refuses a policy that has others.
    pub fn entries(&self, action: &Action) -> Vec<Entry> {
        let created = self.metadata.creation_timestamp.as_ref();
        let created = created.and_then(|time| time.0.as_second().try_into().ok());
        let entry = |(to, ports)| Entry {
            to,
            ports,
            scope: (self.namespace_selector).map_or(Scope::Namespace, |_| Scope::Cluster),
            created: created.unwrap_or_default(),
            action: action.clone(),
        };
        let read = self.spec.to.iter().flat_map(Destination::read);
        read.map(entry).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn read(destination: Value) -> Result<(To, Vec<(Protocol, Port)>), String> {
        from_value::<Destination>(destination).unwrap().read()
    }

    #[test]
    fn a_host_is_normalised_and_a_port_is_tcp_unless_it_says_otherwise() {
        let https = vec![(Protocol::Tcp, Port::new(443).unwrap())];
        assert_eq!(
            read(json!({"host": "API.Partner.example.", "ports": [{"port": 443}]})),
            Ok((To::Name("api.partner.example".into()), https))
        );
        assert_eq!(
            read(json!({"host": "*.Partner.example."})),
            Ok((To::Domain("partner.example".into()), Vec::new()))
        );
    }

    #[test]
    fn a_bad_host_is_refused_by_name() {
        for host in ["*", "a.*.example", "a..b", "https://a.b", "192.0.2.1", ""] {
            let why = read(json!({"host": host})).unwrap_err();
            assert!(why.starts_with(&format!("{host:?} is no DNS")), "{why}");
        }
    }

    #[test]
    fn a_status_counts_only_for_the_generation_that_it_is_about() {
        let action = |status: Value| {
            let spec = json!({"proxyGroup": "shared", "podSelector": {}, "to": []});
            let policy = json!({"metadata": {"generation": 2}, "spec": spec, "status": status});
            AnyPolicy::from(&from_value::<EgressPolicy>(policy).unwrap()).action()
        };
        let (gateway, number) = ("shared".into(), 7);
        let accepted = action(json!({"observedGeneration": 2, "number": 7}));
        assert_eq!(accepted, Action::Policy { gateway, number });
        assert_eq!(action(json!({"observedGeneration": 2})), Action::Refuse);
        let edited = action(json!({"observedGeneration": 1, "number": 7}));
        assert_eq!(edited, Action::Wait);
        assert_eq!(action(Value::Null), Action::Wait);
    }
}
