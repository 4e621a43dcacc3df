//! What becomes of a connection to an EgressService.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use kube::ResourceExt;

use super::{
    Question, Reason, Route,
    carrier::{Carrier, of_family},
    facts::{Agent, Facts},
    why_not_ready,
};
use crate::{
    config,
    model::status::{ServiceState, ServiceStatus},
    operator::api::{Client, EgressService, EgressServiceStatus, ServicePort},
};

pub fn route(question: &Question, facts: &Facts, resource: &EgressService) -> Route {
    let (spec, status) = (&resource.spec, resource.status.clone().unwrap_or_default());
    let namespace = resource.namespace().unwrap_or_default();
    let key = format!("{namespace}/{}", resource.name_any());
    let title = format!("EgressService {key}");
    // In a move, the old group still carries it.
    let group = status.proxy_group.as_ref().unwrap_or(&spec.proxy_group);
    let carrier = Carrier::of(facts, group);
    let reports = carrier.reports(&key);

    let asked = (question.protocol, question.destination.port.get());
    let port = (spec.ports.iter()).find(|port| (port.protocol, port.port) == asked);
    let hindrance = match port {
        Some(_) => client_fault(facts, resource, &status).or_else(|| outage(&status, &reports)),
        None => {
            let text = |port: &ServicePort| format!("{}/{}", port.port, port.protocol);
            let ports = Vec::from_iter(spec.ports.iter().map(text)).join(", ");
            Some((Reason::NoSuchPort, format!("has only {ports}")))
        }
    };
    let mut route = match hindrance {
        Some((reason, why)) => Route::new(reason, format!("{title} {why}")),
        None => {
            let resolved = reports.iter().flat_map(|report| &report.addresses).copied();
            let targets = Vec::from_iter(resolved.chain(spec.target.parse::<IpAddr>()));
            let sources = carrier.sources(&spec.source_address, status.source.as_ref());
            let sources = of_family(&sources, &targets);
            let route = Route::new(Reason::Service, format!("{title} admits the Pod"));
            carrier.carry(route, sources)
        }
    };
    route.target = port.map(|port| {
        let number = port.target_port.unwrap_or(port.port);
        match spec.target.parse() {
            Ok(address) => SocketAddr::new(address, number).to_string(),
            Err(_) => format!("{}:{number}", spec.target),
        }
    });
    (route.resource, route.group) = (Some(title), Some(group.clone()));
    route.note_conditions(&status.common.conditions);
    let down = reports.iter().flat_map(|report| &report.down_addresses);
    let down = down.map(|down| format!("{} is down: {}", down.address, down.reason));
    route.notes.extend(BTreeSet::from_iter(down));
    route
}

/// Why the Pod is not admitted, as the end of a sentence about the resource.
fn client_fault(
    facts: &Facts,
    resource: &EgressService,
    status: &EgressServiceStatus,
) -> Option<(Reason, String)> {
    let refuse = |why: &str| Some((Reason::ClientNotAllowed, why.to_owned()));
    if let Some(("ClientsMasqueraded", why)) = why_not_ready(&status.common.conditions) {
        return refuse(&format!("cannot admit the Pod: {why}"));
    }
    let lists = |addresses: Vec<IpAddr>| {
        let mut clients = resource.spec.allow_from.iter().flatten();
        clients.any(|client| {
            let Client::Network(text) = client else {
                return false;
            };
            let rule = config::target_rule(text);
            rule.is_some_and(|rule| addresses.iter().any(|address| rule.contains(*address)))
        })
    };
    // Only an agent can tell the proxies of a Pod's labels.
    let mut judged = resource.clone();
    if let Some(clients) = judged.spec.allow_from.as_mut().filter(|_| !status.wrapped) {
        clients
            .retain(|client| !matches!(client, Client::Pods(pods) if pods.pod_selector.is_some()));
    }
    let is_named = judged.admits(&facts.namespace(), facts.pod.labels());
    let lacks_agent = status.wrapped && facts.agent == Some(Agent::Absent);
    if lists(facts.pod_addresses()) || (is_named && !lacks_agent && !facts.is_on_host_network()) {
        None
    } else if lists(facts.node_addresses()) {
        let why = "admits the Pod's node, and so the Pod only if the node masquerades it";
        Some((Reason::Masquerade, why.into()))
    } else if facts.is_on_host_network() {
        refuse("admits a Pod on the host's network only by a CIDR in spec.allowFrom")
    } else if is_named {
        refuse("knows Pods by the agents' word, and no agent runs on the Pod's node")
    } else if resource.spec.allow_from.is_none() {
        refuse("admits only the Pods of its own namespace; name others in spec.allowFrom")
    } else {
        refuse("does not admit the Pod, which no entry of spec.allowFrom names")
    }
}

/// Why no proxy would carry it. The proxies' own word is newer than the operator's.
fn outage(status: &EgressServiceStatus, reports: &[&ServiceStatus]) -> Option<(Reason, String)> {
    let is_down = |report: &&ServiceStatus| report.state != ServiceState::Up;
    if let Some(detail) = reports.iter().find_map(|report| report.detail.as_ref())
        && reports.iter().all(is_down)
    {
        return Some((Reason::ServiceDown, format!("is down: {detail}")));
    }
    if status.common.proxies > 0 {
        return None;
    }
    Some(match why_not_ready(&status.common.conditions) {
        Some(("NoProxies", why)) => (Reason::NoProxies, format!("has no proxy: {why}")),
        Some((_, why)) => (Reason::ServiceDown, format!("is not served: {why}")),
        None => (Reason::NotReady, "has not been set up yet".into()),
    })
}
