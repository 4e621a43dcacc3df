//! Gives a Service an id, and a path to each address that can be reached.

use std::net::{IpAddr, SocketAddr};

use proxy_common::tables::{MAX_PATHS, MAX_PATHS_IN_USE, MAX_TARGETS, PathId};

use super::Reconciler;
use crate::{
    datapath::{
        Error, PlannedService,
        network::{Destination, NoRoute},
        services::{Placement, TOO_MANY_REMOVED, listen_key},
        socket_lb::BLACK_HOLE,
    },
    model::{
        Family, Protocol,
        settings::Service,
        tenancy::Veto,
        traffic::{Condition, DownAddress},
    },
};

impl Reconciler {
    /// It uses up to `most` addresses of each family.
    pub(super) fn place(
        &mut self,
        planned: &PlannedService,
        most: usize,
    ) -> Result<Placement, Error> {
        let service = &planned.service;
        let id = self.services.assign(&mut self.maps, &service.name)?;
        let tcp = service
            .ports
            .iter()
            .filter(|it| it.protocol == Protocol::Tcp);
        let ports = tcp.map(|mapping| mapping.listen_port);
        let yielded = Vec::from_iter(ports.filter(|port| self.occupied.contains(&port.get())));
        let down = |cause: &str| Placement {
            id,
            condition: Condition::Down(cause.into()),
            targets: Vec::new(),
            unusable: Vec::new(),
            yielded: yielded.clone(),
        };
        let Some(id) = id else {
            return Ok(down(TOO_MANY_REMOVED));
        };
        if !self.plan.unanswered.contains(&service.name) {
            self.inherited.remove(&id);
        }
        let mut addresses = match (&planned.addresses, self.inherited.get(&id)) {
            (Ok(addresses), _) => addresses.clone(),
            (Err(_), Some(inherited)) if !inherited.is_empty() => inherited.clone(),
            (Err(cause), _) => return Ok(down(cause)),
        };

        // A family with no source of its own is the cause only if no other is left.
        let has_source = |address: &IpAddr| service.source_for(*address).is_some();
        if addresses.iter().any(has_source) {
            addresses.retain(has_source);
        }
        // As with any address that no target may have, one discredits the whole answer.
        if let Some(address) = addresses.iter().find(|it| !service.allows_target(**it)) {
            return Ok(down(&format!("{address} {}", Veto::NotAllowed)));
        }

        let mut placement = down("the target has no address");
        let mut protected = Vec::new();
        for address in addresses {
            let siblings = placement
                .targets
                .iter()
                .filter(|(other, _)| Family::of(*other) == Family::of(address));
            if siblings.count() >= most {
                continue;
            }
            let reason = match self.path_to(service, address) {
                Ok(path) if self.is_protected(service, path) => {
                    protected.push((address, path));
                    format!("an IPsec policy covers {address}, and Outfall cannot encrypt")
                }
                Ok(path) => {
                    placement.targets.push((address, path));
                    continue;
                }
                Err(Condition::Down(cause)) => cause,
                Err(condition) => {
                    placement.condition = condition;
                    continue;
                }
            };
            placement.condition = Condition::Down(reason.clone());
            placement.unusable.push(DownAddress { address, reason });
        }
        if let Some(port) = yielded.first() {
            let cause = format!("a process of the node listens on TCP port {port}");
            placement.condition = Condition::Down(cause);
        } else if !placement.targets.is_empty() {
            placement.condition = Condition::Up;
        }
        if placement.targets.is_empty() {
            // The programs then count each refusal under its true reason.
            placement.targets = protected;
        }
        Ok(placement)
    }

    /// Whether IPsec forbids every port of the Service on this path.
    fn is_protected(&self, service: &Service, path: PathId) -> bool {
        let path = &self.router.paths.all()[&path];
        let source = SocketAddr::new(path.source.into(), 0);
        service.ports.iter().all(|mapping| {
            let target = SocketAddr::new(path.target.into(), mapping.target_port.get());
            (self.router.policies).protect(source, target, listen_key(mapping).protocol)
        })
    }

    fn path_to(&mut self, service: &Service, address: IpAddr) -> Result<PathId, Condition> {
        if (self.socket_lb.as_ref()).is_some_and(|it| it.is_black_hole(address)) {
            return Err(Condition::Down(format!("{address} {BLACK_HOLE}")));
        }
        let to = Destination::of(service, address, &self.addresses)
            .map_err(|cause| Condition::Down(cause.to_string()))?;
        let source = match self.router.paths.route(&mut self.netlink, &self.links, &to) {
            Ok(route) if self.options.covers(&route.link) => {
                let mut ports = service.ports.iter().filter(|_| self.has_port_rules);
                if let Some(port) =
                    ports.find(|port| !self.netlink.routes_port_alike(&to, port, route))
                {
                    return Err(Condition::Down(format!(
                        "an `ip rule` routes port {} of {address} by itself, which Outfall cannot \
                         follow; route the address, or set `via` or `sourceAddress`",
                        port.target_port
                    )));
                }
                route.source
            }
            Ok(route) => {
                let name = &route.link.name;
                return Err(Condition::Down(format!(
                    "its replies would come by {name}; add `--interface {name}`"
                )));
            }
            Err(NoRoute::Interface(name)) if service.via.is_some() && !self.seen.contains(name) => {
                return Err(Condition::AwaitingInterface(name.clone()));
            }
            Err(cause) => return Err(Condition::Down(cause.to_string())),
        };
        let path = self.router.paths.assign(&to, source);
        path.ok_or_else(|| {
            let cause = format!("flows and Services use the limit of {MAX_PATHS} target addresses");
            Condition::Down(cause)
        })
    }
}

/// How many addresses of a family each Service may use, for all of them to fit.
pub(super) fn addresses_each(services: &[PlannedService]) -> usize {
    let lists = services.iter().flat_map(|planned| &planned.addresses);
    let counts: Vec<usize> = lists
        .flat_map(|list| {
            let ipv4 = list.iter().filter(|address| address.is_ipv4()).count();
            [ipv4, list.len() - ipv4]
        })
        .collect();
    let total = |most: usize| counts.iter().map(|count| most.min(*count)).sum::<usize>();
    let mut choices = (1..=MAX_TARGETS).rev();
    choices
        .find(|most| total(*most) <= MAX_PATHS_IN_USE)
        .unwrap_or(1)
}
