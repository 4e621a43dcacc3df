//! The checks for a node's own network.

use std::net::IpAddr;

use super::Finding;
use crate::{
    datapath::{
        Plan,
        local_clients::{self, End},
        network::{Link, LinkAddress},
        source_ports::NODE_PORTS,
    },
    model::Protocol,
};

const CHECK: &str = "host network";

pub fn findings(
    plan: Option<&Plan>,
    served: &[IpAddr],
    links: &[Link],
    assigned: &[LinkAddress],
) -> Vec<Finding> {
    let mut findings = Vec::new();
    if served.is_empty() {
        let detail = "the node has none of the Pod's addresses";
        findings.push(Finding::failed(CHECK, detail, "correct --pod-ip"));
    }
    for entry in assigned
        .iter()
        .filter(|entry| served.contains(&entry.address))
    {
        let link = links.iter().find(|link| link.index == entry.interface);
        let name = link.map_or("", |link| &link.name);
        findings.push(Finding::ok(
            CHECK,
            format!("served at {} on {name}", entry.address),
        ));
    }
    let names = [End::Near, End::Far].map(End::name);
    let is_namesake = |link: &&Link| names.contains(&link.name.as_str()) && End::of(link).is_none();
    for link in links.iter().filter(is_namesake) {
        let detail = format!("{} is not Outfall's", link.name);
        findings.push(Finding::failed(CHECK, detail, "rename that interface"));
    }
    findings.extend(plan.into_iter().flat_map(|plan| ports(plan, served)));
    findings
}

fn ports(plan: &Plan, served: &[IpAddr]) -> Vec<Finding> {
    let cure = "choose another listenPort";
    let ports = local_clients::listen_ports(plan);
    let refusal = local_clients::check(&ports).err();
    let mut findings = Vec::from_iter(refusal.map(|error| Finding::failed(CHECK, error, cure)));
    for port in local_clients::occupied_ports(served).unwrap_or_default() {
        if ports.contains(&(Protocol::Tcp, port)) {
            let detail = format!("a process of the node listens on TCP port {port}");
            findings.push(Finding::failed(CHECK, detail, cure));
        }
    }
    if let Some((_, port)) = ports.iter().find(|(_, port)| NODE_PORTS.contains(port)) {
        let detail = format!("listen port {port} would hide a NodePort of that number");
        findings.push(Finding::warning(CHECK, detail, cure));
    }
    findings
}
