//! From maps to the model: counters, flows and scans.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use proxy_common::{
    address::{self, Address},
    flow::Flow as Slot,
    reason::Reason,
    state::{Phase, State},
    tables::{MAX_SERVICES, Path, PathId, ServiceId, Tally, Traffic},
    time::{Span, Tick},
};

use super::{
    error::Error,
    kernel::{self, FlowTable},
    reconcile::Reconciler,
    services::{self, Placement},
};
use crate::model::{
    Protocol, ServiceName,
    settings::Service,
    traffic::{
        ByDirection, ByProtocol, Census, Condition, DownAddress, Flow, FlowState, ServiceReading,
        Work,
    },
};

impl Reconciler {
    /// The plan's Services in its order, and then the removed ones that still have flows.
    pub fn readings(&self) -> Result<Vec<ServiceReading>, Error> {
        let mut readings = Vec::with_capacity(self.placements.len());
        for (planned, placement) in self.plan.services.iter().zip(&self.placements) {
            let mut reading = self.reading(&planned.service.name, placement.id)?;
            reading.condition = placement.condition.clone();
            (reading.targets, reading.down_addresses) =
                self.addresses_of(&planned.service, placement);
            readings.push(reading);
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
            let reading = self.reading(name, Some(id))?;
            if reading.active != ByProtocol::default() {
                readings.push(reading);
            }
        }
        Ok(readings)
    }

    /// The addresses that new flows go to, and those that are down for some port or for all.
    fn addresses_of(
        &self,
        service: &Service,
        placement: &Placement,
    ) -> (Vec<IpAddr>, Vec<DownAddress>) {
        let (mut up, mut down) = (Vec::new(), placement.unusable.clone());
        for &(address, path) in &placement.targets {
            let fault = |mapping| self.outliers.fault(&services::backend(path, mapping));
            if let Some(reason) = service.ports.iter().find_map(fault) {
                let reason = reason.to_owned();
                down.push(DownAddress { address, reason });
            } else if down.iter().all(|other| other.address != address) {
                up.push(address);
            }
        }
        (up, down)
    }

    fn reading(&self, name: &ServiceName, id: Option<ServiceId>) -> Result<ServiceReading, Error> {
        let (tally, traffic) = match id {
            Some(id) => (self.maps.tallies.get(id.0)?, self.maps.traffic(id)?),
            None => (Tally::default(), Traffic::default()),
        };
        let by_protocol = |[tcp, udp]: [u64; 2]| ByProtocol { tcp, udp };
        let drops = Reason::LABELS
            .iter()
            .map(|(reason, label)| (*label, tally.drops[*reason as usize]));
        let ports_used = id
            .and_then(|id| self.ports_used.get(&id))
            .copied()
            .unwrap_or(0);
        Ok(ServiceReading {
            name: name.clone(),
            condition: Condition::Removed,
            targets: Vec::new(),
            down_addresses: Vec::new(),
            active: by_protocol(
                [0, 1].map(|index| tally.opened[index].saturating_sub(tally.ended[index])),
            ),
            opened: by_protocol(tally.opened),
            expired: by_protocol(tally.expired),
            packets: by_direction(traffic.packets),
            bytes: by_direction(traffic.bytes),
            drops: drops.filter(|(_, count)| *count > 0).collect(),
            connect_failures: [
                ("refused", tally.refused),
                ("timeout", tally.timed_out),
                ("unreachable", tally.unreachable),
            ],
            source_ports_used: (f64::from(ports_used) / self.ports.len().max(1) as f64).min(1.0),
            since_arrival: since_arrival(&tally),
        })
    }

