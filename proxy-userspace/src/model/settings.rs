//! A config as understood: validated, with every default filled in.

use std::time::Duration;

use hyper::Uri;
use ipnet::IpNet;

use super::{Port, PortRange, Protocol, ServiceName, Target};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub services: Vec<Service>,
    pub drain: DrainSettings,
    pub limits: Limits,
    pub timeouts: Timeouts,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub name: ServiceName,
    pub target: Target,
    pub ports: Vec<PortMapping>,
    pub health_check: Option<Uri>,
    /// `None` admits anyone, and an empty list nobody.
    pub allow_from: Option<Vec<IpNet>>,
    pub via: Option<String>,
    /// Overrides [`DrainSettings::close_idle_after`].
    pub close_idle_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortMapping {
    pub protocol: Protocol,
    pub listen_port: Port,
    pub target_port: Port,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrainSettings {
    pub deadline: Duration,
    pub quiet_period: Duration,
    pub give_up_after: Duration,
    pub close_idle_after: Option<Duration>,
}

impl Default for DrainSettings {
    fn default() -> Self {
        Self {
            deadline: Duration::from_secs(300),
            quiet_period: Duration::from_secs(10),
            give_up_after: Duration::from_secs(30),
            close_idle_after: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub flows: u32,
    /// `None` means every port from 1024 up but the ephemeral and node ports.
    /// Listen ports are left out either way.
    pub source_ports: Option<PortRange>,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    pub tcp_established: Duration,
    pub tcp_handshake: Duration,
    pub udp: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            tcp_established: Duration::from_secs(3 * 3600),
            tcp_handshake: Duration::from_secs(20),
            udp: Duration::from_secs(120),
        }
    }
}
