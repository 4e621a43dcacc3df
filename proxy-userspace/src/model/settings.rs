//! A config as understood: validated, with every default filled in.

use std::{
    net::IpAddr,
    num::{NonZeroU16, NonZeroU32},
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use hyper::Uri;
use ipnet::IpNet;
use serde::Serialize;

use super::{
    Port, PortRange, Protocol, ServiceName, Target,
    floating::Floating,
    spelling::{duration, optional_duration, optional_text, text, texts},
    tenancy::{Clients, Tenancy},
};

/// The longest time that any setting may name.
pub const MAX_DURATION: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    pub services: Vec<Service>,
    pub drain: DrainSettings,
    pub limits: Limits,
    pub timeouts: Timeouts,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floating: Option<Floating>,
    /// With it, even if it is empty, the floating addresses take wrapped packets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policies: Option<Vec<Policy>>,
    /// Only the gateways of a group have it.
    #[serde(skip)]
    pub tenancy: Option<Tenancy>,
}

impl Config {
    pub const MAX_SERVICES: usize = 4096;
    pub const MAX_POLICIES: usize = 4096;
    /// Over all Services.
    pub const MAX_PORTS: usize = 16_384;
    /// Of consecutive listen ports, on the host's network. Every route lookup on the node walks
    /// past a rule for each.
    pub const MAX_RUNS: usize = 128;

    /// Empty also without the tunnel.
    pub fn policies(&self) -> &[Policy] {
        self.policies.as_deref().unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Service {
    pub name: ServiceName,
    #[serde(serialize_with = "text")]
    pub target: Target,
    /// The Kubernetes Service, in [`Self::namespace`], whose ClusterIP the target must still be.
    #[serde(skip)]
    pub target_service: Option<String>,
    pub ports: Vec<PortMapping>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(serialize_with = "optional_text")]
    pub health_check: Option<Uri>,
    /// `None` admits anyone, and an empty list nobody.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_from: Option<Vec<IpNet>>,
    /// Takes the place of `allow_from` once the cluster's Pods have been listed.
    #[serde(skip)]
    pub clients: Option<Clients>,
    /// How long a client outside `allow_from` is ignored before it is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(serialize_with = "optional_duration")]
    pub refuse_after: Option<Duration>,
    /// `None` allows any address as a target, and an empty list none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_targets: Option<Vec<IpNet>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<String>,
    /// At most one of each family, IPv4 first. With none, the routes choose.
    #[serde(rename = "sourceAddress", skip_serializing_if = "Vec::is_empty")]
    pub source_addresses: Vec<IpAddr>,
    /// The most established flows that one proxy carries for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_connections: Option<NonZeroU32>,
    /// Overrides [`DrainSettings::close_idle_after`].
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(serialize_with = "optional_duration")]
    pub close_idle_after: Option<Duration>,
}

impl Service {
    /// The namespace that declared it, if the operator has named it.
    pub fn namespace(&self) -> &str {
        self.name.namespace()
    }

    pub fn allows_target(&self, address: IpAddr) -> bool {
        let covers =
            |networks: &Vec<IpNet>| networks.iter().any(|network| network.contains(&address));
        self.allowed_targets.as_ref().is_none_or(covers)
    }

    /// Its source address of the family of `target`.
    pub fn source_for(&self, target: IpAddr) -> Option<IpAddr> {
        let mut sources = self.source_addresses.iter().copied();
        sources.find(|source| source.is_ipv4() == target.is_ipv4())
    }
}

/// Lets wrapped flows go on to the destination that their Pod dialled. It is counted and shown like
/// a Service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    /// No Service has the same.
    pub name: ServiceName,
    /// What the wrapper calls it.
    pub number: NonZeroU16,
    /// `None` allows any destination, and an empty list none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_targets: Option<Vec<IpNet>>,
    /// Floating addresses, at most one of each family, IPv4 first. With none, each family has its
    /// first floating address.
    #[serde(rename = "sourceAddress", skip_serializing_if = "Vec::is_empty")]
    pub source_addresses: Vec<IpAddr>,
}

