//! Which groups take wrapped packets, and when their Services know clients by the agents' word.
//!
//! A client is refused if it is wrapped before the proxies can unwrap it, or if its address leaves
//! the config before it is wrapped. So the tunnel comes first, then `status.wrapped`, which the
//! agents follow, and the Pods' addresses go last. A new Service never lists them.

use std::{collections::HashMap, time::Instant};

use super::{
    desired::{DesiredConfig, LINGER},
    request::{Group, Request},
    snapshot::{Declared, Resource, Snapshot},
};
use crate::{
    model::{ServiceName, settings::Service},
    operator::api::NotReady,
};

#[derive(Default)]
pub struct Identity {
    /// Since when each Service has been wrapped, with every agent ready.
    wrapped_since: HashMap<ServiceName, Instant>,
}

impl Identity {
    /// Opens the tunnel of each group that may have one. Its floating addresses must be settled.
    pub fn plan(&mut self, snapshot: &mut Snapshot) {
        for group in snapshot.groups.values_mut() {
            let has_addresses =
                group.base.floating.is_some() && !group.floating_addresses.is_empty();
            let is_open = snapshot.agents.are_on && group.allows_policies && has_addresses;
            group.base.policies = is_open.then(Vec::new);
        }
        let before = std::mem::take(&mut self.wrapped_since);
        let wrapped = snapshot.declared.iter();
        let wrapped = wrapped.filter(|one| snapshot.agents.are_ready && wrapped_for(one).is_some());
        for name in wrapped.map(|one| &one.request.key) {
            let since = before.get(name).copied().unwrap_or(snapshot.now);
            self.wrapped_since.insert(name.clone(), since);
        }
    }

    /// Whether a Service's entry in a group's config still needs the addresses of its clients.
    pub fn needs_addresses(
        &self,
        request: &Request,
        (group, desired): (&Group, &DesiredConfig),
        snapshot: &Snapshot,
    ) -> bool {
        let has_listed = |old: &Service| old.clients.is_some();
        let is_recent = |since: &Instant| snapshot.now < *since + LINGER;
        !group.has_tunnel()
            || (snapshot.routes.contains_key(&request.cluster_service)
                && desired.service(&request.key).is_none_or(has_listed)
                && self.wrapped_since.get(&request.key).is_none_or(is_recent))
    }
}

/// The group for which the agents are asked to wrap a Service now.
fn wrapped_for(declared: &Declared) -> Option<&str> {
    let Resource::Egress(resource) = &declared.resource else {
        return None;
    };
    let status = resource.status.as_ref().filter(|status| status.wrapped)?;
    status.proxy_group.as_deref()
}

/// Whether the agents have a group's key, and all its ready proxies unwrap.
pub fn is_open(group: &Group, desired: &DesiredConfig, snapshot: &Snapshot) -> bool {
    let ready = snapshot.ready(&group.name);
    let mut reports = ready.iter().map(|(_, poll)| poll.report());
    snapshot.agents.keys.contains_key(&group.name)
        && !ready.is_empty()
        && reports.all(|report| report.is_some_and(|report| desired.has_tunnel(&report.hash)))
}

/// The group for which they should wrap it, which is the one that its ClusterIP leads to. Once
/// they do, they go on while the proxies come and go.
pub fn gateway<'a>(
    declared: &Declared,
    snapshot: &'a Snapshot,
    is_open: impl Fn(&Group) -> bool,
) -> Option<&'a str> {
    let route = snapshot.routes.get(&declared.request.cluster_service)?;
    let group = snapshot.groups.get(route.group.as_ref()?)?;
    let has_begun = wrapped_for(declared) == Some(&group.name);
    let may_begin = !route.floating_addresses.is_empty() && is_open(group);
    (group.has_tunnel() && (has_begun || may_begin)).then_some(&group.name)
}

/// Why the `podSelector`s of a request admit nobody.
pub fn fault(request: &Request, group: &Group, snapshot: &Snapshot) -> Option<NotReady> {
    let why = request
        .selects_pods
        .then(|| lack(group, snapshot))??
        .message;
    let why = format!("a podSelector in spec.allowFrom admits nobody: {why}");
    Some(NotReady::new("NoIdentity", why))
}

/// Why a group has no tunnel.
pub fn lack(group: &Group, snapshot: &Snapshot) -> Option<NotReady> {
    let name = &group.name;
    let (reason, why) = if group.has_tunnel() {
        return None;
    } else if !snapshot.agents.are_on {
        let why = "no agents run; an administrator can set agent.enabled in the chart";
        ("NoAgents", why.to_owned())
    } else if !group.allows_policies {
        let cure = "its owner can give it spec.addresses and set spec.allowPolicies";
        let why = format!("ProxyGroup {name} takes no wrapped packets; {cure}");
        ("PoliciesNotAllowed", why)
    } else {
        let why =
            format!("ProxyGroup {name} has no floating address in force; its status says why");
        ("NoAddresses", why)
    };
    Some(NotReady::new(reason, why))
}
