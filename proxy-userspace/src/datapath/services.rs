//! Services as the programs know them: an id, frontends and allowFrom rules.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    time::Instant,
};

use bytemuck::Zeroable;
use ipnet::IpNet;
use proxy_common::{
    address::{self, Family},
    health::BackendPort,
    maps::{BackendId, Frontend, FrontendKey, MAX_SERVICES, MAX_TARGETS, Name, ServiceId},
    time::Span,
};

use super::{
    error::Error,
    ids::Ids,
    kernel::{AllowRule, Maps},
    outliers::Outliers,
    tunnel,
};
use crate::model::{
    Port, Protocol, ServiceName,
    settings::{PortMapping, Service},
    traffic::{Condition, DownAddress},
};

pub const TOO_MANY_REMOVED: &str =
    "the removed Services that still have flows are over the limit of 4,096";

/// Where a Service or a policy of the plan stands.
pub struct Placement {
    /// `None` if no id is free.
    pub id: Option<ServiceId>,
    pub condition: Condition,
    /// A policy has its SNAT addresses here.
    pub targets: Vec<(IpAddr, BackendId)>,
    /// The addresses that cannot be used, and why.
    pub unusable: Vec<DownAddress>,
    /// The TCP listen ports that are left to the node's own processes.
    pub yielded: Vec<Port>,
}

pub struct Services {
    ids: Ids<ServiceName>,
    rules: HashSet<AllowRule>,
}

impl Services {
    pub fn open(maps: &Maps) -> Result<Self, Error> {
        let names = maps.names()?.into_iter();
        let names = names.filter_map(|(id, name)| Some((read_name(&name)?, id)));
        Ok(Self {
            ids: Ids::new(MAX_SERVICES, names),
            rules: maps.allow_rules()?.into_iter().collect(),
        })
    }

    /// Every Service that has an id, removed ones included.
    pub fn all(&self) -> impl Iterator<Item = (&ServiceName, ServiceId)> {
        self.ids.iter().map(|(name, id)| (name, ServiceId(id)))
    }

    /// Whether there is an id for each of these Services.
    pub fn have_room_for<'a>(&self, names: impl Iterator<Item = &'a ServiceName>) -> bool {
        let new = names.filter(|name| !self.ids.has(name)).count();
        self.ids.len() + new <= MAX_SERVICES as usize
    }

    pub fn assign(
        &mut self,
        maps: &mut Maps,
        name: &ServiceName,
    ) -> Result<Option<ServiceId>, Error> {
        let prepare = |id: u16| {
            let text = name.as_str().as_bytes();
            let mut entry = Name {
                len: text.len() as u8,
                ..Name::zeroed()
            };
            entry.bytes[..text.len()].copy_from_slice(text);
            maps.clear_counters(ServiceId(id))?;
            maps.set_name(id, &entry)
        };
        Ok(self.ids.assign(name, prepare)?.map(ServiceId))
    }

    /// Makes these the only Services and policies that take new flows. True if a frontend has changed.
    pub fn publish<'a>(
        &mut self,
        maps: &mut Maps,
        placed: impl Iterator<Item = (&'a Service, &'a Placement)> + Clone,
        policies: tunnel::Entries,
        known_clients: &[IpNet],
        outliers: &Outliers,
    ) -> Result<bool, Error> {
        let tunnel::Entries {
            mut frontends,
            mut rules,
        } = policies;
        let mut contention = Contention::among(placed.clone());
        contention.services += frontends.len();
        for (service, placement) in placed {
            let Some(id) = placement.id else { continue };
            frontends.extend(self::frontends(
                service,
                id,
                placement,
                &contention,
                outliers,
            ));
            rules.extend(
                service
                    .allow_from
                    .iter()
                    .flatten()
                    .map(|range| (id, range.trunc())),
            );
        }
        rules.extend(known_clients.iter().map(|range| (ServiceId::KNOWN, *range)));
        // New rules go in before the frontends that need them, and old ones come out after.
        let mut new = Vec::from_iter(&rules - &self.rules);
        // A Pod that waits must be admitted before it is known, or it would be refused.
        new.sort_unstable_by_key(|(id, _)| *id == ServiceId::KNOWN);
        for rule in new {
            maps.allow(&rule)?;
            self.rules.insert(rule);
        }
        let has_changed = (frontends.iter()).any(|(key, new)| maps.frontends.get(key) != Some(new));
        maps.frontends.sync(&frontends)?;
        for rule in &self.rules - &rules {
            maps.disallow(&rule)?;
            self.rules.remove(&rule);
        }
        Ok(has_changed)
    }

    pub fn retire(&mut self, wanted: &HashSet<ServiceId>) {
        (self.ids).retire(Instant::now(), |id| wanted.contains(&ServiceId(id)));
    }

    /// Frees the ids that were retired before `cutoff` and that no slot refers to.
    pub fn collect(
        &mut self,
        maps: &mut Maps,
        cutoff: Instant,
        used: &HashSet<ServiceId>,
    ) -> Result<bool, Error> {
        let freed = self.ids.collect(cutoff, |id| used.contains(&ServiceId(id)));
        freed.iter().try_for_each(|id| maps.remove_name(*id))?;
        Ok(!freed.is_empty())
    }
}

