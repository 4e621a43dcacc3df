//! The ports of an ingress group's external Service. They are those of its backing Services, so
//! they open behind the same gate, and go when those go.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::{
    api::core::v1::{Service, ServicePort},
    apimachinery::pkg::util::intstr::IntOrString,
};
use serde_json::{Value, json};

use super::{
    ledger,
    request::{Group, Request},
    world::{Resource, World},
};
use crate::{
    model::{Port, Protocol},
    operator::{
        api::{GroupType, Obstacle},
        external,
    },
};

/// A port at a group's address.
pub type Door = (Protocol, u16);

/// Which backing Service has each door of each group, and the listen port behind it.
fn routed<'a>(world: &'a World, group: &str) -> BTreeMap<Door, (&'a str, Port)> {
    let own = |name: &str| name.starts_with(GroupType::Ingress.as_str());
    let routes = world.routes.iter();
    let routes = routes.filter(|(name, it)| own(name) && it.group.as_deref() == Some(group));
    let mut ports = Vec::from_iter(routes.flat_map(|(_, it)| &it.ports));
    // Two have one door only after an edit by hand, and then always the same one wins.
    ports.sort_by_key(|it| it.1);
    let door = |(claim, listen): &'a (ledger::Claim, Port)| {
        (
            (claim.protocol, claim.port),
            (claim.owner.as_str(), *listen),
        )
    };
    ports.into_iter().map(door).collect()
}

/// The backing Service that holds each door, by group.
pub struct Holders(HashMap<(String, Door), String>);

impl Holders {
    /// Whoever is routed comes first, however young.
    pub fn of(world: &World) -> Self {
        let groups = world
            .groups
            .values()
            .filter(|it| it.kind == GroupType::Ingress);
        let held = groups.flat_map(|group| {
            let doors = routed(world, &group.name).into_iter();
            doors.map(|(door, (owner, _))| ((group.name.clone(), door), owner.to_owned()))
        });
        Self(held.collect())
    }

    /// Gives a request all of its doors, or none.
    pub fn claim(&mut self, request: &Request, group: &Group) -> Result<(), Obstacle> {
        let ports = request.ports.iter().filter(|_| request.is_ingress());
        let keys = Vec::from_iter(ports.map(|it| (request.group.clone(), (it.protocol, it.port))));
        let is_taken = |key: &&_| self.0.get(*key).is_some_and(|it| *it != request.backing);
        if let Some((group, (protocol, port))) = keys.iter().find(is_taken) {
            let why = format!(
                "{protocol} port {port} of ProxyGroup {group} is another IngressService's; \
                 choose another `port`, and keep this one as `targetPort`"
            );
            return Err(Obstacle::new("PortTaken", why));
        }
        // Many balancers take no further change once they have ports of both protocols.
        if group.has_balancer && group.protocols.is_none() {
            let is_new = |key: &&_| !self.0.contains_key(*key);
            let is_udp =
                |(name, door): &(String, Door)| *name == group.name && door.0 == Protocol::Udp;
            if let Some(key) = keys.iter().filter(is_new).max_by_key(|it| is_udp(it))
                && (is_udp(key) || self.0.keys().any(is_udp))
            {
                return Err(protocol_refusal(key.1, &group.name));
            }
        }
        self.0
            .extend(keys.into_iter().map(|it| (it, request.backing.clone())));
        Ok(())
    }
}

/// Holds a request to the protocols that the group's owner has chosen.
pub fn check_protocols(request: &Request, group: &Group) -> Result<(), Obstacle> {
    let is_chosen = |protocol| (group.protocols.as_ref()).is_none_or(|it| it.contains(protocol));
    match request.ports.iter().find(|it| !is_chosen(&it.protocol)) {
        Some(it) => Err(protocol_refusal((it.protocol, it.port), &group.name)),
        None => Ok(()),
    }
}

fn protocol_refusal((protocol, port): Door, group: &str) -> Obstacle {
    let why = format!(
        "ProxyGroup {group} does not take {protocol} port {port}, since a balancer may fail with \
         ports of both protocols; its owner can list them in spec.service.protocols"
    );
    Obstacle::new("ProtocolNotAllowed", why)
}

/// The ports that the group's Service should have. One that the `live` Service lacks asks for the
/// node port that its resource last had, if it `may_ask` for that.
pub fn ports(
    world: &World,
    group: &str,
    live: Option<&Service>,
    may_ask: impl Fn(i32) -> bool,
) -> Vec<Value> {
    let port = |((protocol, number), (owner, listen)): (Door, (&str, Port))| {
        // The API server keeps a node port for as long as its port keeps its name.
        let name = format!("{protocol}-{number}").to_lowercase();
        let mut port =
            json!({"name": name, "protocol": protocol, "port": number, "targetPort": listen});
        if live.and_then(|it| find(it, (protocol, number))).is_none()
            && let Some(node_port) = last_node_port(world, owner, (protocol, number))
            && may_ask(node_port)
        {
            port["nodePort"] = node_port.into();
        }
        port
    };
    routed(world, group).into_iter().map(port).collect()
}

fn last_node_port(world: &World, backing: &str, door: Door) -> Option<i32> {
    let case = world
        .cases
        .iter()
        .find(|it| it.request.backing == backing)?;
    let Resource::Ingress(resource) = &case.resource else {
        return None;
    };
    let mut entrances = resource.status.as_ref()?.entrances.iter();
    entrances
        .find(|it| (it.protocol, it.port) == door)?
        .node_port
}

pub fn find(service: &Service, (protocol, number): Door) -> Option<&ServicePort> {
    external::ports(service).find(|it| {
        it.port == i32::from(number)
            && it.protocol.as_deref().and_then(ledger::protocol) == Some(protocol)
    })
}

/// The Service's port for each of a request's, if all of them lead to its listen ports.
pub fn open<'a>(
    service: &'a Service,
    request: &Request,
    listen_ports: &[Port],
) -> Option<Vec<&'a ServicePort>> {
    let open = request.ports.iter().zip(listen_ports).map(|(it, listen)| {
        let leads =
            |port: &&ServicePort| port.target_port == Some(IntOrString::Int(listen.get().into()));
        find(service, (it.protocol, it.port)).filter(leads)
    });
    Option::<Vec<_>>::from_iter(open).filter(|it| !it.is_empty())
}
