//! Covers the time between an edit of listen ports and every node's kube-proxy having followed it.
//!
//! A node that lags still sends a Service's connections to the old port. So a port that its Service
//! has left for another goes on serving it, and a removed Service's port leads to no other target.
//! The operator sees to this in its own configs; the chart, which has no memory, cannot.

use std::time::{Duration, Instant};

use crate::model::{
    ServiceName, Target,
    settings::{Config, PortMapping, Service},
};

const NODE_LAG: Duration = Duration::from_secs(15);

#[derive(Clone, Default)]
pub struct MovedPorts(Vec<OldPort>);

#[derive(Clone)]
struct OldPort {
    name: ServiceName,
    target: Target,
    mapping: PortMapping,
    until: Instant,
}

impl MovedPorts {
    /// Notes the ports that an edit takes from their Services.
    pub fn record(&mut self, old: &Config, new: &Config, now: Instant) {
        for service in &old.services {
            let kept = find(new, &service.name).map_or(&[][..], |service| &service.ports);
            let lost = (service.ports.iter()).filter(|old| !kept.iter().any(|new| clash(old, new)));
            self.0.extend(lost.map(|&mapping| OldPort {
                name: service.name.clone(),
                target: service.target.clone(),
                mapping,
                until: now + NODE_LAG,
            }));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Forgets the ports whose time is over, and says whether there were any.
    pub fn expire(&mut self, now: Instant) -> bool {
        self.0.extract_if(.., |port| now >= port.until).count() > 0
    }

    /// The config to program meanwhile.
    pub fn applied_to(&self, config: &Config) -> Config {
        let mut config = config.clone();
        for OldPort {
            name,
            target,
            mapping,
            ..
        } in &self.0
        {
            let owner = config.services.iter().position(|new| new.name == *name);
            let holds = |new: &Service| new.ports.iter().any(|port| clash(port, mapping));
            match (owner, config.services.iter().position(holds)) {
                (Some(owner), None) => {
                    let ports = &mut config.services[owner].ports;
                    let leads_there = |port: &PortMapping| {
                        (port.protocol, port.target_port) == (mapping.protocol, mapping.target_port)
                    };
                    if ports.iter().any(leads_there) {
                        ports.push(*mapping);
                    }
                }
                (None, Some(holder)) => {
                    let new = &mut config.services[holder];
                    let is_renamed = new.target == *target && new.ports.contains(mapping);
                    new.ports.retain(|port| is_renamed || !clash(port, mapping));
                }
                _ => {}
            }
        }
        config
    }
}

fn find<'a>(config: &'a Config, name: &ServiceName) -> Option<&'a Service> {
    config.services.iter().find(|service| service.name == *name)
}

fn clash(a: &PortMapping, b: &PortMapping) -> bool {
    (a.protocol, a.listen_port) == (b.protocol, b.listen_port)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Each Service has a name, the last byte of its target, and a listen port.
    fn config(services: &[(&str, u8, u16)]) -> Config {
        let services = Value::from_iter(services.iter().map(|(name, host, port)| {
            let ports = json!([{"listenPort": port, "targetPort": 5432}]);
            json!({"name": name, "target": format!("192.0.2.{host}"), "ports": ports})
        }));
        let text = json!({"version": "v1", "services": services}).to_string();
        crate::config::parse("test", text.as_bytes()).unwrap()
    }

    /// The listen ports of each Service straight after an edit of `db` at port 1.
    fn after(edit: &[(&str, u8, u16)]) -> Vec<Vec<u16>> {
        let (mut moved, new, now) = (MovedPorts::default(), config(edit), Instant::now());
        moved.record(&config(&[("db", 1, 1)]), &new, now);
        assert!(!moved.expire(now + NODE_LAG / 2));
        let meanwhile = moved.applied_to(&new);
        assert!(moved.expire(now + NODE_LAG));
        assert_eq!(moved.applied_to(&new), new);
        let ports = |service: &Service| {
            Vec::from_iter(service.ports.iter().map(|port| port.listen_port.get()))
        };
        meanwhile.services.iter().map(ports).collect()
    }

    #[test]
    fn a_service_that_moves_keeps_its_old_port_for_a_while() {
        assert_eq!(after(&[("new", 2, 3), ("db", 1, 2)]), [vec![3], vec![2, 1]]);
    }

    #[test]
    fn a_removed_services_port_leads_to_no_other_target_for_a_while() {
        assert_eq!(after(&[("other", 2, 1)]), [Vec::<u16>::new()]);
        assert_eq!(after(&[("renamed", 1, 1)]), [[1]]);
    }
}
