//! Decides which group's config holds which Service.

use std::collections::{BTreeMap, HashMap, HashSet};

use hyper::Uri;

use super::{
    allocator::PortAllocator,
    desired::{DesiredConfig, Draft, PolicyDraft},
    external_ports::{self, PortOwners},
    floating,
    identity::Identity,
    objects,
    policies::Verdict,
    ports,
    request::{Group, Request, kind_of},
    runs::PLACEHOLDER,
    snapshot::{Declared, Snapshot},
};
use crate::{
    model::{
        ServiceName,
        settings::{PortMapping, Service},
    },
    operator::{api::NotReady, cache::is_ours},
};

/// What has become of a request.
#[derive(Debug)]
pub enum Admission {
    Admitted(Box<Service>),
    /// A group that serves it already goes on doing so.
    Waiting(NotReady),
    /// No group serves it, from this reconcile on.
    Refused(NotReady),
}

/// One for each of the snapshot's declared resources.
pub fn admit(snapshot: &Snapshot) -> Vec<Admission> {
    let (mut cluster_services, mut owners) = (HashSet::new(), PortOwners::of(snapshot));
    let mut admit = |declared: &Declared| {
        let request = &declared.request;
        let entry = request.settings.clone()?;
        let taken = |name: &str| {
            let why = format!(
                "Service {name} exists and is not this resource's; delete it, or choose another name"
            );
            Err(NotReady::new("NameTaken", why))
        };
        if declared
            .alias
            .as_ref()
            .is_some_and(|alias| !objects::is_alias(alias, request))
        {
            return taken(request.key.as_str());
        }
        if !cluster_services.insert(request.cluster_service.clone())
            || declared
                .cluster_service
                .as_deref()
                .is_some_and(|cluster_service| !is_ours(cluster_service))
        {
            return taken(&request.cluster_service);
        }
        Ok(match snapshot.groups.get(&request.group) {
            Some(group) => {
                let entry = group.admit(entry, &snapshot.pods)?.into();
                external_ports::check_protocols(request, group)?;
                (owners.claim(request, group))
                    .map_or_else(Admission::Waiting, |()| Admission::Admitted(entry))
            }
            None => Admission::Waiting(snapshot.no_such_group(&request.group, |group| {
                group.kind == kind_of(request.key.as_str())
                    && group.check_namespace(&request.namespace).is_ok()
            })),
        })
    };
    snapshot
        .declared
        .iter()
        .map(|declared| admit(declared).unwrap_or_else(Admission::Refused))
        .collect()
}