impl Policy {
    /// The SNAT address of each family that it carries.
    pub fn sources(&self, floating: &[IpAddr]) -> impl Iterator<Item = IpAddr> {
        first_of_each_family(match self.source_addresses.as_slice() {
            [] => floating,
            chosen => chosen,
        })
    }
}

/// IPv4 comes first.
pub fn first_of_each_family(addresses: &[IpAddr]) -> impl Iterator<Item = IpAddr> + use<> {
    let first = |is_ipv4| (addresses.iter().copied()).find(|address| address.is_ipv4() == is_ipv4);
    [true, false].map(first).into_iter().flatten()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PortMapping {
    pub protocol: Protocol,
    pub listen_port: Port,
    pub target_port: Port,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DrainSettings {
    #[serde(serialize_with = "duration")]
    pub deadline: Duration,
    #[serde(serialize_with = "duration")]
    pub quiet_period: Duration,
    #[serde(serialize_with = "duration")]
    pub give_up_after: Duration,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(serialize_with = "optional_duration")]
    pub close_idle_after: Option<Duration>,
    /// A witness on every node that has clients, where no Kubernetes API tells of them.
    #[serde(skip_serializing_if = "<[_]>::is_empty", serialize_with = "texts")]
    pub witnesses: Arc<[Uri]>,
}

impl DrainSettings {
    pub const MAX_WITNESSES: usize = 64;
    /// Listed witnesses times Services with a `healthCheck`, since each pair needs its own probes.
    pub const MAX_WITNESSED: usize = 1024;
}

impl Default for DrainSettings {
    fn default() -> Self {
        Self {
            deadline: Duration::from_secs(300),
            quiet_period: Duration::from_secs(10),
            give_up_after: Duration::from_secs(30),
            close_idle_after: None,
            witnesses: Arc::default(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    pub flows: u32,
    /// `None` means every port from 1024 up but the ephemeral and node ports.
    /// Listen ports are left out either way.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(serialize_with = "optional_text")]
    pub source_ports: Option<PortRange>,
}

impl Limits {
    /// What `flows` may be.
    pub const FLOWS: RangeInclusive<u32> = 16..=1 << 24;
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            flows: 262_144,
            source_ports: None,
        }
    }
}

/// How long a flow may stay silent before it expires.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Timeouts {
    #[serde(serialize_with = "duration")]
    pub tcp_established: Duration,
    #[serde(serialize_with = "duration")]
    pub tcp_handshake: Duration,
    #[serde(skip_serializing_if = "is_default_half_closed")]
    #[serde(serialize_with = "duration")]
    pub tcp_half_closed: Duration,
    #[serde(serialize_with = "duration")]
    pub udp: Duration,
}

/// The key is newer than the first release, so a file without it keeps the hash that it had.
fn is_default_half_closed(timeout: &Duration) -> bool {
    *timeout == Timeouts::default().tcp_half_closed
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            tcp_established: Duration::from_secs(3 * 3600),
            tcp_handshake: Duration::from_secs(20),
            tcp_half_closed: Duration::from_secs(120),
            udp: Duration::from_secs(120),
        }
    }
}

/// Why an address cannot be a target. It prints as the end of "the address is ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadTarget {
    #[error("an unspecified address")]
    Unspecified,
    #[error("a loopback address")]
    Loopback,
    #[error("a link-local address")]
    LinkLocal,
    #[error("a multicast address")]
    Multicast,
    #[error("the broadcast address")]
    Broadcast,
}

/// Whether traffic may be forwarded to an address, be it written in the config or resolved.
pub fn check_target(address: IpAddr) -> Result<(), BadTarget> {
    match address.to_canonical() {
        any if any.is_unspecified() => Err(BadTarget::Unspecified),
        any if any.is_loopback() => Err(BadTarget::Loopback),
        any if any.is_multicast() => Err(BadTarget::Multicast),
        IpAddr::V4(v4) if v4.is_broadcast() => Err(BadTarget::Broadcast),
        IpAddr::V4(v4) if v4.is_link_local() => Err(BadTarget::LinkLocal),
        IpAddr::V6(v6) if v6.is_unicast_link_local() => Err(BadTarget::LinkLocal),
        _ => Ok(()),
    }
}
