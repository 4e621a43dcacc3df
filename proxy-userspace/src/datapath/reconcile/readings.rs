//! From the maps' counters to the model.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    time::Duration,
};

use proxy_common::{
    address::{Address, Protocol},
    maps::{Counters, ServiceId, Traffic},
    reason::Reason,
};

use super::Reconciler;
use crate::{
    datapath::{
        Denials, Error, kernel,
        scan::{Directory, by_direction},
        services::{self, Placement},
    },
    model::{
        ServiceName,
        pods::PodDirectory,
        settings::Service,
        traffic::{ByProtocol, Census, Condition, DownAddress, ServiceReading, Work},
    },
};

impl Reconciler {
    /// The plan's Services and policies in its order, and then the removed ones that still have flows.
    pub fn readings(&self, owns_floating: bool) -> Result<Vec<ServiceReading>, Error> {
        let mut readings = Vec::with_capacity(self.placements.len());
        for (planned, placement) in self.plan.services.iter().zip(&self.placements) {
            let mut reading = self.reading(&planned.service.name, placement.id, owns_floating)?;
            reading.condition = placement.condition.clone();
            (reading.targets, reading.down_addresses) =
                self.addresses_of(&planned.service, placement);
            reading.sources = self.sources_of(placement);
            readings.push(reading);
        }
        let of_policies = self.placements.iter().skip(self.plan.services.len());
        for (policy, placement) in self.plan.policies().iter().zip(of_policies) {
            readings.push(ServiceReading {
                policy: Some(policy.number),
                condition: placement.condition.clone(),
                ..self.reading(&policy.name, placement.id, owns_floating)?
            });
        }
        let placed: HashSet<ServiceId> = self
            .placements
            .iter()
            .filter_map(|placement| placement.id)
            .collect();
        let mut removed: Vec<_> = self
            .services
            .all()
            .filter(|(_, id)| !placed.contains(id))
            .collect();
        removed.sort();
        for (name, id) in removed {
            let reading = self.reading(name, Some(id), owns_floating)?;
            if reading.active != ByProtocol::default() || reading.copies > 0 {
                readings.push(reading);
            }
        }
        Ok(readings)
    }

    pub fn denials(&self) -> Result<Denials, Error> {
        self.pending_denials.read(&self.plan)
    }

    fn sources_of(&self, placement: &Placement) -> Vec<IpAddr> {
        let all = self.router.backends.all();
        let backends = placement.targets.iter().filter_map(|(_, id)| all.get(id));
        let sources = backends.map(|backend| match backend.floating == Address::default() {
            true => IpAddr::from(backend.source),
            false => IpAddr::from(backend.floating),
        });
        BTreeSet::from_iter(sources).into_iter().collect()
    }

    /// The addresses that new flows go to, and those that are down for some port or for all.
    fn addresses_of(
        &self,
        service: &Service,
        placement: &Placement,
    ) -> (Vec<IpAddr>, Vec<DownAddress>) {
        let (mut up, mut down) = (Vec::new(), placement.unusable.clone());
        for &(address, backend) in &placement.targets {
            let fault = |mapping| {
                self.outliers
                    .fault(&services::backend_port(backend, mapping))
            };
            if let Some(reason) = service.ports.iter().find_map(fault) {
                let reason = reason.to_owned();
                down.push(DownAddress { address, reason });
            } else if down.iter().all(|other| other.address != address) {
                up.push(address);
            }
        }
        (up, down)
    }

    fn reading(
        &self,
        name: &ServiceName,
        id: Option<ServiceId>,
        owns_floating: bool,
    ) -> Result<ServiceReading, Error> {
        let (counters, traffic) = match id {
            Some(id) => (self.maps.counters.get(id.0)?, self.maps.traffic(id)?),
            None => (Counters::default(), Traffic::default()),
        };
        let by_protocol = |[tcp, udp]: [u64; 2]| ByProtocol { tcp, udp };
        let drops = Reason::LABELS
            .iter()
            .map(|(reason, label)| (*label, counters.drops[*reason as usize]));
        let ports_used = id
            .and_then(|id| self.snat_ports_used.get(&id))
            .copied()
            .unwrap_or(0);
        let live =
            [Protocol::TCP, Protocol::UDP].map(|protocol| u64::from(counters.live(protocol)));
        // The count of floating flows can dip below zero for an instant.
        let copies = [0, 1].map(|at| match owns_floating {
            true => 0,
            false => (counters.floating[at].cast_signed().max(0).cast_unsigned()).min(live[at]),
        });
        let opening = (live[0] + live[1]).saturating_sub(counters.established);
        Ok(ServiceReading {
            name: name.clone(),
            policy: None,
            condition: Condition::Removed,
            targets: Vec::new(),
            down_addresses: Vec::new(),
            sources: Vec::new(),
            active: by_protocol([0, 1].map(|at| live[at] - copies[at])),
            copies: copies.iter().sum(),
            opened: by_protocol(counters.opened),
            settled: counters.opened.iter().sum::<u64>().saturating_sub(opening),
            expired: by_protocol(counters.expired),
            packets: by_direction(traffic.packets),
            bytes: by_direction(traffic.bytes),
            drops: drops.filter(|(_, count)| *count > 0).collect(),
            connect_failures: [
                ("refused", counters.refused),
                ("timeout", counters.timed_out),
                ("unreachable", counters.unreachable),
            ],
            source_ports_used: (f64::from(ports_used) / self.settings.snat_ports().max(1) as f64)
                .min(1.0),
            since_arrival: since_arrival(&counters, owns_floating),
        })
    }

    pub fn census(&self, counts: &[Work], owns_floating: bool) -> Result<Census, Error> {
        let mut census: Census = self
            .plan
            .names()
            .map(|name| (name.clone(), Work::default()))
            .collect();
        for (name, id) in self.services.all() {
            let since_arrival = since_arrival(&self.maps.counters.get(id.0)?, owns_floating);
            census.insert(
                name.clone(),
                Work {
                    since_arrival,
                    ..counts[usize::from(id.0)]
                },
            );
        }
        Ok(census)
    }

    pub fn directory(&self, pods: PodDirectory) -> Directory {
        Directory {
            pods,
            tunnel: self.tunnel.written,
            names: self
                .services
                .all()
                .map(|(name, id)| (id, name.clone()))
                .collect(),
            backends: self.router.backends.all().clone(),
        }
    }
}

fn since_arrival(counters: &Counters, owns_floating: bool) -> Option<Duration> {
    let floating = counters.last_floating_arrival * u64::from(owns_floating);
    let last = counters.last_arrival.max(floating);
    (last != 0).then(|| kernel::uptime().saturating_sub(Duration::from_nanos(last)))
}
