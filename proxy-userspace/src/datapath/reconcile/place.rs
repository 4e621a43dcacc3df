//! Gives a Service a backend for each of its target's addresses that can be reached, or says why not.
//! A policy gets an open backend for each of its sources.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use proxy_common::maps::{BackendId, MAX_BACKENDS, MAX_BACKENDS_IN_USE, MAX_TARGETS, ServiceId};

use super::network::Network;
use crate::{
    datapath::{
        Options, PlannedService,
        network::{Destination, NoRoute},
        routing::Router,
        services::{Placement, TOO_MANY_REMOVED, frontend_key},
        socket_lb::{BLACK_HOLE, SocketLb},
    },
    model::{
        Family, Protocol,
        floating::AddressLink,
        settings::{Policy, Service},
        tenancy::Veto,
        traffic::{Condition, DownAddress},
    },
};

pub struct Placer<'a> {
    pub options: &'a Options,
    pub network: &'a mut Network,
    pub router: &'a mut Router,
    pub socket_lb: Option<&'a SocketLb>,
    /// The TCP ports that the node's own processes listen on.
    pub occupied: Option<&'a BTreeSet<u16>>,
    /// Empty without floating addresses.
    pub floating: &'a [AddressLink],
    /// The addresses of each family that a Service may use.
    pub most: usize,
}

