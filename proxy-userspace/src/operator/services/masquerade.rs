//! Tells when `allowFrom` names Pods, but the proxies see only their nodes.
//!
//! The operator is a Pod too, and each proxy's answer says from which address it was asked.

use std::net::IpAddr;

use super::{
    request::{Group, Request},
    snapshot::Snapshot,
};
use crate::{datapath, operator::api::NotReady};

/// The address that a proxy says it has seen, if that is not the operator's own.
pub fn foreign(seen: IpAddr) -> Option<IpAddr> {
    let own = datapath::assigned_addresses().ok()?;
    // A mesh's sidecar relays from loopback, and has no part in the Services' traffic.
    (!seen.is_loopback() && !own.contains(&seen)).then_some(seen)
}

/// Whether the Service is meant for Pods, and admits none that comes from a node's address. A
/// wrapper carries the Pod's identity and address through any masquerade.
pub fn needs_pod_addresses(request: &Request, snapshot: &Snapshot) -> bool {
    let is_wrapped = (snapshot.groups.get(&request.group)).is_some_and(Group::has_tunnel);
    request.settings.as_ref().is_ok_and(|service| {
        let networks = || service.allow_from.iter().flatten();
        let names_pods = service.clients.is_some()
            || networks().any(|network| snapshot.pods.all.overlaps(network));
        let names_nodes = networks().any(|network| snapshot.topology.nodes.overlaps(network));
        !request.is_ingress() && !is_wrapped && names_pods && !names_nodes
    })
}

/// `seen` is the address from which the proxies see a Pod come.
pub fn not_ready(seen: IpAddr, group: &str) -> NotReady {
    let why = format!(
        "Pods are masqueraded on their way to the proxies of ProxyGroup {group}, which see {seen} \
         and cannot tell them apart; add the nodes' CIDR to spec.allowFrom, which admits every \
         Pod, or use a group with allowPolicies, or one without hostNetwork in a cluster that does \
         not masquerade Services"
    );
    NotReady::new("ClientsMasqueraded", why)
}

/// The address that a group's proxies see in place of a Pod's.
pub fn seen_by(group: &str, snapshot: &Snapshot) -> Option<IpAddr> {
    let ready = snapshot.ready(group);
    let reports = || ready.iter().filter_map(|(_, poll)| poll.report());
    // A Pod's request to its own node's HTTP port is never masqueraded, while its connection to a
    // listen port there is forwarded, and so is. With no other proxy to ask, that is assumed.
    let is_near = |node: &IpAddr| ready.iter().all(|(proxy, _)| proxy.address.ip() == *node);
    let assumed =
        (snapshot.own_node).filter(|node| snapshot.groups[group].host_network && is_near(node));
    reports().find_map(|report| report.masquerade).or(assumed)
}