    pub fn census(&self, counts: &[Work]) -> Result<Census, Error> {
        let mut census: Census = self
            .plan
            .services
            .iter()
            .map(|planned| (planned.service.name.clone(), Work::default()))
            .collect();
        for (name, id) in self.services.all() {
            let since_arrival = since_arrival(&self.maps.tallies.get(id.0)?);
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

    pub fn directory(&self) -> Directory {
        Directory {
            names: self
                .services
                .all()
                .map(|(name, id)| (id, name.clone()))
                .collect(),
            paths: self.router.paths.all().clone(),
        }
    }
}

fn by_direction([to_target, to_client]: [u64; 2]) -> ByDirection {
    ByDirection {
        to_target,
        to_client,
    }
}

fn since_arrival(tally: &Tally) -> Option<Duration> {
    (tally.last_arrival != 0)
        .then(|| kernel::uptime().saturating_sub(Duration::from_nanos(tally.last_arrival)))
}

/// The live TCP flows and busy UDP flows, by Service id.
pub fn count(table: &FlowTable, udp_window: Duration) -> Result<Vec<Work>, Error> {
    let (now, window) = (kernel::now(), Span::of(udp_window));
    let mut counts = vec![Work::default(); MAX_SERVICES as usize];
    table.scan(|_, slot| {
        let Some(work) = counts
            .get_mut(usize::from(slot.service.0))
            .filter(|_| slot.state.is_live())
        else {
            return;
        };
        if slot.protocol == address::Protocol::TCP {
            work.live_tcp += 1;
        } else if now.since(slot.last_seen) <= window {
            work.busy_udp += 1;
        }
    })?;
    Ok(counts)
}

/// What the table refers to.
#[derive(Default)]
pub struct Usage {
    pub services: HashSet<ServiceId>,
    pub paths: HashSet<PathId>,
    pub listen_ports: BTreeSet<(Protocol, u16)>,
    live: HashMap<(ServiceId, PathId, address::Port, address::Protocol), u32>,
}

impl Usage {
    /// `visit` gets each slot too.
    pub fn survey(table: &FlowTable, mut visit: impl FnMut(&Slot)) -> Result<Self, Error> {
        let mut live = HashMap::new();
        let mut listen_ports = BTreeSet::new();
        table.scan(|_, slot| {
            visit(slot);
            listen_ports.insert((protocol(slot), slot.listen_port.get()));
            let key = (slot.service, slot.path, slot.target_port, slot.protocol);
            *live.entry(key).or_insert(0) += u32::from(slot.state.is_live());
        })?;
        Ok(Self {
            services: live.keys().map(|key| key.0).collect(),
            paths: live.keys().map(|key| key.1).collect(),
            listen_ports,
            live,
        })
    }

    /// For each Service, the most ports in use towards one of its targets, by whichever Service.
    pub fn busiest(&self, paths: &HashMap<PathId, Path>) -> HashMap<ServiceId, u32> {
        let pool = |path: &PathId, port, protocol| {
            (
                paths.get(path).map(|path| (path.source.0, path.target.0)),
                port,
                protocol,
            )
        };
        let mut totals = HashMap::new();
        for ((_, path, port, protocol), count) in &self.live {
            *totals.entry(pool(path, *port, *protocol)).or_insert(0) += count;
        }
        let mut busiest = HashMap::new();
        for (service, path, port, protocol) in self.live.keys() {
            let most: &mut u32 = busiest.entry(*service).or_default();
            *most = totals[&pool(path, *port, *protocol)].max(*most);
        }
        busiest
    }
}

fn protocol(slot: &Slot) -> Protocol {
    if slot.protocol == address::Protocol::TCP {
        Protocol::Tcp
    } else {
        Protocol::Udp
    }
}

/// What it takes to describe a slot.
pub struct Directory {
    names: HashMap<ServiceId, ServiceName>,
    paths: HashMap<PathId, Path>,
}

impl Directory {
    pub fn path(&self, id: PathId) -> Option<&Path> {
        self.paths.get(&id)
    }

    /// `None` unless the flow is live.
    pub fn describe(&self, slot: &Slot, now: Tick) -> Option<Flow> {
        let path = self.path(slot.path).filter(|_| slot.state.is_live())?;
        let seconds = |since: Tick| now.since(since).duration().as_millis() as f64 / 1000.0;
        Some(Flow {
            service: self.names.get(&slot.service)?.clone(),
            protocol: protocol(slot),
            state: match slot.state.phase() {
                Phase::OPENING => FlowState::Opening,
                _ if slot.state.has_any(State::ANY_FIN) => FlowState::HalfClosed,
                _ => FlowState::Established,
            },
            client: endpoint(slot.client, slot.client_port),
            listen: endpoint(slot.local, slot.listen_port),
            source: endpoint(path.source, slot.source_port),
            target: endpoint(path.target, slot.target_port),
            age_seconds: seconds(slot.created),
            silent_seconds: seconds(slot.last_seen),
            idle_seconds: seconds(slot.last_payload),
            bytes: by_direction(slot.bytes),
        })
    }
}

pub fn endpoint(address: Address, port: address::Port) -> SocketAddr {
    SocketAddr::new(address.into(), port.get())
}
