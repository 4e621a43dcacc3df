//! What the agent's programs in the Pod do with a connection that is for no Service.

use std::{cmp::Reverse, collections::BTreeSet, net::IpAddr, sync::Arc};

use kube::ResourceExt;

use super::{
    Question, Reason, Route,
    carrier::Carrier,
    facts::{Agent, Facts},
    why_not_ready,
};
use crate::{
    agent::{
        Identity, Key,
        plan::{Forecast, Planner},
        view::{Group, Policy, Resources, Table, View},
    },
    datapath::Attempt,
    k8s::addresses,
    model::capture::{self, Action, Entry, To},
    operator::api::{AnyPolicy, ProxyGroup},
};

/// One for the addresses that fare alike.
pub fn routes(
    question: &Question,
    facts: &Facts,
    name: &Option<String>,
    addresses: &[IpAddr],
) -> Vec<Route> {
    let forecast = forecast(facts);
    let known = addresses.iter().copied().map(Some);
    let mut routes: Vec<Route> = Vec::new();
    for address in known.chain(addresses.is_empty().then_some(None)) {
        let attempt = Attempt {
            address,
            name: name.as_deref(),
            port: (question.protocol, question.destination.port),
        };
        let mut route = route(facts, &forecast, attempt);
        let is_alike = |other: &&mut Route| {
            route.addresses.clone_from(&other.addresses);
            **other == route
        };
        match routes.iter_mut().find(is_alike) {
            Some(alike) => alike.addresses.extend(address),
            None => routes.push(Route {
                addresses: Vec::from_iter(address),
                ..route
            }),
        }
    }
    routes
}

fn policies(facts: &Facts) -> impl Iterator<Item = AnyPolicy<'_>> {
    let own = facts.policies.iter().flatten().map(AnyPolicy::from);
    (facts.cluster_policies.iter().map(AnyPolicy::from)).chain(own)
}

fn key(policy: AnyPolicy<'_>) -> Key {
    let [namespace, name] = [&policy.metadata.namespace, &policy.metadata.name]
        .map(|part| part.as_deref().unwrap_or_default());
    Key::new(namespace, name)
}

fn title(Key { namespace, name }: &Key) -> String {
    match namespace.is_empty() {
        true => format!("ClusterEgressPolicy {name}"),
        false => format!("EgressPolicy {namespace}/{name}"),
    }
}

/// Gives the planner the view that the agent would have.
fn forecast(facts: &Facts) -> Forecast {
    let table = |is_of_cluster: bool| {
        let chosen =
            policies(facts).filter(|one| one.namespace_selector.is_some() == is_of_cluster);
        Table::from_iter(chosen.map(|policy| (key(policy), Policy::of_read(policy))))
    };
    // The keys are secret, and the groups may be hidden. The operator numbers no policy without both.
    let named = BTreeSet::from_iter(policies(facts).map(|policy| &policy.spec.proxy_group));
    let keys = (named.iter()).map(|name| ((*name).clone(), capture::Key([0; 16])));
    let groups = match &facts.groups {
        Some(groups) => Table::from_iter(groups.iter().filter_map(|group| {
            let key = Key::new("", &group.name_any());
            Some((key, Group::of_read(group.clone())?))
        })),
        None => Table::from_iter(named.iter().map(|name| {
            let addresses = Vec::new();
            (Key::new("", name), Group { addresses })
        })),
    };
    let view = View {
        resources: Resources {
            policies: table(false),
            cluster_policies: table(true),
            groups,
            keys: Table::from_iter([(Key::new("", ""), keys.collect())]),
            ..Resources::default()
        },
        networks: facts.networks.clone(),
        ..View::default()
    };
    let identity = Identity {
        namespace: facts.namespace(),
        namespace_labels: facts.namespace_labels.clone().map(Arc::new),
        labels: Some(facts.pod.labels().clone().into()),
    };
    Planner::new(facts.settings.clone()).forecast(&view, &identity)
}

fn route(facts: &Facts, forecast: &Forecast, attempt: Attempt<'_>) -> Route {
    if let Some(route) = untouched(facts, forecast, attempt) {
        return route;
    }
    let covering = (forecast.entries.iter()).filter(|(_, entry)| attempt.is_covered_by(entry));
    let mut covering = Vec::from_iter(covering);
    covering.sort_by_key(|(_, entry)| Reverse(entry.rank()));
    let winner = covering.first().and_then(|(winner, entry)| {
        let policy = policies(facts).find(|policy| key(*policy) == *winner)?;
        Some((winner, policy, entry))
    });
    let Some((winner, policy, entry)) = winner else {
        return uncovered(facts, forecast, attempt);
    };
    let mut route = captured(facts, policy, entry, attempt);
    let losers = BTreeSet::from_iter(covering.iter().map(|(key, _)| key));
    let losers = losers.into_iter().filter(|loser| *loser != winner);
    (route.notes).extend(losers.map(|key| format!("{} covers it too, but loses", title(key))));
    if attempt.address.is_none() {
        let note =
            "the name does not resolve here, so its addresses are not judged; give --resolve";
        route.notes.push(note.into());
    }
    if facts.agent == Some(Agent::Unready) {
        let note = "the node's agent is not ready, so a recent change may not have reached the Pod";
        route.notes.push(note.into());
    }
    route
}

