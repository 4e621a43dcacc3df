//! What the data plane reports: counters, flows and the result of a scan.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Protocol, ServiceName};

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

/// One Service's state and counters. Totals outlive the process.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceReading {
    pub name: ServiceName,
    pub condition: Condition,
    /// The addresses that new flows go to.
    pub targets: Vec<IpAddr>,
    pub down_addresses: Vec<DownAddress>,
    pub active: ByProtocol,
    /// Floating flows that another member owns. They take room in the table, and are not `active`.
    pub copies: u64,
    pub opened: ByProtocol,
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

/// One live flow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    pub service: ServiceName,
    pub protocol: Protocol,
    pub state: FlowState,
    pub client: SocketAddr,
    /// The proxy's address and port that the client reached.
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
