//! Decides which group's config holds which Service.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{
    book::{Book, Draft},
    entrances::{self, Holders},
    ledger::Ledger,
    objects, ports,
    request::Group,
    runs::FILLER,
    world::{Case, World},
};
use crate::{
    model::{
        ServiceName,
        settings::{PortMapping, Service},
    },
    operator::{api::Obstacle, cache::is_ours},
};

/// What has become of a request.
#[derive(Debug)]
pub enum Admission {
    Admitted(Box<Service>),
    /// A group that serves it already goes on doing so.
    Waiting(Obstacle),
    /// No group serves it, from this pass on.
    Refused(Obstacle),
}

/// One for each of the world's cases.
pub fn admit(world: &World) -> Vec<Admission> {
    let (mut backings, mut holders) = (HashSet::new(), Holders::of(world));
    let mut admit = |case: &Case| {
        let request = &case.request;
        let entry = request.settings.clone()?;
        let taken = |name: &str| {
            let why = format!(
                "Service {name} exists and is not this resource's; delete it, or choose another name"
            );
            Err(Obstacle::new("NameTaken", why))
        };
        if case
            .front
            .as_ref()
            .is_some_and(|it| !objects::is_front(it, request))
        {
            return taken(request.key.as_str());
        }
        if !backings.insert(request.backing.clone())
            || case.backing.as_deref().is_some_and(|it| !is_ours(it))
        {
            return taken(&request.backing);
        }
        Ok(match world.groups.get(&request.group) {
            Some(group) => {
                let entry = group.admit(entry, &world.pods)?.into();
                entrances::check_protocols(request, group)?;
                (holders.claim(request, group))
                    .map_or_else(Admission::Waiting, |()| Admission::Admitted(entry))
            }
            None => Admission::Waiting(Obstacle::new(
                "GroupNotFound",
                format!("there is no ProxyGroup {}", request.group),
            )),
        })
    };
    world
        .cases
        .iter()
        .map(|case| admit(case).unwrap_or_else(Admission::Refused))
        .collect()
}

/// Makes each book's next edition, with the ports of `ledger`. What it has to leave out is no
/// longer admitted, and `portless` says why a request may lack a port.
pub fn compose(
    books: &mut BTreeMap<String, Book>,
    world: &World,
    admissions: &mut [Admission],
    ledger: &Ledger,
    portless: &Obstacle,
) {
    let mut drafts: HashMap<&str, Vec<Draft>> = HashMap::new();
    for (Case { request, .. }, admission) in world.cases.iter().zip(&mut *admissions) {
        let Admission::Admitted(entry) = admission else {
            continue;
        };
        let Some(listen_ports) = ports::listen_ports(ledger, request) else {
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
            ..(**entry).clone()
        };
        drafts
            .entry(&request.group)
            .or_default()
            .push((service, Some(request.revision())));
    }
    for route in world.routes.values() {
        if let Some(book) = route.group.as_ref().and_then(|it| books.get_mut(it)) {
            book.keep(route.ports.iter().map(|it| it.1), world.now);
        }
    }

    let cases = world.cases.iter().enumerate();
    let index: HashMap<&ServiceName, usize> = cases.map(|(n, it)| (&it.request.key, n)).collect();
    for (name, book) in books {
        let group = &world.groups[name];
        let mut drafts = drafts.remove(name.as_str()).unwrap_or_default();
        let others: Vec<_> = (book.services())
            .filter(|it| it.name.as_str() != FILLER)
            .filter_map(|old| {
                match index
                    .get(&old.name)
                    .map(|&n| (&world.cases[n], &admissions[n]))
                {
                    Some((_, Admission::Refused(_))) => None,
                    Some((case, Admission::Admitted(_))) if case.request.group == *name => None,
                    known => Some((old.clone(), known.map(|it| it.0))),
                }
            })
            .collect();
        for (old, case) in others {
            drafts.extend(linger(old, case, group, book, world).map(|it| (it, None)));
        }
        let with_flows = world
            .reports(name)
            .flat_map(|report| report.with_flows.values());
        book.has_flows(with_flows, world.now);
        for (name, obstacle) in book.compose(group, drafts, &world.pods, world.now) {
            if let Some(&n) = index
                .get(&name)
                .filter(|&&n| world.cases[n].request.group == group.name)
            {
                admissions[n] = Admission::Waiting(obstacle);
            }
        }
    }
}

/// An entry that is no longer wanted in a group, as it stays there while nodes may lead to it.
/// It keeps its target and its way there, which may have been this group's alone.
fn linger(
    mut old: Service,
    case: Option<&Case>,
    group: &Group,
    book: &mut Book,
    world: &World,
) -> Option<Service> {
    let ports = std::mem::take(&mut old.ports);
    old.health_check = None;
    if let Some(case) = case {
        let new = case.request.settings.clone().ok()?;
        (old.allow_from, old.refuse_after) = (new.allow_from, new.refuse_after);
        (old.clients, old.health_check) = (new.clients, new.health_check);
        // A node that is stuck shows by the connections that it still sends.
        let arrivals = world
            .reports(&group.name)
            .filter_map(|it| it.services.get(&old.name)?.last_arrival);
        if let Some(last) = arrivals.max() {
            book.keep(ports.iter().map(|it| it.listen_port), last);
        }
    }
    group.admit(old, &world.pods).ok()
}