pub fn read_name(name: &Name) -> Option<ServiceName> {
    ServiceName::new(str::from_utf8(name.bytes.get(..name.len.into())?).ok()?).ok()
}

/// A target's address, port and protocol.
type Endpoint = (IpAddr, Port, Protocol);

/// What Services compete for.
struct Contention {
    services: usize,
    /// The endpoints that more than one Service leads to.
    shared: HashSet<Endpoint>,
}

impl Contention {
    fn among<'a>(placed: impl Iterator<Item = (&'a Service, &'a Placement)>) -> Self {
        let (mut services, mut shared, mut users) = (0, HashSet::new(), HashMap::new());
        for (service, placement) in placed {
            services += 1;
            for endpoint in service
                .ports
                .iter()
                .flat_map(|mapping| endpoints(mapping, placement))
            {
                if *users.entry(endpoint).or_insert(services) != services {
                    shared.insert(endpoint);
                }
            }
        }
        Self { services, shared }
    }

    fn shares(&self, mapping: &PortMapping, placement: &Placement) -> u32 {
        let shares_ports =
            endpoints(mapping, placement).any(|endpoint| self.shared.contains(&endpoint));
        (u32::from(self.services > 1) * Frontend::SHARES_TABLE)
            | (u32::from(shares_ports) * Frontend::SHARES_PORTS)
    }
}

fn endpoints(mapping: &PortMapping, placement: &Placement) -> impl Iterator<Item = Endpoint> {
    (placement.targets.iter()).map(|(address, _)| (*address, mapping.target_port, mapping.protocol))
}

fn frontends(
    service: &Service,
    id: ServiceId,
    placement: &Placement,
    contention: &Contention,
    outliers: &Outliers,
) -> impl Iterator<Item = (FrontendKey, Frontend)> {
    let tcp = service
        .ports
        .iter()
        .filter(|mapping| mapping.protocol == Protocol::Tcp);
    let tcp_ports = tcp.count();
    let served = service.ports.iter().filter(|mapping| {
        mapping.protocol != Protocol::Tcp || !placement.yielded.contains(&mapping.listen_port)
    });
    served.map(move |mapping| {
        let mut frontend = Frontend {
            service: id,
            target_port: address::Port::new(mapping.target_port.get()),
            restricted: service.allow_from.is_some().into(),
            max_connections: service.max_connections.map_or(0, u32::from),
            refuse_after: service.refuse_after.map_or(Span(0), Span::of),
            ports: match mapping.protocol {
                Protocol::Tcp => tcp_ports,
                Protocol::Udp => service.ports.len() - tcp_ports,
            } as u16,
            shares: contention.shares(mapping, placement),
            ..Frontend::default()
        };
        for family in [Family::V4, Family::V6] {
            let (answering, ejected): (Vec<BackendId>, Vec<BackendId>) =
                backends_for(family, placement).partition(|backend| {
                    outliers.fault(&backend_port(*backend, mapping)).is_none()
                });
            let at = family.index();
            (frontend.backends[at]
                .iter_mut()
                .zip(answering.iter().chain(&ejected)))
            .for_each(|(place, backend)| *place = *backend);
            // With no address left, any is worth a try.
            (frontend.backend_count[at], frontend.ejected_count[at]) = match answering.len() {
                0 => (ejected.len() as u8, 0),
                count => (count as u8, ejected.len() as u8),
            };
        }
        (frontend_key(mapping), frontend)
    })
}

/// Only with no target of its own family is a client translated to the other.
fn backends_for(family: Family, placement: &Placement) -> impl Iterator<Item = BackendId> {
    let is_own = move |address: &IpAddr| Family::of(*address) == family;
    let has_own = placement.targets.iter().any(|(address, _)| is_own(address));
    let targets = placement.targets.iter();
    let chosen = targets.filter(move |(address, _)| is_own(address) == has_own);
    chosen.map(|(_, backend)| *backend).take(MAX_TARGETS)
}

pub fn backend_port(backend: BackendId, mapping: &PortMapping) -> BackendPort {
    let port = address::Port::new(mapping.target_port.get());
    BackendPort::new(backend, port, frontend_key(mapping).protocol)
}

pub fn frontend_key(mapping: &PortMapping) -> FrontendKey {
    FrontendKey {
        port: address::Port::new(mapping.listen_port.get()),
        protocol: match mapping.protocol {
            Protocol::Tcp => address::Protocol::TCP,
            Protocol::Udp => address::Protocol::UDP,
        },
        zero: 0,
    }
}
