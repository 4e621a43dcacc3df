//! Services as the programs know them: an id, listeners and allowFrom rules.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    time::Instant,
};

use bytemuck::Zeroable;
use proxy_common::{
    address::{self, Family},
    tables::{ListenKey, Listener, MAX_SERVICES, MAX_TARGETS, Name, PathId, ServiceId},
    time::Span,
};

use super::{
    error::Error,
    ids::Ids,
    kernel::{AllowRule, Maps},
};
use crate::model::{
    Port, Protocol, ServiceName,
    settings::{PortMapping, Service},
    traffic::Condition,
};

/// Where a Service of the plan stands.
pub struct Placement {
    /// `None` if no id is free.
    pub id: Option<ServiceId>,
    pub condition: Condition,
    pub targets: Vec<(IpAddr, PathId)>,
    /// The TCP listen ports that are left to the node's own processes.
    pub yielded: Vec<Port>,
}

pub struct Services {
    ids: Ids<ServiceName>,
    rules: HashSet<AllowRule>,
}

impl Services {
    pub fn open(maps: &Maps) -> Result<Self, Error> {
        let mut names = Vec::new();
        for (id, name) in maps.names()? {
            let text = name
                .bytes
                .get(..name.len.into())
                .and_then(|bytes| str::from_utf8(bytes).ok());
            names.extend(
                text.and_then(|text| ServiceName::new(text).ok())
                    .map(|name| (name, id)),
            );
        }
        Ok(Self {
            ids: Ids::new(MAX_SERVICES, names),
            rules: maps.allow_rules()?.into_iter().collect(),
        })
    }

    /// Every Service that has an id, removed ones included.
    pub fn all(&self) -> impl Iterator<Item = (&ServiceName, ServiceId)> {
        self.ids.iter().map(|(name, id)| (name, ServiceId(id)))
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

    /// Makes these the only Services that take new flows.
    pub fn publish<'a>(
        &mut self,
        maps: &mut Maps,
        placed: impl Iterator<Item = (&'a Service, &'a Placement)>,
    ) -> Result<(), Error> {
        let (mut listeners, mut rules, mut ids) = (HashMap::new(), HashSet::new(), HashSet::new());
        for (service, placement) in placed {
            let Some(id) = placement.id else { continue };
            ids.insert(id.0);
            listeners.extend(self::listeners(service, id, placement));
            rules.extend(
                service
                    .allow_from
                    .iter()
                    .flatten()
                    .map(|range| (id, range.trunc())),
            );
        }
        // New rules go in before the listeners that need them, and old ones come out after.
        for rule in &rules {
            if !self.rules.contains(rule) {
                maps.allow(rule)?;
                self.rules.insert(*rule);
            }
        }
        maps.listeners.sync(&listeners)?;
        for rule in &self.rules - &rules {
            maps.disallow(&rule)?;
            self.rules.remove(&rule);
        }
        self.ids.retire(Instant::now(), |id| ids.contains(&id));
        Ok(())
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

fn listeners(
    service: &Service,
    id: ServiceId,
    placement: &Placement,
) -> impl Iterator<Item = (ListenKey, Listener)> {
    let targets = &placement.targets;
    let mut shared = Listener {
        service: id,
        restricted: service.allow_from.is_some().into(),
        max_connections: service.max_connections.map_or(0, u32::from),
        refuse_after: service.refuse_after.map_or(Span(0), Span::of),
        ..Listener::default()
    };
    for family in [Family::V4, Family::V6] {
        // Only with no target of its own family is a client translated to the other.
        let is_own = |address: &IpAddr| Family::of(*address) == family;
        let has_own = targets.iter().any(|(address, _)| is_own(address));
        let paths = targets
            .iter()
            .filter(|(address, _)| is_own(address) == has_own);
        for (position, (_, path)) in paths.take(MAX_TARGETS).enumerate() {
            shared.paths[family.index()][position] = *path;
            shared.path_count[family.index()] += 1;
        }
    }
    let served = service.ports.iter().filter(|mapping| {
        mapping.protocol != Protocol::Tcp || !placement.yielded.contains(&mapping.listen_port)
    });
    served.map(move |mapping| {
        shared.target_port = address::Port::new(mapping.target_port.get());
        (listen_key(mapping), shared)
    })
}

pub fn listen_key(mapping: &PortMapping) -> ListenKey {
    ListenKey {
        port: address::Port::new(mapping.listen_port.get()),
        protocol: match mapping.protocol {
            Protocol::Tcp => address::Protocol::TCP,
            Protocol::Udp => address::Protocol::UDP,
        },
        zero: 0,
    }
}
