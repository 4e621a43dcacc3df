//! What a team asks for, and what a group offers.

use std::{collections::BTreeSet, net::IpAddr, num::NonZeroU32};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::allocator::Claim;
use crate::model::{
    Port, Protocol, ServiceName,
    settings::{Config, Service},
    tenancy::TargetRule,
};
use crate::operator::{
    api::{Announce, Grant, GroupType, NotReady},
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
    pub cluster_service: String,
    pub group: String,
    pub ports: Vec<RequestedPort>,
    /// Its `allowFrom` has a `podSelector`, which only the agents can judge.
    pub selects_pods: bool,
    /// Its entry in a config, as yet without ports, or why it can have none.
    pub settings: Result<Service, NotReady>,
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
    /// Its config, as yet without Services and policies.
    pub base: Config,
    pub allowed_namespaces: Option<Vec<String>>,
    pub allowed_targets: Option<Vec<TargetRule>>,
    pub grants: Vec<Grant>,
    /// Clients outside come by a LoadBalancer.
    pub has_balancer: bool,
    /// Those that its owner has chosen for its address.
    pub protocols: Option<Vec<Protocol>>,
    pub max_connections: Option<NonZeroU32>,
    /// Connections from outside reach its proxies with their own source address.
    pub sees_clients: bool,
    /// Those of its Pods, ready or not.
    pub addresses: BTreeSet<IpAddr>,
    /// Those that its Services should lead to. Its config may lack them yet, or still have others.
    pub floating_addresses: Vec<IpAddr>,
    pub announce: Option<Announce>,
    pub allows_policies: bool,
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
pub fn cluster_service_name(key: &str) -> String {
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
            owner: self.cluster_service.clone(),
            protocol: port.protocol,
            port: port.port,
        }
    }

    /// The port of its ClusterIP that leads to `/healthz`. It steps aside for the Service's own.
    pub fn health_port(&self) -> u16 {
        let is_taken = |number: &u16| self.ports.iter().any(|port| port.port == *number);
        (9002..u16::MAX)
            .find(|number| !is_taken(number))
            .unwrap_or(u16::MAX)
    }
}
