//! Keeps the allocator in step with the requests, and rebuilds it from the cluster.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::{
    allocator::{Claim, PortAllocator},
    desired::DesiredConfig,
    quota,
    request::{Request, cluster_service_name},
    runs::PLACEHOLDER,
    snapshot::{Declared, Snapshot},
};
use crate::model::{Port, settings::Config};

/// A port stands in three places. Any one of them may have been edited or deleted while no
/// operator ran, so two that agree outvote the record.
pub fn recover(record: Option<&str>, snapshot: &Snapshot) -> PortAllocator {
    let routed = snapshot.routes.values().flat_map(|route| &route.ports);
    let routed: HashSet<_> = routed
        .map(|(claim, port)| (port.get(), claim.clone()))
        .collect();
    let in_status: Vec<_> = snapshot.declared.iter().flat_map(ports_in_status).collect();
    let mut allocator = PortAllocator::default();
    for (port, claim) in in_status
        .iter()
        .filter(|in_status| routed.contains(in_status))
    {
        allocator.restore(*port, claim.clone());
    }
    allocator.restore_text(record.unwrap_or_default());
    for (port, claim) in routed.into_iter().chain(in_status) {
        allocator.restore(port, claim);
    }
    if record.is_none() {
        allocator.quarantine_gaps(snapshot.time);
    }
    allocator
}

fn ports_in_status(declared: &Declared) -> impl Iterator<Item = (u16, Claim)> {
    let ports = declared
        .resource
        .status()
        .into_iter()
        .flat_map(|status| &status.ports);
    ports.map(|in_status| {
        let (owner, protocol, port) = (
            declared.request.cluster_service.clone(),
            in_status.protocol,
            in_status.port,
        );
        (
            in_status.listen_port,
            Claim {
                owner,
                protocol,
                port,
            },
        )
    })
}

/// In the order of the request's ports. `None` unless each has one.
pub fn listen_ports(allocator: &PortAllocator, request: &Request) -> Option<Vec<Port>> {
    request
        .ports
        .iter()
        .map(|port| allocator.port_of(&request.claim(port)))
        .collect()
}

/// Gives ports to the `admitted`, and releases those that nothing names any more.
pub fn update<'a>(
    allocator: &mut PortAllocator,
    snapshot: &Snapshot,
    admitted: impl Iterator<Item = &'a Request>,
    configs: &BTreeMap<String, DesiredConfig>,
) {
    let mut runs: HashMap<_, BTreeSet<u16>> = HashMap::new();
    let mut needed = HashSet::new();
    for (group, desired) in configs {
        for port in desired.services().flat_map(|service| &service.ports) {
            runs.entry((group.as_str(), port.protocol))
                .or_default()
                .insert(port.listen_port.get());
            needed.insert(port.listen_port.get());
        }
    }
    // A deleted Service's ports count as its namespace's until they are free, so that a team's
    // churn uses up only its own share.
    let requests = snapshot.declared.iter().map(|declared| &declared.request);
    let owners = || {
        requests
            .clone()
            .map(|request| (&*request.cluster_service, &*request.namespace))
    };
    let reports = snapshot
        .proxies
        .iter()
        .filter_map(|(_, poll)| poll.report());
    let with_flows = reports.flat_map(|report| &report.with_flows);
    let with_flows = with_flows.map(|(owner, name)| (owner.as_str(), name.namespace()));
    let mut held = allocator.usage(owners().chain(with_flows));
    for request in admitted {
        let new = (request.ports.iter()).filter(|port| !allocator.knows(&request.claim(port)));
        let (new, held) = (
            new.count(),
            held.entry(request.namespace.clone()).or_default(),
        );
        if new > 0 && !quota::is_within_share(*held + new, allocator.free().saturating_sub(new)) {
            continue;
        }
        *held += new;
        for port in &request.ports {
            let neighbours = runs.entry((&request.group, port.protocol)).or_default();
            allocator.assign(&request.claim(port), neighbours);
        }
    }
    // The new owners may be deleted before the next call.
    allocator.usage(owners());
    let routed = snapshot.routes.values().flat_map(|route| &route.ports);
    needed.extend(routed.map(|(_, port)| port.get()));
    for request in snapshot.declared.iter().map(|declared| &declared.request) {
        let held = request
            .ports
            .iter()
            .filter_map(|port| allocator.port_of(&request.claim(port)));
        needed.extend(held.map(Port::get));
    }

    // A proxy counts flows by Service, so any flow of its last holder keeps a port from others.
    let is_busy = |port: u16, claim: &Claim| {
        snapshot
            .proxies
            .iter()
            .any(|(proxy, poll)| match poll.report() {
                None => proxy.ready,
                Some(report) => {
                    report.ports.contains(&port) || report.with_flows.contains_key(&claim.owner)
                }
            })
    };
    allocator.release(snapshot.time, |port, _| needed.contains(&port), is_busy);
}

/// Drops from a predecessor's config what the allocator does not bear out, and quarantines it.
pub fn drop_unallocated(config: &mut Config, allocator: &mut PortAllocator, time: u64) {
    for service in &mut config.services {
        let owner = cluster_service_name(service.name.as_str());
        let is_placeholder = service.name.as_str() == PLACEHOLDER;
        service.ports.retain(|port| {
            allocator.quarantine(port.listen_port.get(), time);
            is_placeholder || allocator.owner_of(port.listen_port) == Some(&owner)
        });
    }
}
