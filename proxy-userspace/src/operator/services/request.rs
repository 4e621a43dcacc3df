//! What a team asks for, what a group offers, and whether the two fit.

use std::{collections::BTreeSet, net::IpAddr, num::NonZeroU32};

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::{clients::Networks, ledger::Claim};
use crate::model::{
    Port, Protocol, ServiceName, Target,
    settings::{Config, Service},
};
use crate::operator::{
    api::{GroupType, Obstacle},
    names,
};

/// One generation of a team's resource.
#[derive(Clone, Debug)]
pub struct Request {
    /// As in the config: `NAMESPACE/NAME` for egress, and `NAMESPACE:NAME` for ingress.
    pub key: ServiceName,
    pub namespace: String,
    /// The resource.
    pub owner: OwnerReference,
    pub generation: i64,
    /// The name of its Service in the operator's namespace.
    pub backing: String,
    pub group: String,
    pub ports: Vec<RequestedPort>,
    /// The namespaces whose Pods may connect, beside the networks in `settings`.
    pub clients: Vec<String>,
    /// Its entry in a config, as yet without ports, or why it can have none.
    pub settings: Result<Service, Obstacle>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RequestedPort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    pub target_port: Port,
}

/// A resource's uid and generation.
pub type Revision = (String, i64);

#[derive(Clone, Debug, Default)]
pub struct Group {
    pub name: String,
    pub kind: GroupType,
    pub host_network: bool,
    /// Its config, as yet without Services.
    pub base: Config,
    pub allowed_namespaces: Option<Vec<String>>,
    pub allowed_targets: Option<Vec<IpNet>>,
    pub max_connections: Option<NonZeroU32>,
    /// Connections from outside reach its proxies with their own source address.
    pub sees_clients: bool,
    /// Those of its Pods, ready or not.
    pub addresses: BTreeSet<IpAddr>,
}

/// The type of group that a key is for.
pub fn kind_of(key: &str) -> GroupType {
    if key.contains(':') {
        GroupType::Ingress
    } else {
        GroupType::Egress
    }
}

/// Hashed, since joined names would be too long, and ambiguous.
pub fn backing_name(key: &str) -> String {
    format!("{}-{:.16}", kind_of(key).as_str(), names::digest(key))
}

impl Request {
    pub fn is_ingress(&self) -> bool {
        kind_of(self.key.as_str()) == GroupType::Ingress
    }

    pub fn revision(&self) -> Revision {
        (self.owner.uid.clone(), self.generation)
    }

    pub fn claim(&self, port: &RequestedPort) -> Claim {
        Claim {
            owner: self.backing.clone(),
            protocol: port.protocol,
            port: port.port,
        }
    }

    /// The port of its ClusterIP that leads to `/healthz`. It steps aside for the Service's own.
    pub fn health_port(&self) -> u16 {
        let is_taken = |number: &u16| self.ports.iter().any(|it| it.port == *number);
        (9002..u16::MAX)
            .find(|it| !is_taken(it))
            .unwrap_or(u16::MAX)
    }

    /// Its entry in a config, with the Pods that may connect now, and as yet without ports.
    pub fn entry(&self, pods: &Networks) -> Result<Service, Obstacle> {
        let mut service = self.settings.clone()?;
        let of_pods = self.clients.iter().filter_map(|it| pods.get(it)).flatten();
        if let Some(networks) = &mut service.allow_from {
            networks.extend(of_pods);
        }
        Ok(service)
    }
}

impl Group {
    /// Holds an entry to this group's limits, or says why the group does not take it.
    pub fn admit(&self, mut service: Service) -> Result<Service, Obstacle> {
        let (group, target) = (&self.name, &service.target);
        let kind = kind_of(service.name.as_str());
        if self.kind != kind {
            let (has, needs) = (self.kind.as_str(), kind.as_str());
            let why = format!("ProxyGroup {group} is of type {has}, not {needs}");
            return Err(Obstacle::new("GroupUnfit", why));
        }
        if kind == GroupType::Ingress && service.allow_from.is_some() && !self.sees_clients {
            let why = format!(
                "allowFrom would see only the nodes' addresses, since ProxyGroup {group} lacks \
                 service.externalTrafficPolicy: Local"
            );
            return Err(Obstacle::new("GroupUnfit", why));
        }
        let namespace = service
            .name
            .as_str()
            .split(['/', ':'])
            .next()
            .unwrap_or_default();
        let lists = |allowed: &Vec<String>| allowed.iter().any(|it| it == namespace);
        if !self.allowed_namespaces.as_ref().is_none_or(lists) {
            let why = format!(
                "namespace {namespace} is not in the allowedNamespaces of ProxyGroup {group}"
            );
            return Err(Obstacle::new("NamespaceNotAllowed", why));
        }
        service.allowed_targets.clone_from(&self.allowed_targets);
        let is_allowed = match *target {
            Target::Address(address) => service.allows_target(address),
            // The proxies judge each answer.
            Target::Name(_) => self
                .allowed_targets
                .as_ref()
                .is_none_or(|it| !it.is_empty()),
        };
        if !is_allowed {
            let why = format!("{target} is outside the allowedTargets of ProxyGroup {group}");
            return Err(Obstacle::new("TargetNotAllowed", why));
        }
        if matches!(target, Target::Address(it) if self.addresses.contains(it)) {
            let why = format!("{target} is the address of a proxy of ProxyGroup {group}");
            return Err(Obstacle::new("TargetNotAllowed", why));
        }
        let caps = [service.max_connections, self.max_connections];
        service.max_connections = caps.into_iter().flatten().min();
        Ok(service)
    }
}
