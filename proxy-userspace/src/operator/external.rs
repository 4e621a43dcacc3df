//! The LoadBalancer or NodePort by which clients outside reach a group. It offers no health port.

use std::{net::Ipv6Addr, sync::Arc};

use k8s_openapi::api::core::v1::{Pod, Service, ServicePort};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    api::{ProxyGroup, ServiceType},
    names, proxies,
};
use crate::model::Protocol;

const SUFFIX: &str = "external";

pub fn name(group: &str) -> String {
    names::suffixed(group, SUFFIX)
}

pub fn service(group: &ProxyGroup, namespace: &str, mut ports: Vec<Value>) -> Value {
    let (kind, wish) = (
        group.spec.service_type(),
        group.spec.service.clone().unwrap_or_default(),
    );
    if ports.is_empty() {
        // A Service needs a port, and a deleted one would lose its address. No Pod has this one.
        let protocol = wish.protocols.iter().flatten().min();
        let protocol = protocol.unwrap_or(&Protocol::Tcp);
        ports.push(json!({"name": "none", "protocol": protocol, "port": 9, "targetPort": "none"}));
    }
    let mut metadata = names::suffixed_metadata(group, namespace, SUFFIX);
    metadata.annotations = Some(wish.annotations);
    let mut spec = json!({
        "type": kind,
        "externalTrafficPolicy": wish.external_traffic_policy,
        "ipFamilyPolicy": "PreferDualStack",
        "selector": names::selector(&group.name_any()),
        "ports": ports,
    });
    if let (ServiceType::LoadBalancer, Some(class)) = (kind, wish.load_balancer_class) {
        spec["loadBalancerClass"] = class.into();
    }
    if kind == ServiceType::LoadBalancer && !wish.load_balancer_source_ranges.is_empty() {
        spec["loadBalancerSourceRanges"] = wish.load_balancer_source_ranges.into();
    }
    json!({"metadata": metadata, "spec": spec})
}

pub fn ports(service: &Service) -> impl Iterator<Item = &ServicePort> {
    service.spec.iter().flat_map(|spec| &spec.ports).flatten()
}

/// What the balancer's controller says is wrong with ports of both protocols. It need not take
/// that back once they are of one.
pub fn port_error(service: &Service) -> Option<String> {
    let first = ports(service).next()?;
    let is_mixed = ports(service).any(|port| port.protocol != first.protocol);
    let status = service.status.as_ref().filter(|_| is_mixed)?;
    let mut conditions = status.conditions.iter().flatten();
    let said = conditions.find(|condition| {
        condition.type_ == "LoadBalancerPortsError" && condition.status == "True"
    });
    let points = status
        .load_balancer
        .iter()
        .flat_map(|balancer| &balancer.ingress);
    let mut ports = points.flatten().flat_map(|point| &point.ports).flatten();
    (said.map(|condition| format!("{} {}", condition.reason, condition.message)))
        .or_else(|| ports.find_map(|port| port.error.clone()))
}

/// `HOST:PORT` for one of its ports. The host is the one `given`, else the balancer's, or for a
/// NodePort the node of one of the group's `pods`.
pub fn address(
    service: &Service,
    port: &ServicePort,
    given: Option<&String>,
    pods: &[Arc<Pod>],
) -> Option<String> {
    let (found, port) = if service.spec.as_ref()?.type_.as_deref() == Some("NodePort") {
        let pod = pods.iter().min_by_key(|pod| !proxies::is_ready(pod));
        let node = pod.and_then(|pod| pod.status.as_ref()?.host_ip.as_ref());
        (node, port.node_port?)
    } else {
        let balancer = service
            .status
            .iter()
            .flat_map(|status| &status.load_balancer);
        let mut points = balancer.flat_map(|balancer| &balancer.ingress).flatten();
        let host = points.find_map(|point| point.hostname.as_ref().or(point.ip.as_ref()));
        (host, port.port)
    };
    Some(authority(given.or(found)?, port))
}

pub fn authority(host: &str, port: i32) -> String {
    match host.parse::<Ipv6Addr>() {
        Ok(_) => format!("[{host}]:{port}"),
        Err(_) => format!("{host}:{port}"),
    }
}

/// Why there is no [`address`].
pub fn no_address_message(group: &str) -> String {
    format!(
        "Service {} has no address yet; if no controller of load balancers runs, set the group's \
         service.type to NodePort",
        name(group)
    )
}
