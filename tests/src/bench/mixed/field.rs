//! The lanes that race in one family, and the rows that are run on them.

use std::{
    sync::{Arc, Mutex},
    thread,
};

use super::{
    ALL_FLOWS, BUSY_FLOWS, CORES_CONNECTIONS, CORES_PACKETS, CROWDED, FOREIGN, REUSED, Size, cores,
    ends::{Ends, silence_hosts},
    gateways::{Gateway, SERVICES},
    traffic::{BUSY, OPEN, Traffic, Tuples},
};
use crate::{
    Lab,
    bench::{
        Contestant, Race,
        lane::Family,
        race::{FACTOR, Measures},
        workloads::Slice,
    },
};

/// The first Service takes the connections, the second those of two cores, and the rest busy flows.
const CONNECTIONS_SERVICE: u16 = 0;
const CORES_SERVICE: u16 = 1;
const FIRST_EPHEMERAL_PORT: u16 = 32_768;

/// Races the slices, or keeps them going for a profiler.
pub type Run<'a> = &'a (dyn Fn(Measures, Vec<(Contestant, Slice)>) -> Vec<Race> + Sync);

pub struct Field<'a> {
    lab: &'a Lab,
    family: Family,
    size: Size,
    run: Run<'a>,
    runners: Vec<Runner>,
}

struct Runner {
    gateway: Gateway,
    traffic: Arc<Mutex<Traffic>>,
}

impl<'a> Field<'a> {
    /// `is_foreign` traffic goes past the gateways' Services, straight to the target.
    pub fn new(
        lab: &'a Lab,
        (family, size): (Family, Size),
        gateways: Vec<Gateway>,
        is_foreign: bool,
        run: Run<'a>,
    ) -> Self {
        let runner = |gateway: Gateway| {
            silence_hosts(lab, &gateway.lane);
            let is_translated = gateway.lane.contestant.translates() && !is_foreign;
            // A client's ports come round later than the gateway's, and out of step with them.
            let client_ports = size.ports / 4 * 9;
            let tuples = Tuples {
                busy_services: CORES_SERVICE + 1..SERVICES,
                first_busy_port: 1024,
                service: CONNECTIONS_SERVICE,
                client_ports: FIRST_EPHEMERAL_PORT..FIRST_EPHEMERAL_PORT + client_ports,
                source_ports: size.ports.into(),
                port_hold: gateway.port_hold(),
            };
            let ends = Ends::new(lab, &gateway.lane, family, is_translated, 0);
            let traffic = Arc::new(Mutex::new(Traffic::new(ends, tuples)));
            Runner { gateway, traffic }
        };
        Self {
            lab,
            family,
            size,
            run,
            runners: gateways.into_iter().map(runner).collect(),
        }
    }

    /// Untimed work on all lanes at once.
    fn prepare<T: Send>(&self, work: impl Fn(&Gateway, &mut Traffic) -> T + Sync) -> Vec<T> {
        thread::scope(|scope| {
            let threads = Vec::from_iter(self.runners.iter().map(|runner| {
                let name = runner.gateway.lane.contestant.name();
                let own = || work(&runner.gateway, &mut runner.traffic.lock().expect("a lane"));
                let thread = thread::Builder::new().name(name).spawn_scoped(scope, own);
                thread.expect("start a thread")
            }));
            let ends = threads.into_iter().map(|thread| thread.join());
            ends.map(|end| end.expect("prepare a lane")).collect()
        })
    }

    fn race(&self, measures: Measures, slices: impl Iterator<Item = Slice>) -> Vec<Race> {
        let gateways = || self.runners.iter().map(|runner| &runner.gateway);
        let await_standbys = || {
            for gateway in gateways() {
                (gateway.group.iter()).for_each(|group| group.await_sync(&gateway.lane));
            }
        };
        await_standbys();
        let contestants = gateways().map(|gateway| gateway.lane.contestant);
        let races = (self.run)(measures, contestants.zip(slices).collect());
        await_standbys();
        races
    }

    fn time(&self, measure: &str, work: fn(&mut Traffic) -> f64) -> Vec<Race> {
        let slice = |runner: &Runner| -> Slice {
            let traffic = runner.traffic.clone();
            Box::new(move || {
                let mut traffic = traffic.lock().expect("no slice has failed");
                traffic.warm_up();
                vec![work(&mut traffic)]
            })
        };
        self.race(&[(measure, "ns")], self.runners.iter().map(slice))
    }

    /// Wraps the tables and the port ranges, around the busy flows.
    pub fn age(&self) {
        let (held, table) = (self.size.held(), self.size.table as usize);
        self.prepare(|gateway, traffic| {
            traffic.age(held, table - held + usize::from(self.size.ports));
            if gateway.lane.middle.has_run() {
                let metrics = gateway.lane.middle.metrics();
                let count = |name| metrics.count(name, &[]);
                let opened = count("outfall_connections_total");
                assert!(
                    opened > count("outfall_flows_capacity"),
                    "no slot came round"
                );
                assert_eq!(gateway.flows(), Some((BUSY + OPEN) as u64));
            }
        });
    }

