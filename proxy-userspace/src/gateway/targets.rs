//! Turns a config into a plan, by finding the addresses of its targets.
//!
//! This is all that the gateway knows of DNS. Lookups run elsewhere, and no call here waits for one
//! beyond [`FIRST_ANSWERS`].

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    time::Duration,
};

use tokio::time::{self, Instant};

use super::Pod;
use crate::{
    dataplane::{Plan, PlannedService},
    model::{
        Port, ServiceName, Target,
        settings::{Config, check_target},
    },
    net::names::{Names, Unresolved},
};

/// The system's resolver tells no TTL, so every answer is trusted for this long.
const MAX_AGE: Duration = Duration::from_secs(10);
/// How long a new config waits for its names. Applied sooner, it would refuse connections that
/// the config or the process before it still forwards.
const FIRST_ANSWERS: Duration = Duration::from_millis(400);
const FIRST_ANSWERS_POLL: Duration = Duration::from_millis(5);

pub struct Targets(Names);

/// A plan, and the Services in it whose first lookup has not ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Resolved {
    pub plan: Plan,
    pub pending: BTreeSet<ServiceName>,
}

impl Targets {
    pub fn new(names: Names) -> Self {
        Self(names)
    }

    /// Starts to look up the config's new names, and gives them a moment.
    pub async fn prepare(&self, config: &Config) {
        let give_up = Instant::now() + FIRST_ANSWERS;
        let mut pending: Vec<_> = names(config).collect();
        loop {
            pending.retain(|name| self.0.get(name, MAX_AGE) == Err(Unresolved::Pending));
            if pending.is_empty() || Instant::now() >= give_up {
                return;
            }
            time::sleep(FIRST_ANSWERS_POLL).await;
        }
    }

    /// Forgets the names that `config` does not use.
    pub fn keep_only(&self, config: &Config) {
        let used: HashSet<_> = names(config).collect();
        self.0.retain(|name| used.contains(name));
    }

    /// The plan by the last good answers. Old answers are renewed for a later call.
    pub fn resolve(&self, config: &Config, pod: &Pod) -> Resolved {
        self.resolve_beside(config, &pod.own_addresses(), pod.http_port)
    }

    fn resolve_beside(&self, config: &Config, own: &[IpAddr], http_port: Option<Port>) -> Resolved {
        let mut pending = BTreeSet::new();
        let services = config.services.iter().map(|service| {
            let addresses = match &service.target {
                Target::Address(address) => Ok(vec![*address]),
                Target::Name(name) => match self.0.get(name, MAX_AGE) {
                    Ok(found) => usable(found, own),
                    Err(cause) => {
                        if cause == Unresolved::Pending {
                            pending.insert(service.name.clone());
                        }
                        Err(cause.to_string())
                    }
                }
                .map_err(|cause| format!("{name}: {cause}")),
            };
            PlannedService {
                service: service.clone(),
                addresses,
            }
        });
        let plan = Plan {
            services: services.collect(),
            limits: config.limits,
            timeouts: config.timeouts,
            unanswered: pending.clone(),
            reserved_ports: http_port.into_iter().collect(),
        };
        Resolved { plan, pending }
    }
}

/// The DNS names among the config's targets.
pub fn names(config: &Config) -> impl Iterator<Item = &str> {
    config.services.iter().filter_map(|it| match &it.target {
        Target::Name(name) => Some(name.as_str()),
        Target::Address(_) => None,
    })
}

/// The addresses that may be targets, in order, so that a rotated answer is no change.
fn usable(found: Vec<IpAddr>, own: &[IpAddr]) -> Result<Vec<IpAddr>, String> {
    let (mut good, mut cause) = (BTreeSet::new(), String::new());
    for address in found.iter().map(IpAddr::to_canonical) {
        match check_target(address) {
            Err(why) => cause = format!("it resolves to {address}, which is {why}"),
            Ok(()) if own.contains(&address) => {
                cause = format!("it resolves to {address}, which is this Pod's own address");
            }
            Ok(()) => drop(good.insert(address)),
        }
    }
    if good.is_empty() {
        return Err(cause);
    }
    Ok(good.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use std::{
        io,
        sync::{Arc, Barrier},
    };

    use super::*;

    fn config(targets: &[&str]) -> Config {
        let service = |(n, target): (usize, &&str)| {
            let ports = format!("[{{listenPort: {}, targetPort: 1}}]", 10_000 + n);
            format!("{{name: {target}, target: {target}, ports: {ports}}}")
        };
        let services: Vec<_> = targets.iter().enumerate().map(service).collect();
        let text = format!("{{version: v1, services: [{}]}}", services.join(", "));
        crate::config::parse("test", text.as_bytes()).unwrap()
    }

    #[tokio::test]
    async fn a_name_that_hangs_fails_or_points_back_troubles_only_its_own_service() {
        let at = |last: u8| IpAddr::from([192, 0, 2, last]);
        let hang = Arc::new(Barrier::new(2));
        let held = hang.clone();
        let targets = Targets::new(Names::with(move |name| match name {
            "good" => Ok(vec![at(9), at(1), at(2), at(9)]),
            "own" => Ok(vec![at(1)]),
            "local" => Ok(vec![[127, 0, 0, 1].into()]),
            "hangs" => Err(io::Error::other(format!("{:?}", held.wait()))),
            _ => Err(io::Error::other("no such name")),
        }));
        let config = config(&["good", "own", "local", "missing", "hangs"]);
        let resolve = || targets.resolve_beside(&config, &[at(1)], None);
        for _ in 0..50 {
            if resolve().pending.len() > 1 {
                targets.prepare(&config).await;
            }
        }
        let Resolved { plan, pending } = resolve();
        hang.wait();

        assert_eq!(plan.services[0].addresses, Ok(vec![at(2), at(9)]));
        let causes = ["own address", "loopback", "no such name", "not answered"];
        for (service, cause) in plan.services[1..].iter().zip(causes) {
            let error = service.addresses.as_ref().unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
        assert_eq!(pending, [ServiceName::new("hangs").unwrap()].into());
    }
}
