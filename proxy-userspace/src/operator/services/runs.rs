//! Keeps the listen ports of a group on the host's network within the limit of runs.
//!
//! A deletion can split a run in two. Near the limit, the freed ports therefore stay in the config
//! under a *placeholder*, a Service that admits nobody, until the runs are few enough without them.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use super::quota::is_within_share;
use crate::model::{
    Port, Protocol, ServiceName, Target,
    settings::{Config, PortMapping, Service},
};

/// The placeholder's name. Every other Service's has a namespace in it.
pub const PLACEHOLDER: &str = "reserved-ports";
pub const LIMIT: &str = "128 runs of listen ports on the host's network, or this namespace's share";
/// Deletions split the ports into no more runs than this, so that they leave some for newcomers.
pub const SPLIT_RUNS: usize = 96;

type ListenPort = (Protocol, u16);

/// A set of ports that is within the limits, and of which any subset can be filled up again.
pub struct Runs {
    ports: BTreeSet<ListenPort>,
    count: usize,
    /// How many runs begin with a port of each namespace.
    begun: HashMap<String, usize>,
}

impl Runs {
    pub fn of<'a>(services: impl Iterator<Item = &'a Service>) -> Self {
        let services = Vec::from_iter(services);
        let ports = BTreeSet::from_iter(services.iter().copied().flat_map(listen_ports));
        let begins = |&(protocol, port): &ListenPort| !ports.contains(&(protocol, port - 1));
        let mut begun = HashMap::<String, usize>::new();
        for service in services {
            let own = begun.entry(service.namespace().into()).or_default();
            *own += listen_ports(service).filter(begins).count();
        }
        let count = begun.values().sum();
        Self {
            ports,
            count,
            begun,
        }
    }

    /// Adds a Service's ports, unless that would pass a limit.
    pub fn try_add(&mut self, service: &Service, is_shared: bool) -> bool {
        let (mut count, mut added) = (self.count, Vec::new());
        for (protocol, port) in listen_ports(service) {
            if self.ports.insert((protocol, port)) {
                let neighbours = [port - 1, port.wrapping_add(1)].map(|next| (protocol, next));
                let joined = neighbours
                    .iter()
                    .filter(|neighbour| self.ports.contains(neighbour));
                count = count + 1 - joined.count();
                added.push((protocol, port));
            }
        }
        let own = self.begun.entry(service.namespace().into()).or_default();
        let new = count.saturating_sub(self.count);
        let is_fair = !is_shared
            || new == 0
            || is_within_share(*own + new, Config::MAX_RUNS.saturating_sub(count));
        let fits = is_fair && count <= Config::MAX_RUNS && self.ports.len() <= Config::MAX_PORTS;
        if fits {
            (self.count, *own) = (count, *own + new);
        } else {
            added.iter().for_each(|port| _ = self.ports.remove(port));
        }
        fits || added.is_empty()
    }

    /// The placeholder that these Services need, if any, made of this set's ports.
    pub fn placeholder<'a>(
        &self,
        services: impl Iterator<Item = &'a Service>,
        floating: &[IpAddr],
    ) -> Result<Option<Service>, &'static str> {
        let used = Self::of(services);
        let excess = used.count.saturating_sub(SPLIT_RUNS);
        if excess == 0 {
            return Ok(None);
        }
        let pairs = used.ports.iter().zip(used.ports.iter().skip(1));
        let mut gaps = Vec::from_iter(pairs.filter_map(|(&(protocol, last), next)| {
            let gap = last + 1..next.1;
            let is_spare = gap
                .clone()
                .all(|port| self.ports.contains(&(protocol, port)));
            (protocol == next.0 && !gap.is_empty() && is_spare).then_some((protocol, gap))
        }));
        gaps.sort_by_key(|(_, gap)| gap.len());
        gaps.truncate(excess);
        if used.count - gaps.len() > Config::MAX_RUNS {
            return Err(LIMIT);
        } else if gaps.is_empty() {
            return Ok(None);
        }
        let ports = gaps.into_iter().flat_map(|(protocol, gap)| {
            gap.filter_map(Port::new).map(move |port| PortMapping {
                protocol,
                listen_port: port,
                target_port: port,
            })
        });
        Ok(Some(Service {
            name: ServiceName::new(PLACEHOLDER).expect("a short name"),
            target: Target::Address(unused_target(floating)),
            ports: ports.collect(),
            health_check: None,
            allow_from: Some(Vec::new()),
            target_service: None,
            clients: None,
            refuse_after: None,
            allowed_targets: None,
            via: None,
            source_addresses: Vec::new(),
            max_connections: None,
            close_idle_after: None,
        }))
    }
}

/// An address for documentation, which a gateway with these floating addresses takes as a target.
/// No packet goes there, since the placeholder admits nobody.
pub fn unused_target(floating: &[IpAddr]) -> IpAddr {
    let nth = |host: u8| match floating.first() {
        Some(IpAddr::V6(_)) => IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, u16::from(host)]),
        _ => IpAddr::from([192, 0, 2, host]),
    };
    let unused = (1..u8::MAX)
        .map(nth)
        .find(|address| !floating.contains(address));
    unused.unwrap_or(nth(u8::MAX))
}

fn listen_ports(service: &Service) -> impl Iterator<Item = ListenPort> {
    (service.ports.iter()).map(|port| (port.protocol, port.listen_port.get()))
}