    pub fn busy_flows(&self) -> Vec<Race> {
        self.time(BUSY_FLOWS, Traffic::packets)
    }

    pub fn reused(&self) -> Vec<Race> {
        // Whichever rows came before, each port's last connection has only just closed.
        self.prepare(|_, traffic| (0..self.size.ports).for_each(|_| _ = traffic.replace()));
        self.time(REUSED, Traffic::connections)
    }

    /// Also says who has dropped SYNs for want of a port. Only netfilter may, whose search is bounded.
    pub fn crowded(&self) -> (Vec<Race>, Vec<String>) {
        let (size, taken) = (self.size, usize::from(self.size.ports) * 9 / 10);
        self.prepare(|gateway, traffic| {
            traffic.forget_connections();
            gateway.limit_source_ports(size, true);
            traffic.ends.may_lose_syns = gateway.lane.contestant.is_netfilter();
            traffic.keep_open(taken);
            (0..taken / 2).for_each(|_| _ = traffic.replace());
            traffic.ends.lost_syns = 0;
        });
        let races = self.time(CROWDED, Traffic::connections);
        let losses = self.prepare(|gateway, traffic| {
            let (contestant, ports) = (gateway.lane.contestant, traffic.source_ports());
            let range = gateway.source_ports(size);
            assert_eq!(ports.len(), taken, "two connections share a port");
            assert!(!contestant.translates() || ports.iter().all(|port| range.contains(port)));
            let lost = traffic.ends.lost_syns;
            traffic.forget_connections();
            gateway.limit_source_ports(size, false);
            traffic.ends.may_lose_syns = false;
            traffic.keep_open(OPEN);
            let (name, family) = (contestant.name(), self.family.name());
            (lost > 0).then(|| {
                format!("With 90% of the ports taken, {name} dropped {lost} SYNs in {family}, which were sent again")
            })
        });
        (races, losses.into_iter().flatten().collect())
    }

    pub fn cores(&self) -> Vec<Race> {
        let pairs = self.prepare(|gateway, _| {
            let (lane, is_translated) = (&gateway.lane, gateway.lane.contestant.translates());
            let core = |number: u8| {
                let first = 16_384 * u16::from(number);
                let tuples = Tuples {
                    busy_services: CORES_SERVICE..CORES_SERVICE + 1,
                    first_busy_port: first - BUSY as u16,
                    service: CORES_SERVICE,
                    client_ports: first..first + self.size.ports,
                    // Half of the busy flows are TCP.
                    source_ports: (usize::from(self.size.ports) - BUSY / 2) / 2,
                    port_hold: gateway.port_hold(),
                };
                let ends = Ends::new(self.lab, lane, self.family, is_translated, number);
                let mut traffic = Traffic::new(ends, tuples);
                traffic.keep_busy(BUSY / 2);
                traffic.keep_open(OPEN / 2);
                (0..self.size.ports / 2).for_each(|_| _ = traffic.replace());
                traffic
            };
            Arc::new(Mutex::new([core(1), core(2)]))
        });
        let measures = [(CORES_PACKETS, FACTOR), (CORES_CONNECTIONS, FACTOR)];
        let races = self.race(&measures, pairs.iter().cloned().map(cores::slice));
        for pair in pairs {
            let mut pair = pair.lock().expect("no slice has failed");
            pair.iter_mut().for_each(Traffic::forget_connections);
        }
        races
    }

    /// All namespaces share conntrack's buckets, so a second full table would slow nftables down.
    pub fn all_flows(mut self) -> Vec<Race> {
        self.runners.retain(|runner| {
            let contestant = runner.gateway.lane.contestant;
            !contestant.is_netfilter() || contestant == Contestant::Nftables
        });
        let held = self.size.held();
        self.prepare(|gateway, traffic| {
            traffic.forget_connections();
            gateway.shorten_time_wait();
            traffic.keep_busy(held);
            traffic.keep_open(OPEN);
            assert!(gateway.flows().is_none_or(|flows| flows > held as u64));
        });
        self.time(ALL_FLOWS, Traffic::packets)
    }

    /// Conntrack follows the flows of others, and Outfall must have none of them.
    pub fn foreign(&self) -> Vec<Race> {
        self.prepare(|gateway, traffic| {
            traffic.keep_busy(BUSY);
            traffic.keep_open(OPEN);
            let is_tracked = gateway.flows().is_some_and(|flows| flows > 0);
            assert_eq!(is_tracked, gateway.lane.contestant.is_netfilter());
        });
        self.time(FOREIGN, Traffic::packets)
    }
}
