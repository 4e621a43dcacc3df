//! Keeps the ledger in step with the requests, and rebuilds it from the cluster.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::{
    book::Book,
    ledger::{Claim, Ledger},
    request::{Request, backing_name},
    room,
    runs::FILLER,
    world::{Case, World},
};
use crate::model::{Port, settings::Config};

/// A port stands in three places. Any one of them may have been edited or deleted while no
/// operator ran, so two that agree outvote the record.
pub fn recover(record: Option<&str>, world: &World) -> Ledger {
    let routed = world.routes.values().flat_map(|it| &it.ports);
    let routed: HashSet<_> = routed
        .map(|(claim, port)| (port.get(), claim.clone()))
        .collect();
    let told: Vec<_> = world.cases.iter().flat_map(told_in_status).collect();
    let mut ledger = Ledger::default();
    for (port, claim) in told.iter().filter(|it| routed.contains(it)) {
        ledger.restore(*port, claim.clone());
    }
    ledger.restore_text(record.unwrap_or_default());
    for (port, claim) in routed.into_iter().chain(told) {
        ledger.restore(port, claim);
    }
    if record.is_none() {
        ledger.distrust_gaps(world.time);
    }
    ledger
}

fn told_in_status(case: &Case) -> impl Iterator<Item = (u16, Claim)> {
    let ports = case.resource.status().into_iter().flat_map(|it| &it.ports);
    ports.map(|it| {
        let (owner, protocol, port) = (case.request.backing.clone(), it.protocol, it.port);
        (
            it.listen_port,
            Claim {
                owner,
                protocol,
                port,
            },
        )
    })
}

/// In the order of the request's ports. `None` unless each has one.
pub fn listen_ports(ledger: &Ledger, request: &Request) -> Option<Vec<Port>> {
    request
        .ports
        .iter()
        .map(|it| ledger.port_of(&request.claim(it)))
        .collect()
}

/// Gives ports to the `admitted`, and releases those that nothing names any more.
pub fn update<'a>(
    ledger: &mut Ledger,
    world: &World,
    admitted: impl Iterator<Item = &'a Request>,
    books: &BTreeMap<String, Book>,
) {
    let mut runs: HashMap<_, BTreeSet<u16>> = HashMap::new();
    let mut needed = HashSet::new();
    for (group, book) in books {
        for port in book.services().flat_map(|it| &it.ports) {
            runs.entry((group.as_str(), port.protocol))
                .or_default()
                .insert(port.listen_port.get());
            needed.insert(port.listen_port.get());
        }
    }
    // A deleted Service's ports count as its namespace's until they are free, so that a team's
    // churn uses up only its own share.
    let requests = world.cases.iter().map(|case| &case.request);
    let declared = || {
        requests
            .clone()
            .map(|request| (&*request.backing, &*request.namespace))
    };
    let reports = world.proxies.iter().filter_map(|(_, word)| word.report());
    let with_flows = reports.flat_map(|report| &report.with_flows);
    let with_flows = with_flows.map(|(owner, name)| (owner.as_str(), name.namespace()));
    let mut held = ledger.usage(declared().chain(with_flows));
    for request in admitted {
        let new = (request.ports.iter()).filter(|it| !ledger.knows(&request.claim(it)));
        let (new, held) = (
            new.count(),
            held.entry(request.namespace.clone()).or_default(),
        );
        if new > 0 && !room::is_within_share(*held + new, ledger.free().saturating_sub(new)) {
            continue;
        }
        *held += new;
        for port in &request.ports {
            let neighbours = runs.entry((&request.group, port.protocol)).or_default();
            ledger.assign(&request.claim(port), neighbours);
        }
    }
    // The new owners may be deleted before the next call.
    ledger.usage(declared());
    let routed = world.routes.values().flat_map(|it| &it.ports);
    needed.extend(routed.map(|(_, port)| port.get()));
    for request in world.cases.iter().map(|it| &it.request) {
        let held = request
            .ports
            .iter()
            .filter_map(|it| ledger.port_of(&request.claim(it)));
        needed.extend(held.map(Port::get));
    }

    // A proxy counts flows by Service, so any flow of its last holder keeps a port from others.
    let is_busy = |port: u16, claim: &Claim| {
        world
            .proxies
            .iter()
            .any(|(proxy, word)| match word.report() {
                None => proxy.ready,
                Some(report) => {
                    report.ports.contains(&port) || report.with_flows.contains_key(&claim.owner)
                }
            })
    };
    ledger.release(world.time, |port, _| needed.contains(&port), is_busy);
}

/// Drops from a predecessor's config what the ledger does not bear out, and quarantines it.
pub fn vet(config: &mut Config, ledger: &mut Ledger, time: u64) {
    for service in &mut config.services {
        let owner = backing_name(service.name.as_str());
        let is_filler = service.name.as_str() == FILLER;
        service.ports.retain(|it| {
            ledger.distrust(it.listen_port.get(), time);
            is_filler || ledger.owner_of(it.listen_port) == Some(&owner)
        });
    }
}