/// What holds before any entry is looked at.
fn untouched(facts: &Facts, forecast: &Forecast, attempt: Attempt<'_>) -> Option<Route> {
    let has = |group: &&ProxyGroup| {
        let mut own = addresses::parse(&group.spec.addresses);
        own.any(|address| Some(address) == attempt.address)
    };
    let (reason, why) = if let Some(group) = facts.groups.iter().flatten().find(has) {
        let (group, cure) = (group.name_any(), "ask about an EgressService by its name");
        let why = format!("it is an address of ProxyGroup {group} itself; {cure}");
        (Reason::GroupAddress, why)
    } else if facts.is_on_host_network() {
        let why = "the Pod is on the host's network, where no policy applies";
        (Reason::HostNetwork, why.into())
    } else if forecast.is_own {
        let why = "no policy applies to Outfall's own Pods";
        (Reason::OwnPod, why.into())
    } else if attempt.is_exempt(&forecast.plan) {
        let why = "the address is the cluster's own, link-local or multicast, and no policy \
                   captures those";
        (Reason::Exempt, why.into())
    } else if facts.agent == Some(Agent::Absent) && !forecast.entries.is_empty() {
        let node = facts.node()?;
        let why = format!("no agent runs on the node {node}, so no policy reaches the Pod");
        let mut route = Route::new(Reason::NoAgent, why);
        let note = "if one has run there and was not uninstalled, its last rules still hold";
        route.notes.push(note.into());
        return Some(route);
    } else {
        return None;
    };
    Some(Route::new(reason, why))
}

fn captured(facts: &Facts, policy: AnyPolicy<'_>, entry: &Entry, attempt: Attempt<'_>) -> Route {
    let (title, group) = (title(&key(policy)), &policy.spec.proxy_group);
    let conditions = policy.status.map_or(&[][..], |status| &status.conditions);
    let cause = why_not_ready(conditions).map(|(_, message)| message);
    let applies = format!("{title} selects the Pod, and lists {}", listed(entry));
    let mut route = match &entry.action {
        Action::Policy { number, .. } => {
            Carrier::of(facts, group).carry_policy(applies, policy, *number, attempt)
        }
        Action::Refuse => {
            let why = format!("{applies}, but is refused: {}", cause.unwrap_or_default());
            Route::new(Reason::PolicyRefused, why)
        }
        _ if policy.namespace_selector.is_some() && facts.namespace_labels.is_none() => {
            let why =
                format!("{title} applies if it selects the namespace, which you may not read");
            Route::new(Reason::NotSeen, why)
        }
        Action::Wait | Action::Service { .. } => {
            let cause = match policy.action() {
                Action::Wait => "the operator has not judged it as it now is".into(),
                _ => format!("ProxyGroup {group} has no address in force"),
            };
            Route::new(Reason::NotReady, format!("{applies}, but {cause}"))
        }
    };
    (route.resource, route.group) = (Some(title), Some(group.clone()));
    route.note_conditions(conditions);
    route
}

fn uncovered(facts: &Facts, forecast: &Forecast, attempt: Attempt<'_>) -> Route {
    let entries = || forecast.entries.iter();
    let is_network = |entry: &Entry| matches!(entry.to, To::Network { .. });
    let on_any_port = |entry: &Entry| {
        let ports = Vec::new();
        attempt.is_covered_by(&Entry {
            ports,
            ..entry.clone()
        })
    };
    let mut route = if facts.policies.is_none() {
        Route::new(Reason::NotSeen, "you may not list the namespace's policies")
    } else if attempt.address.is_none() && entries().any(|(_, entry)| is_network(entry)) {
        let why = "it depends on the address, and the name does not resolve here; give --resolve";
        Route::new(Reason::NoAddress, why)
    } else if let Some((key, entry)) = entries().find(|(_, entry)| on_any_port(entry)) {
        let why = format!("{} lists only {}", title(key), listed(entry));
        Route::new(Reason::OtherPort, why)
    } else if forecast.entries.is_empty() {
        Route::new(Reason::NotSelected, "no policy selects the Pod")
    } else {
        let titles = BTreeSet::from_iter(entries().map(|(key, _)| title(key)));
        let titles = Vec::from_iter(titles).join(", ");
        let why = format!("it is outside the `to` of each policy that selects the Pod: {titles}");
        Route::new(Reason::OtherDestination, why)
    };
    for policy in policies(facts) {
        let is_selecting = entries().any(|(own, _)| *own == key(policy));
        let listed = policy.entries(&Action::Wait);
        if !is_selecting && listed.iter().any(|entry| attempt.is_covered_by(entry)) {
            let title = title(&key(policy));
            (route.notes).push(format!("{title} lists it, but does not select the Pod"));
        }
    }
    if entries().any(|(_, entry)| !is_network(entry)) {
        let note = "a policy's host also captures the names that lead to it by a CNAME, and its \
                    addresses once the Pod has looked it up";
        route.notes.push(note.into());
    }
    route
}

fn listed(entry: &Entry) -> String {
    let to = match &entry.to {
        To::Network { cidr, .. } => cidr.to_string(),
        To::Name(name) => name.clone(),
        To::Domain(domain) => format!("*.{domain}"),
    };
    let ports = entry.ports.iter();
    let ports = Vec::from_iter(ports.map(|(protocol, port)| format!("{port}/{protocol}")));
    match ports.is_empty() {
        true => to,
        false => format!("{to} at {}", ports.join(", ")),
    }
}
