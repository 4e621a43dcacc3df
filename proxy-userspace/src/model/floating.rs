//! Floating addresses: their settings, and what a member says of them.

use std::{
    collections::BTreeMap, fmt, net::IpAddr, ops::RangeInclusive, path::PathBuf, time::Duration,
};

use hyper::Uri;
use serde::{Deserialize, Serialize};

use super::{
    Port,
    spelling::{duration, text},
};

/// The `floating` block of a config. Every member has the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Floating {
    /// They all move together. The first of a family is the usual source.
    pub addresses: Vec<IpAddr>,
    /// One address of each proxy, all of one family. A proxy that is not listed waits until it is.
    pub members: Vec<IpAddr>,
    /// As written. A relative path starts at the config file's folder.
    pub key_file: PathBuf,
    /// Of the heartbeats, by UDP, and of replication, by TCP.
    pub port: Port,
    /// Between two heartbeats.
    #[serde(serialize_with = "duration")]
    pub interval: Duration,
    pub announce: Announce,
}

impl Floating {
    pub const MAX_ADDRESSES: usize = 64;
    /// Each sends a heartbeat to every other.
    pub const MAX_MEMBERS: usize = 64;
    pub const DEFAULT_PORT: u16 = 9005;
    pub const DEFAULT_INTERVAL: Duration = Duration::from_millis(100);
    pub const INTERVALS: RangeInclusive<Duration> =
        Duration::from_millis(20)..=Duration::from_secs(10);
    /// The source ports are dealt out in runs of this many, each starting at a multiple of it, and
    /// a member takes one port of each run.
    pub const PORT_SHARES: u16 = 4;
}

/// How the owner draws the addresses' traffic to itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(tag = "mode")]
pub enum Announce {
    /// It answers ARP and neighbour solicitations.
    #[default]
    L2,
    /// It keeps a host route in this table, for a routing daemon to export.
    Route { table: u32 },
    /// It posts each address here until that answers 2xx.
    Webhook {
        #[serde(serialize_with = "text")]
        url: Uri,
    },
}

/// A floating address, and the link on whose network it lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressLink {
    pub address: IpAddr,
    pub interface: u32,
    pub mac: [u8; 6],
}

/// `floating` in `/status`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FloatingStatus {
    pub addresses: Vec<IpAddr>,
    /// This proxy. `None` while `members` lists none of its addresses.
    pub member: Option<IpAddr>,
    pub role: Role,
    /// `None` while this member hears of none.
    pub owner: Option<IpAddr>,
    /// Also one that is still getting its copy.
    pub standby: Option<IpAddr>,
    /// Whether the standby has all of the owner's flows.
    pub in_sync: bool,
    /// Whether the owner's announcement has succeeded.
    pub announced: bool,
    /// It rises with each announcement.
    pub epoch: u64,
    /// The live flows of the floating addresses in this member's table, be they its own or copies.
    pub flows: u64,
    /// How long the other end takes to confirm a change. `None` with nothing to replicate to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replication_lag_seconds: Option<f64>,
    /// How often this process has taken the addresses. Every reason has an entry.
    pub moves: BTreeMap<MoveReason, u64>,
    /// The messages that this process has ignored. Every reason has an entry.
    pub rejected: BTreeMap<Rejection, u64>,
    /// What keeps this member from its part, as a sentence that names no target or client.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Owner,
    /// It has a copy of the owner's flows, or is getting one.
    Standby,
    /// It is no longer the owner, but packets still reach it, and it forwards them.
    Yielding,
    #[default]
    Backup,
}

/// Why a member took the addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MoveReason {
    /// There was no owner, and no standby that could take over.
    Election,
    /// The owner fell silent, or gave up without a move.
    Failover,
    /// The owner is draining, restarting or no longer a member.
    Drain,
    /// The owner's node is cordoned or leaving, or its proxy is not ready.
    Cordon,
    /// `outfall move`.
    Request,
}

/// Why a message from the network was ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rejection {
    /// It came from an address that is no member's.
    Stranger,
    /// No line of the key file authenticates it.
    Key,
    /// It is authentic, but old or meant for another member.
    Replay,
    Malformed,
    /// Its sender speaks only a version of the protocol that this release does not.
    Version,
}

impl Role {
    /// The word used in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Owner => "owner",
            Self::Standby => "standby",
            Self::Yielding => "yielding",
            Self::Backup => "backup",
        }
    }
}

impl MoveReason {
    pub const ALL: [Self; 5] = [
        Self::Election,
        Self::Failover,
        Self::Drain,
        Self::Cordon,
        Self::Request,
    ];

    /// The word used in JSON and as a metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Election => "election",
            Self::Failover => "failover",
            Self::Drain => "drain",
            Self::Cordon => "cordon",
            Self::Request => "request",
        }
    }
}

impl Rejection {
    pub const ALL: [Self; 5] = [
        Self::Stranger,
        Self::Key,
        Self::Replay,
        Self::Malformed,
        Self::Version,
    ];

    /// The word used in JSON and as a metric label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stranger => "stranger",
            Self::Key => "key",
            Self::Replay => "replay",
            Self::Malformed => "malformed",
            Self::Version => "version",
        }
    }
}

/// Where the floating addresses stand, as far as a drain is concerned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Departure {
    /// Nothing depends on this member. So many flows were live when it last gave the addresses up.
    Free { moved_flows: u64 },
    /// A move is under way, and waits for this.
    Moving(String),
    /// It is the owner, and no other member can take over.
    NoSuccessor,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
