//! The ports of an ingress group's external Service. They are those of its ClusterIP Services, so
//! they open after the same readiness check, and go when those go.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::{
    api::core::v1::{Service, ServicePort},
    apimachinery::pkg::util::intstr::IntOrString,
};
use serde_json::{Value, json};

use super::{
    allocator::Claim,
    request::{Group, Request},
    snapshot::{Resource, Snapshot},
};
use crate::{
    model::{Port, Protocol},
    operator::{
        api::{GroupType, NotReady},
        external,
    },
};

/// A port at a group's address.
pub type PortKey = (Protocol, u16);

/// Which ClusterIP Service has each external port of each group, and the listen port behind it.
fn routed<'a>(snapshot: &'a Snapshot, group: &str) -> BTreeMap<PortKey, (&'a str, Port)> {
    let own = |name: &str| name.starts_with(GroupType::Ingress.as_str());
    let routes = snapshot.routes.iter();
    let routes = routes.filter(|(name, route)| own(name) && route.group.as_deref() == Some(group));
    let mut ports = Vec::from_iter(routes.flat_map(|(_, route)| &route.ports));
    // Two have one external port only after an edit by hand, and then always the same one wins.
    ports.sort_by_key(|port| port.1);
    let keyed = ports.into_iter().map(|(claim, listen): &'a (Claim, Port)| {
        (
            (claim.protocol, claim.port),
            (claim.owner.as_str(), *listen),
        )
    });
    keyed.collect()
}

/// The ClusterIP Service that holds each external port, by group.
pub struct PortOwners(HashMap<(String, PortKey), String>);

impl PortOwners {
    /// Whoever is routed comes first, however young.
    pub fn of(snapshot: &Snapshot) -> Self {
        let groups = snapshot
            .groups
            .values()
            .filter(|group| group.kind == GroupType::Ingress);
        let held = groups.flat_map(|group| {
            let keys = routed(snapshot, &group.name).into_iter();
            keys.map(|(key, (owner, _))| ((group.name.clone(), key), owner.to_owned()))
        });
        Self(held.collect())
    }

    /// Gives a request all of its external ports, or none.
    pub fn claim(&mut self, request: &Request, group: &Group) -> Result<(), NotReady> {
        let ports = request.ports.iter().filter(|_| request.is_ingress());
        let keys =
            Vec::from_iter(ports.map(|port| (request.group.clone(), (port.protocol, port.port))));
        let is_taken = |key: &&_| {
            self.0
                .get(*key)
                .is_some_and(|owner| *owner != request.cluster_service)
        };
        if let Some((group, (protocol, port))) = keys.iter().find(is_taken) {
            let why = format!(
                "{protocol} port {port} of ProxyGroup {group} is another IngressService's; \
                 choose another `port`, and keep this one as `targetPort`"
            );
            return Err(NotReady::new("PortTaken", why));
        }
        // Many balancers take no further change once they have ports of both protocols.
        if group.has_balancer && group.protocols.is_none() {
            let is_new = |key: &&_| !self.0.contains_key(*key);
            let is_udp =
                |(name, key): &(String, PortKey)| *name == group.name && key.0 == Protocol::Udp;
            if let Some(key) = keys.iter().filter(is_new).max_by_key(|key| is_udp(key))
                && (is_udp(key) || self.0.keys().any(is_udp))
            {
                return Err(protocol_refusal(key.1, &group.name));
            }
        }
        self.0.extend(
            keys.into_iter()
                .map(|key| (key, request.cluster_service.clone())),
        );
        Ok(())
    }
}

/// Holds a request to the protocols that the group's owner has chosen.
pub fn check_protocols(request: &Request, group: &Group) -> Result<(), NotReady> {
    let is_chosen =
        |protocol| (group.protocols.as_ref()).is_none_or(|selected| selected.contains(protocol));
    match request.ports.iter().find(|port| !is_chosen(&port.protocol)) {
        Some(port) => Err(protocol_refusal((port.protocol, port.port), &group.name)),
        None => Ok(()),
    }
}

fn protocol_refusal((protocol, port): PortKey, group: &str) -> NotReady {
    let why = format!(
        "ProxyGroup {group} does not take {protocol} port {port}, since a balancer may fail with \
         ports of both protocols; its owner can list them in spec.service.protocols"
    );
    NotReady::new("ProtocolNotAllowed", why)
}

/// The ports that the group's Service should have. One that the `live` Service lacks asks for the
/// node port that its resource last had, if it `may_ask` for that.
///
/// Each of the others names the node port that it has. The API server would keep one that is left
/// out, but not if TCP and UDP share it.
pub fn ports(
    snapshot: &Snapshot,
    group: &str,
    live: Option<&Service>,
    may_ask: impl Fn(i32) -> bool,
) -> Vec<Value> {
    let port = |((protocol, number), (owner, listen)): (PortKey, (&str, Port))| {
        let name = format!("{protocol}-{number}").to_lowercase();
        let mut port =
            json!({"name": name, "protocol": protocol, "port": number, "targetPort": listen});
        let node_port = match live.and_then(|live| find(live, (protocol, number))) {
            Some(open) => open.node_port,
            None => last_node_port(snapshot, owner, (protocol, number)).filter(|old| may_ask(*old)),
        };
        if let Some(node_port) = node_port {
            port["nodePort"] = node_port.into();
        }
        port
    };
    routed(snapshot, group).into_iter().map(port).collect()
}

fn last_node_port(snapshot: &Snapshot, cluster_service: &str, key: PortKey) -> Option<i32> {
    let declared = snapshot
        .declared
        .iter()
        .find(|declared| declared.request.cluster_service == cluster_service)?;
    let Resource::Ingress(resource) = &declared.resource else {
        return None;
    };
    let mut entrances = resource.status.as_ref()?.entrances.iter();
    entrances
        .find(|entrance| (entrance.protocol, entrance.port) == key)?
        .node_port
}

pub fn find(service: &Service, (protocol, number): PortKey) -> Option<&ServicePort> {
    external::ports(service).find(|port| {
        port.port == i32::from(number)
            && port.protocol.as_deref().and_then(Protocol::parse) == Some(protocol)
    })
}

/// The Service's port for each of a request's, if all of them lead to its listen ports.
pub fn open<'a>(
    service: &'a Service,
    request: &Request,
    listen_ports: &[Port],
) -> Option<Vec<&'a ServicePort>> {
    let open = request
        .ports
        .iter()
        .zip(listen_ports)
        .map(|(asked, listen)| {
            let leads = |port: &&ServicePort| {
                port.target_port == Some(IntOrString::Int(listen.get().into()))
            };
            find(service, (asked.protocol, asked.port)).filter(leads)
        });
    Option::<Vec<_>>::from_iter(open).filter(|open| !open.is_empty())
}