impl Placer<'_> {
    /// `inherited` are the addresses to use while the Service has none of its own.
    pub fn place(
        &mut self,
        planned: &PlannedService,
        id: Option<ServiceId>,
        inherited: &[IpAddr],
    ) -> Placement {
        let service = &planned.service;
        let tcp = service
            .ports
            .iter()
            .filter(|mapping| mapping.protocol == Protocol::Tcp);
        let ports = tcp.map(|mapping| mapping.listen_port);
        let is_occupied = |port: u16| self.occupied.is_some_and(|ports| ports.contains(&port));
        let yielded = Vec::from_iter(ports.filter(|port| is_occupied(port.get())));
        let down = |cause: &str| Placement {
            id,
            condition: Condition::Down(cause.into()),
            targets: Vec::new(),
            unusable: Vec::new(),
            yielded: yielded.clone(),
        };
        if id.is_none() {
            return down(TOO_MANY_REMOVED);
        }
        let mut addresses = match &planned.addresses {
            Ok(addresses) => addresses.clone(),
            Err(cause) if inherited.is_empty() => return down(cause),
            Err(_) => inherited.to_vec(),
        };

        // A family with no source of its own is the cause only if no other is left.
        let has_source = |address: &IpAddr| {
            (service
                .source_for(*address)
                .or_else(|| floating_source(self.floating, service, *address, 0)))
            .is_some()
        };
        if addresses.iter().any(has_source) {
            addresses.retain(has_source);
        }
        // As with any address that no target may have, one discredits the whole answer.
        if let Some(address) = addresses
            .iter()
            .find(|address| !service.allows_target(**address))
        {
            return down(&format!("{address} {}", Veto::NotAllowed));
        }

        let mut placement = down("the target has no address");
        let mut protected = Vec::new();
        for address in addresses {
            let siblings = placement
                .targets
                .iter()
                .filter(|(other, _)| Family::of(*other) == Family::of(address));
            if siblings.count() >= self.most {
                continue;
            }
            let reason = match self.backend_for(service, address) {
                Ok(backend) if self.is_protected(service, backend) => {
                    protected.push((address, backend));
                    format!("an IPsec policy covers {address}, and Outfall cannot encrypt")
                }
                Ok(backend) => {
                    placement.targets.push((address, backend));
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
        placement
    }

    /// `addresses` are the floating ones.
    pub fn place_policy(
        &mut self,
        policy: &Policy,
        id: Option<ServiceId>,
        addresses: &[IpAddr],
    ) -> Placement {
        let mut placement = Placement {
            id,
            condition: Condition::Up,
            targets: Vec::new(),
            unusable: Vec::new(),
            yielded: Vec::new(),
        };
        if id.is_none() {
            placement.condition = Condition::Down(TOO_MANY_REMOVED.into());
            return placement;
        }
        for source in policy.sources(addresses) {
            match (self.router.backends).assign_open(source, policy.name.namespace()) {
                Some(backend) => placement.targets.push((source, backend)),
                None => placement.condition = out_of_backends(),
            }
        }
        placement
    }

    /// Whether IPsec forbids every port of the Service on this backend.
    fn is_protected(&self, service: &Service, backend: BackendId) -> bool {
        let backend = &self.router.backends.all()[&backend];
        let source = SocketAddr::new(backend.source.into(), 0);
        service.ports.iter().all(|mapping| {
            let target = SocketAddr::new(backend.target.into(), mapping.target_port.get());
            (self.router.policies).protect(source, target, frontend_key(mapping).protocol)
        })
    }

    fn backend_for(&mut self, service: &Service, address: IpAddr) -> Result<BackendId, Condition> {
        if (self.socket_lb).is_some_and(|socket_lb| socket_lb.is_black_hole(address)) {
            return Err(Condition::Down(format!("{address} {BLACK_HOLE}")));
        }
        let Network {
            netlink,
            links,
            addresses,
            has_port_rules,
            seen,
        } = self.network;
        let to = Destination::of(service, address, addresses, !self.floating.is_empty())
            .map_err(|cause| Condition::Down(cause.to_string()))?;
        let (mut source, interface) = match self.router.backends.route(netlink, links, &to) {
            Ok(route) if self.options.covers(&route.link) => {
                let mut ports = service.ports.iter().filter(|_| *has_port_rules);
                if let Some(port) = ports.find(|port| !netlink.routes_port_alike(&to, port, route))
                {
                    return Err(Condition::Down(format!(
                        "an `ip rule` routes port {} of {address} by itself, which Outfall cannot \
                         follow; route the address, or set `via` or `sourceAddress`",
                        port.target_port
                    )));
                }
                (route.source, route.link.index)
            }
            Ok(route) => {
                let name = &route.link.name;
                return Err(Condition::Down(format!(
                    "its replies would come by {name}; add `--interface {name}`"
                )));
            }
            Err(NoRoute::Interface(name)) if service.via.is_some() && !seen.contains(name) => {
                return Err(Condition::AwaitingInterface(name.clone()));
            }
            Err(cause) => return Err(Condition::Down(cause.to_string())),
        };
        let floating = floating_source(self.floating, service, address, interface);
        if floating.is_none() && !self.floating.is_empty() {
            return Err(Condition::Down(format!(
                "it has no floating address of the family of {address}"
            )));
        }
        if !service.source_addresses.is_empty() {
            source = floating.unwrap_or(source);
        }
        let backend = (self.router.backends).assign(&to, source, floating, service.namespace());
        backend.ok_or_else(out_of_backends)
    }
}

fn out_of_backends() -> Condition {
    Condition::Down(format!(
        "its namespace's flows and Services hold their share of the {MAX_BACKENDS} target addresses"
    ))
}

/// The floating address from which a Service reaches a target: its `sourceAddress`, else one on the
/// target's interface, else the first of the target's family.
fn floating_source(
    floating: &[AddressLink],
    service: &Service,
    target: IpAddr,
    interface: u32,
) -> Option<IpAddr> {
    let pinned = &service.source_addresses;
    let usable = floating.iter().filter(|link| {
        link.address.is_ipv4() == target.is_ipv4()
            && (pinned.is_empty() || pinned.contains(&link.address))
    });
    let best = usable.min_by_key(|link| link.interface != interface);
    best.map(|link| link.address)
}

/// How many addresses of a family each Service may use, for all of them to fit.
pub fn addresses_each(services: &[PlannedService]) -> usize {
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
        .find(|most| total(*most) <= MAX_BACKENDS_IN_USE)
        .unwrap_or(1)
}
