//! Finds the clients that `allowFrom` or a group's limits have just turned down.

use std::{collections::HashMap, net::IpAddr, time::Duration};

use proxy_common::{flow::Tuple, maps::FrontendKey, time::Tick};

use super::{
    Error, Plan,
    kernel::{self, MapIds, Object, RawMap},
    services::frontend_key,
};
use crate::model::{ServiceName, status::RefusalStatus, symptoms::Denial};

const MAP: &str = "PENDING_DENIALS";
/// Long enough for the operator to ask several times.
const SHOWN_FOR: Duration = Duration::from_secs(15);
/// How long the programs leave a known Pod without an answer.
const KNOWN_POD_DELAY: Duration = Duration::from_secs(3);
const MOST_PER_SERVICE: usize = 4;

#[derive(Debug, Default)]
pub struct Denials(HashMap<ServiceName, Vec<Denial>>);

/// The attempts that got no answer, since their client might have been admitted a moment later.
pub struct PendingDenials(MapIds);

impl PendingDenials {
    pub fn open(object: &mut Object) -> Result<Self, Error> {
        object.own_map(MAP).map(Self)
    }

    pub fn read(&self, plan: &Plan) -> Result<Denials, Error> {
        let (now, mut attempts) = (kernel::now(), Vec::new());
        RawMap::open(&self.0, MAP)?.each(|tuple: Tuple, began: Tick| {
            attempts.push((now.since(began).duration(), tuple));
        })?;
        Ok(Denials::overdue(attempts, plan))
    }
}

impl Denials {
    /// Of attempts and their ages, those whose client was not admitted in time. That includes a
    /// client that gave up first, which no counter tells from one that was admitted.
    fn overdue(mut attempts: Vec<(Duration, Tuple)>, plan: &Plan) -> Self {
        let services = plan.services.iter().map(|planned| &planned.service);
        let frontends = services.flat_map(|service| {
            (service.ports.iter()).map(move |mapping| (frontend_key(mapping), service))
        });
        let frontends: HashMap<_, _> = frontends.collect();
        attempts.sort_by_key(|(age, _)| *age);
        let mut denials = Self::default();
        for (age, tuple) in attempts {
            let Some(service) = frontends.get(&FrontendKey::of(&tuple)) else {
                continue;
            };
            let client: IpAddr = tuple.source.into();
            let mut delay = service.refuse_after.unwrap_or_default();
            if plan.known_clients.contains(client) {
                delay = delay.min(KNOWN_POD_DELAY);
            }
            let is_admitted = || {
                let networks = service.allow_from.as_ref();
                networks.is_none_or(|all| all.iter().any(|network| network.contains(&client)))
            };
            if (delay..delay + SHOWN_FOR).contains(&age) && !is_admitted() {
                let (pod, destination) = (None, None);
                let denial = Denial {
                    client,
                    pod,
                    destination,
                };
                denials.add(&service.name, denial);
            }
        }
        denials
    }

    /// Adds the wrapped clients.
    pub fn extend(&mut self, refusals: Vec<RefusalStatus>) {
        let is_fresh = |entry: &RefusalStatus| entry.age_seconds < SHOWN_FOR.as_secs_f64();
        for RefusalStatus { refusal, .. } in refusals.into_iter().filter(is_fresh) {
            let denial = Denial {
                client: refusal.client.ip(),
                pod: Some(refusal.pod),
                destination: Some(refusal.destination),
            };
            if let Some(service) = &refusal.service {
                self.add(service, denial);
            }
        }
    }

    pub fn take(&mut self, service: &ServiceName) -> Vec<Denial> {
        self.0.remove(service).unwrap_or_default()
    }

    fn add(&mut self, service: &ServiceName, denial: Denial) {
        let listed = self.0.entry(service.clone()).or_default();
        if listed.len() < MOST_PER_SERVICE && !listed.contains(&denial) {
            listed.push(denial);
        }
    }
}

#[cfg(test)]
mod tests {
    use ipnet::IpNet;
    use proxy_common::address::Protocol;

    use super::*;
    use crate::datapath::PlannedService;

    #[test]
    fn a_client_is_listed_once_its_wait_is_over_unless_it_has_been_admitted() {
        let text = "{version: v1, services: [{name: db, target: 192.0.2.1, \
                    allowFrom: [10.0.0.1/32], ports: [{listenPort: 10000}]}]}";
        let mut config = crate::config::parse("test", text.as_bytes()).unwrap();
        let mut service = config.services.remove(0);
        service.refuse_after = Some(Duration::from_secs(60));
        let (name, addresses) = (service.name.clone(), Ok(Vec::new()));
        let plan = Plan {
            services: vec![PlannedService { service, addresses }],
            known_clients: "10.0.0.0/24".parse::<IpNet>().into_iter().collect(),
            limits: config.limits,
            timeouts: config.timeouts,
            floating: None,
            tunnel: None,
            unanswered: Default::default(),
            reserved_ports: Vec::new(),
        };
        let (admitted, pod, stranger) = ([10, 0, 0, 1], [10, 0, 0, 2], [10, 9, 9, 9]);
        for (client, port, seconds, listed) in [
            (pod, 10_000, 2, 0),
            (pod, 10_000, 4, 1),
            (pod, 10_000, 30, 0),
            (pod, 10_001, 4, 0),
            (admitted, 10_000, 4, 0),
            (stranger, 10_000, 4, 0),
            (stranger, 10_000, 61, 1),
        ] {
            let to = ([10, 1, 1, 1], port).into();
            let attempt = |from| {
                let tuple = Tuple::new(Protocol::TCP, (client, from).into(), to);
                (Duration::from_secs(seconds), tuple)
            };
            let denials = Denials::overdue(vec![attempt(1), attempt(2)], &plan).take(&name);
            assert_eq!(denials.len(), listed, "{client:?} {port} {seconds}");
        }
    }
}
