//! The conditions, each with its cause and a cure that is in the team's power or names who has it.

use std::collections::BTreeSet;

use super::{
    Subject,
    drains::Cut,
    episodes::{Failure, Verdict},
};
use crate::{
    model::{symptoms::Denial, traffic::ClientPod},
    operator::{
        api::{Client, Condition, EgressServiceSpec, IngressServiceSpec},
        services::{request::RequestedPort, snapshot::Snapshot},
    },
};

pub const TARGET_REACHABLE: &str = "TargetReachable";
pub const TARGET_ALLOWED: &str = "TargetAllowed";
pub const CLIENTS_ALLOWED: &str = "ClientsAllowed";
const NAMESPACES_FOUND: &str = "NamespacesFound";
const CONNECTIONS_KEPT: &str = "ConnectionsKept";
const REFUSED: &str = "ConnectionRefused";
const MOST_LISTED: usize = 8;

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Egress(&'a EgressServiceSpec, &'a [RequestedPort]),
    Ingress(&'a IngressServiceSpec, &'a [RequestedPort]),
    Policy,
}

pub fn target(subject: &Subject<'_>, failure: Failure) -> Condition {
    const FIREWALL: &str =
        "that it is up, and that its firewall admits the source in status.source";
    let (cause, cure) = match (subject.kind, failure) {
        (Kind::Egress(spec, ports), Failure::Refused) => (
            format!("{} refuses connections at {}", spec.target, at(ports)),
            "the port in spec.ports, and that the target listens there",
        ),
        (Kind::Egress(spec, ports), Failure::NoAnswer) => (
            format!("{} does not answer at {}", spec.target, at(ports)),
            FIREWALL,
        ),
        (Kind::Ingress(spec, ports), Failure::Refused) => (
            format!(
                "Service {} refuses connections at {}",
                spec.service,
                at(ports)
            ),
            "that it has a ready Pod, which listens at the Service's targetPort",
        ),
        (Kind::Ingress(spec, ports), Failure::NoAnswer) => (
            format!("Service {} does not answer at {}", spec.service, at(ports)),
            "that its Pods are up, and that no NetworkPolicy keeps the proxies from them",
        ),
        (Kind::Policy, Failure::Refused) => (
            "a destination in spec.to refuses connections".into(),
            "the port that the Pods dial, and that the destination listens there",
        ),
        (Kind::Policy, Failure::NoAnswer) => {
            ("a destination in spec.to does not answer".into(), FIREWALL)
        }
    };
    let reason = match failure {
        Failure::Refused => REFUSED,
        Failure::NoAnswer => "NoAnswer",
    };
    let message = format!("{cause}; check {cure}. This clears once connections succeed");
    Condition::new(TARGET_REACHABLE, false, reason, message)
}

/// The inverse of [`target`].
pub fn failure(condition: &Condition) -> Failure {
    match &*condition.reason {
        REFUSED => Failure::Refused,
        _ => Failure::NoAnswer,
    }
}

/// The proxies count by Service, and so do not know which of its ports fails.
fn at(ports: &[RequestedPort]) -> String {
    let numbers = BTreeSet::from_iter(ports.iter().map(|port| port.target_port.get()));
    match numbers.len() {
        1 => format!("port {}", listed(numbers)),
        _ => format!("one of the ports {}", listed(numbers)),
    }
}

fn listed<T: ToString>(all: BTreeSet<T>) -> String {
    let first = Vec::from_iter(all.iter().take(MOST_LISTED).map(T::to_string)).join(", ");
    match all.len().saturating_sub(MOST_LISTED) {
        0 => first,
        rest => format!("{first} and {rest} more"),
    }
}

pub fn refusals(subject: &Subject<'_>, verdict: Verdict<'_>) -> Condition {
    let examples = match verdict {
        Verdict::Inherited(condition) => return condition.clone(),
        Verdict::Named([]) => String::new(),
        Verdict::Named(names) => format!(": {}", names.join(", ")),
    };
    let entry = match subject.kind {
        Kind::Egress(..) => "an entry for its namespace or its CIDR",
        Kind::Ingress(..) => "its CIDR",
        Kind::Policy => {
            let message = format!(
                "ProxyGroup {} forbids an address that the Pods have dialled{examples}; take it \
                 out of spec.to, or ask the group's owner to allow it by spec.allowedTargets and \
                 spec.deniedTargets",
                subject.group
            );
            return Condition::new(TARGET_ALLOWED, false, "TargetNotAllowed", message);
        }
    };
    let default = match subject.kind {
        Kind::Egress(spec, _) if spec.allow_from.is_none() => {
            ". Without that field only this namespace is admitted, so list it too"
        }
        _ => "",
    };
    let message = format!(
        "a client that is not allowed has tried to connect{examples}; to admit one, add {entry} \
         to spec.allowFrom{default}"
    );
    Condition::new(CLIENTS_ALLOWED, false, "ClientNotAllowed", message)
}

/// The client of a Service, or the destination of a policy. A team may not list the Pods of other
/// namespaces, so of those it learns only what it needs for `allowFrom`.
pub fn denial(subject: &Subject<'_>, denial: &Denial, snapshot: &Snapshot) -> String {
    let (client, own) = (denial.client, subject.metadata.namespace.as_ref());
    if let (Kind::Policy, Some(destination)) = (subject.kind, denial.destination) {
        return destination.to_string();
    }
    let namespace = match &denial.pod {
        Some(ClientPod::Named { namespace, pod }) if Some(namespace) == own => {
            return format!("Pod {pod} of this namespace");
        }
        Some(ClientPod::Named { namespace, .. }) => Some(namespace),
        Some(ClientPod::Unknown { .. }) | None => (snapshot.pods.by_namespace.iter())
            .find_map(|(namespace, pods)| pods.contains(client).then_some(namespace)),
    };
    match namespace {
        Some(_) if namespace == own => format!("the Pod at {client} of this namespace"),
        Some(namespace) => format!("a Pod of namespace {namespace}"),
        None if snapshot.topology.nodes.contains(client) => format!("the node at {client}"),
        None => client.to_string(),
    }
}

pub fn missing_namespaces(
    subject: &Subject<'_>,
    has_namespace: &dyn Fn(&str) -> bool,
) -> Option<Condition> {
    let Kind::Egress(spec, _) = subject.kind else {
        return None;
    };
    let clients = spec.allow_from.iter().flatten();
    let named = clients.filter_map(|client| match client {
        Client::Pods(pods) => pods.namespace.as_deref(),
        Client::Network(_) | Client::Other(_) => None,
    });
    let missing = BTreeSet::from_iter(named.filter(|name| !has_namespace(name)));
    (!missing.is_empty()).then(|| {
        let message = format!(
            "spec.allowFrom names a namespace that does not exist: {}; correct or remove the \
             entry, since it would admit whoever gets that name",
            listed(missing)
        );
        Condition::new(NAMESPACES_FOUND, false, "NamespaceNotFound", message)
    })
}

pub fn cut(subject: &Subject<'_>, Cut { at, flows }: &Cut) -> Condition {
    let message = format!(
        "at {at:.0} a proxy's drain ran out of time, so its exit cuts {flows}; have the clients \
         renew their connections sooner, or ask the owner of ProxyGroup {} for a longer \
         spec.drain.deadline, or for floating addresses with a standby, which keep them",
        subject.group
    );
    Condition::new(CONNECTIONS_KEPT, false, "DrainCut", message)
}
