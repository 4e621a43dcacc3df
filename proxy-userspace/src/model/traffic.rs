//! What the data plane reports: counters, flows and the result of a scan.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
    num::NonZeroU16,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::ServiceName;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ByProtocol {
    pub tcp: u64,
    pub udp: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ByDirection {
    pub to_target: u64,
    pub to_client: u64,
}

/// Whether a Service takes new flows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// Resolved and routed.
    Up,
    /// Its `via` interface has not come up yet. New flows are refused.
    AwaitingInterface(String),
    /// New flows are refused, for this cause. The text may name the target.
    Down(String),
    /// No longer in the config, but some of its flows remain.
    Removed,
}

/// An address of a target that has stopped answering, or cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DownAddress {
    pub address: IpAddr,
    pub reason: String,
}

/// One Service's or policy's state and counters. Totals outlive the process.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceReading {
    pub name: ServiceName,
    /// Its number, if it is a policy of the config.
    pub policy: Option<NonZeroU16>,
    pub condition: Condition,
    /// The addresses that new flows go to.
    pub targets: Vec<IpAddr>,
    pub down_addresses: Vec<DownAddress>,
    /// The addresses that new flows leave from.
    pub sources: Vec<IpAddr>,
    pub active: ByProtocol,
    /// Floating flows that another member owns. They take room in the table, and are not `active`.
    pub copies: u64,
    pub opened: ByProtocol,
    /// Of those, the ones that no longer await the target's answer.
    pub settled: u64,
    pub expired: ByProtocol,
    pub packets: ByDirection,
    pub bytes: ByDirection,
    /// By metric label, for the reasons that have occurred.
    pub drops: Vec<(&'static str, u64)>,
    /// By metric label: `refused`, `timeout` and `unreachable`.
    pub connect_failures: [(&'static str, u64); 3],
    /// The used share of source ports at its busiest target and port, as of the last sweep.
    pub source_ports_used: f64,
    /// The time since a client last asked for a new flow, granted or not.
    pub since_arrival: Option<Duration>,
}

impl ServiceReading {
    /// Takes a label of `outfall_drops_total`.
    pub fn dropped(&self, reason: &str) -> u64 {
        let found = self.drops.iter().find(|(label, _)| *label == reason);
        found.map_or(0, |(_, count)| *count)
    }
}

/// What a scan of the flow table found for one Service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    pub live_tcp: u64,
    /// UDP flows that carried a packet within the window that the scan was given.
    pub busy_udp: u64,
    /// The time since a client last asked for a new flow, granted or not.
    pub since_arrival: Option<Duration>,
}

/// A scan of the whole table. It has an entry for every Service, removed ones included.
pub type Census = BTreeMap<ServiceName, Work>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FlowState {
    /// The handshake is not complete, or no datagram has come back.
    Opening,
    Established,
    /// At least one FIN has passed, and not both are acknowledged.
    HalfClosed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum FlowProtocol {
    Tcp,
    Udp,
    /// A ping of either family. Its id stands for the client's port.
    Icmp,
}

impl fmt::Display for FlowProtocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Icmp => "ICMP",
        })
    }
}

/// The Pod that a wrapped flow comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum ClientPod {
    Named {
        namespace: String,
        pod: String,
    },
    /// The id in the wrapper, in hex.
    Unknown {
        pod_id: String,
    },
}

impl fmt::Display for ClientPod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named { namespace, pod } => write!(f, "{namespace}/{pod}"),
            Self::Unknown { pod_id } => f.write_str(pod_id),
        }
    }
}

/// A flow that a Pod asked for through the tunnel, and did not get.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// `None` if it has since been removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceName>,
    pub protocol: FlowProtocol,
    pub client: SocketAddr,
    #[serde(flatten)]
    pub pod: ClientPod,
    /// What the client dialled.
    pub destination: SocketAddr,
    /// A label of `outfall_drops_total`.
    pub reason: String,
}

/// One live flow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    pub service: ServiceName,
    pub protocol: FlowProtocol,
    pub state: FlowState,
    pub client: SocketAddr,
    /// Only a wrapped flow has one.
    #[serde(flatten)]
    pub pod: Option<ClientPod>,
    /// What the client dialled. Unless the flow is wrapped, that is an address of the proxy.
    pub listen: SocketAddr,
    /// The address and port that the target sees.
    pub source: SocketAddr,
    pub target: SocketAddr,
    pub age_seconds: f64,
    /// The time since its last packet.
    pub silent_seconds: f64,
    /// The time since its last payload. Keepalives are none.
    pub idle_seconds: f64,
    pub bytes: ByDirection,
}
