//! Gives a Service an id, and a path to each address that can be reached.

use std::net::IpAddr;

use proxy_common::tables::{MAX_TARGETS, PathId};

use super::Reconciler;
use crate::{
    dataplane::{
        Error, PlannedService,
        network::{Destination, NoRoute},
        services::Placement,
    },
    model::{
        Family, Protocol,
        settings::{Service, TARGET_NOT_ALLOWED},
        traffic::Condition,
    },
};

impl Reconciler {
    pub(super) fn place(&mut self, planned: &PlannedService) -> Result<Placement, Error> {
        let service = &planned.service;
        let id = self.services.assign(&mut self.maps, &service.name)?;
        let tcp = service
            .ports
            .iter()
            .filter(|it| it.protocol == Protocol::Tcp);
        let ports = tcp.map(|mapping| mapping.listen_port);
        let yielded = Vec::from_iter(ports.filter(|port| self.occupied.contains(&port.get())));
        let down = |cause: &str| Placement {
            id,
            condition: Condition::Down(cause.into()),
            targets: Vec::new(),
            yielded: yielded.clone(),
        };
        let Some(id) = id else {
            return Ok(down("too many removed Services still have flows"));
        };
        if !self.plan.unanswered.contains(&service.name) {
            self.inherited.remove(&id);
        }
        let mut addresses = match (&planned.addresses, self.inherited.get(&id)) {
            (Ok(addresses), _) => addresses.clone(),
            (Err(_), Some(inherited)) if !inherited.is_empty() => inherited.clone(),
            (Err(cause), _) => return Ok(down(cause)),
        };

        // A family with no source of its own is the cause only if no other is left.
        let has_source = |address: &IpAddr| service.source_for(*address).is_some();
        if addresses.iter().any(has_source) {
            addresses.retain(has_source);
        }
        // As with any address that no target may have, one discredits the whole answer.
        if let Some(address) = addresses.iter().find(|it| !service.allows_target(**it)) {
            return Ok(down(&format!("{address} {TARGET_NOT_ALLOWED}")));
        }

        let mut placement = down("the target has no address");
        for address in addresses {
            let siblings = placement
                .targets
                .iter()
                .filter(|(other, _)| Family::of(*other) == Family::of(address));
            if siblings.count() < MAX_TARGETS {
                match self.path_to(service, address) {
                    Ok(path) => placement.targets.push((address, path)),
                    Err(condition) => placement.condition = condition,
                }
            }
        }
        if let Some(port) = yielded.first() {
            let cause = format!("a process of the node listens on TCP port {port}");
            placement.condition = Condition::Down(cause);
        } else if !placement.targets.is_empty() {
            placement.condition = Condition::Up;
        }
        Ok(placement)
    }

    fn path_to(&mut self, service: &Service, address: IpAddr) -> Result<PathId, Condition> {
        let to = Destination::of(service, address, &self.addresses)
            .map_err(|cause| Condition::Down(cause.to_string()))?;
        let source = match self.paths.route(&mut self.netlink, &self.links, &to) {
            Ok(route) if self.options.covers(&route.link) => route.source,
            Ok(route) => {
                let name = &route.link.name;
                return Err(Condition::Down(format!(
                    "its replies would come by {name}; add `--interface {name}`"
                )));
            }
            Err(NoRoute::Interface(name)) if service.via.is_some() && !self.seen.contains(name) => {
                return Err(Condition::AwaitingInterface(name.clone()));
            }
            Err(cause) => return Err(Condition::Down(cause.to_string())),
        };
        let path = self.paths.assign(&to, source);
        path.ok_or_else(|| Condition::Down("too many target addresses are in use".into()))
    }
}