/// Makes each config's next version, with the ports of `allocator`. What it has to leave out is no
/// longer admitted, and `portless` says why a request may lack a port.
pub fn compose(
    configs: &mut BTreeMap<String, DesiredConfig>,
    snapshot: &Snapshot,
    (admissions, verdicts): (&mut [Admission], &mut [Verdict]),
    (allocator, portless): (&PortAllocator, &NotReady),
    identity: &Identity,
) {
    let mut drafts: HashMap<&str, Vec<Draft>> = HashMap::new();
    for (Declared { request, .. }, admission) in snapshot.declared.iter().zip(&mut *admissions) {
        let Admission::Admitted(entry) = admission else {
            continue;
        };
        let Some(listen_ports) = ports::listen_ports(allocator, request) else {
            *admission = Admission::Waiting(portless.clone());
            continue;
        };
        let ports = request
            .ports
            .iter()
            .zip(listen_ports)
            .map(|(port, listen_port)| PortMapping {
                protocol: port.protocol,
                listen_port,
                target_port: port.target_port,
            });
        let service = Service {
            ports: ports.collect(),
            health_check: health_check(request, snapshot),
            ..(**entry).clone()
        };
        drafts
            .entry(&request.group)
            .or_default()
            .push((service, Some(request.revision())));
    }
    for route in snapshot.routes.values() {
        if let Some(desired) = route.group.as_ref().and_then(|name| configs.get_mut(name)) {
            desired.keep(route.ports.iter().map(|(_, port)| *port), snapshot.now);
        }
    }

    let mut policies: HashMap<&str, Vec<PolicyDraft>> = HashMap::new();
    let mut policy_index = HashMap::new();
    for (n, (declared, verdict)) in snapshot.policies.iter().zip(&*verdicts).enumerate() {
        if let Ok(policy) = verdict {
            let (request, group) = (
                &declared.request,
                &declared.resource.view().spec.proxy_group,
            );
            policy_index.insert(&request.key, n);
            policies
                .entry(group)
                .or_default()
                .push((policy.clone(), request.revision.clone()));
        }
    }

    let cases = snapshot.declared.iter().enumerate();
    let index: HashMap<&ServiceName, usize> = cases
        .map(|(n, declared)| (&declared.request.key, n))
        .collect();
    for (name, desired) in configs {
        let group = &snapshot.groups[name];
        let mut drafts = drafts.remove(name.as_str()).unwrap_or_default();
        let others: Vec<_> = (desired.services())
            .filter(|service| service.name.as_str() != PLACEHOLDER)
            .filter_map(|old| {
                match index
                    .get(&old.name)
                    .map(|&n| (&snapshot.declared[n], &admissions[n]))
                {
                    Some((_, Admission::Refused(_))) => None,
                    Some((declared, Admission::Admitted(_))) if declared.request.group == *name => {
                        None
                    }
                    known => Some((old.clone(), known.map(|declared| declared.0))),
                }
            })
            .collect();
        for (old, declared) in others {
            drafts.extend(
                linger(old, declared, group, desired, snapshot).map(|service| (service, None)),
            );
        }
        for (service, _) in &mut drafts {
            let request = index
                .get(&service.name)
                .map(|&n| &snapshot.declared[n].request);
            if request.is_some_and(|one| !identity.needs_addresses(one, (group, desired), snapshot))
            {
                service.clients = None;
            }
        }
        let with_flows = snapshot
            .reports(name)
            .flat_map(|report| report.with_flows.values());
        desired.has_flows(with_flows, snapshot.now);
        let policies = policies.remove(name.as_str()).unwrap_or_default();
        for (name, not_ready) in
            desired.compose(group, drafts, policies, &snapshot.pods, snapshot.now)
        {
            if let Some(&n) = policy_index.get(&name) {
                verdicts[n] = Err(not_ready);
            } else if let Some(&n) = index
                .get(&name)
                .filter(|&&n| snapshot.declared[n].request.group == group.name)
            {
                admissions[n] = Admission::Waiting(not_ready);
            }
        }
    }
}

/// A Service that leads to floating addresses has no health port, and a move needs none.
fn health_check(request: &Request, snapshot: &Snapshot) -> Option<Uri> {
    let url = request.settings.as_ref().ok()?.health_check.clone();
    url.filter(|_| !floating::is_floating(request, snapshot))
}

/// An entry that is no longer wanted in a group, as it stays there while nodes may lead to it.
/// It keeps its target and its way there, which may have been this group's alone.
fn linger(
    mut old: Service,
    declared: Option<&Declared>,
    group: &Group,
    desired: &mut DesiredConfig,
    snapshot: &Snapshot,
) -> Option<Service> {
    let ports = std::mem::take(&mut old.ports);
    old.health_check = None;
    if let Some(declared) = declared {
        let new = declared.request.settings.clone().ok()?;
        (old.allow_from, old.refuse_after) = (new.allow_from, new.refuse_after);
        old.clients = new.clients;
        old.health_check = health_check(&declared.request, snapshot);
        // A node that is stuck shows by the connections that it still sends.
        let arrivals = snapshot
            .reports(&group.name)
            .filter_map(|report| report.services.get(&old.name)?.last_arrival);
        if let Some(last) = arrivals.max() {
            desired.keep(ports.iter().map(|port| port.listen_port), last);
        }
    }
    group.admit(old, &snapshot.pods).ok()
}
