//! Finds the Kubernetes Service behind a `healthCheck` URL, if a marker can speak for it.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use kube::ResourceExt;

use super::{objects::Service, withdrawal::Policy};
use crate::{drain::HealthCheck, k8s::watch::Table, model::Family};

/// kube-proxy leaves a Service with this label to another program.
const OTHER_PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";

/// What matters of a Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceInfo {
    addresses: Vec<IpAddr>,
    pub first_port: String,
    local: bool,
    selector: BTreeMap<String, String>,
    /// It is a NodePort or a LoadBalancer.
    pub is_external: bool,
    /// Why its slices do not tell what is routed here.
    obstacle: Option<&'static str>,
}

impl ServiceInfo {
    pub fn of(service: &Service) -> Self {
        let spec = &service.spec;
        let addresses = spec.cluster_ips.iter().filter_map(|ip| ip.parse().ok());
        let addresses: Vec<_> = addresses.collect();
        let obstacle = if addresses.is_empty() {
            Some("has no ClusterIP")
        } else if spec.selector.is_empty() {
            Some("has no selector")
        } else if service.labels().contains_key(OTHER_PROXY_LABEL) {
            Some("is routed by another service proxy")
        } else if spec.external_traffic_policy == "Local" {
            Some("has externalTrafficPolicy: Local, which load balancers follow at their own pace")
        } else {
            None
        };
        Self {
            addresses,
            first_port: (spec.ports.first().map(|port| port.name.clone())).unwrap_or_default(),
            local: spec.internal_traffic_policy == "Local",
            selector: spec.selector.clone(),
            is_external: matches!(&*spec.r#type, "NodePort" | "LoadBalancer"),
            obstacle,
        }
    }

    pub fn has(&self, family: Family) -> bool {
        self.addresses.iter().any(|&ip| Family::of(ip) == family)
    }
}

/// The Services of one namespace, by name and by ClusterIP.
pub struct ServiceIndex<'a> {
    namespace: &'a str,
    services: &'a Table<ServiceInfo>,
    by_address: HashMap<IpAddr, &'a str>,
    external: Vec<(&'a String, &'a ServiceInfo)>,
}

impl<'a> ServiceIndex<'a> {
    pub fn new(namespace: &'a str, services: &'a Table<ServiceInfo>) -> Self {
        let addresses = (services.iter())
            .flat_map(|(name, info)| info.addresses.iter().map(move |&ip| (ip, &**name)));
        Self {
            namespace,
            services,
            by_address: addresses.collect(),
            external: services
                .iter()
                .filter(|(_, info)| info.is_external)
                .collect(),
        }
    }

    /// The Service's name and how to read its slices, or why there is none to go by.
    pub fn find(
        &self,
        check: &HealthCheck,
        pod_ips: &[IpAddr],
    ) -> Result<(&'a str, Policy), String> {
        let host = check.url.host().unwrap_or_default().to_ascii_lowercase();
        let found = (self.name_of(&host)).and_then(|name| self.services.get_key_value(name));
        let Some((name, info)) = found else {
            let namespace = self.namespace;
            return Err(format!("{host} is no Service of namespace {namespace}"));
        };
        if let Some(obstacle) = info.obstacle {
            return Err(format!("Service {name} {obstacle}"));
        }
        let is_shared = |&family: &Family| {
            info.has(family) && pod_ips.iter().any(|&ip| Family::of(ip) == family)
        };
        let families: Vec<_> = ([Family::V4, Family::V6].into_iter().filter(is_shared)).collect();
        if families.is_empty() || !check.families.iter().all(is_shared) {
            return Err(format!(
                "Service {name}, its URL and this Pod differ in their address families"
            ));
        }
        let local = info.local;
        Ok((name, Policy { families, local }))
    }

    /// The Services that bring clients from outside to the Pods of the Service `name`. They have
    /// no health port, and yet must withdraw a Pod too.
    pub fn external_services(&self, name: &str, pod_ips: &[IpAddr]) -> Vec<(&'a str, Policy)> {
        let selector = self.services.get(name).map(|info| &info.selector);
        let external = |&(name, info): &(&'a String, &ServiceInfo)| {
            let mut families = vec![Family::V4, Family::V6];
            families.retain(|&family| {
                info.has(family) && pod_ips.iter().any(|&ip| Family::of(ip) == family)
            });
            // Under a Local policy the balancer stops sending by itself, within the quiet period.
            let local = false;
            // One that leaves out a label, such as the serving label, selects these Pods too.
            let is_shared = |(key, value)| selector.and_then(|own| own.get(key)) == Some(value);
            let selects = !info.selector.is_empty() && info.selector.iter().all(is_shared);
            selects.then_some((&**name, Policy { families, local }))
        };
        self.external.iter().filter_map(external).collect()
    }

    fn name_of<'h>(&'h self, host: &'h str) -> Option<&'h str> {
        if let Ok(address) = host.trim_matches(['[', ']']).parse() {
            return self.by_address.get(&address).copied();
        }
        let labels: Vec<_> = host.split('.').collect();
        match labels[..] {
            // These names lead to a Service that spans clusters, with slices of its own.
            [_, _, "svc", "clusterset", ..] => None,
            [name] => Some(name),
            [name, namespace] | [name, namespace, "svc", ..] if namespace == self.namespace => {
                Some(name)
            }
            _ => None,
        }
    }
}
