//! What goes into the election, and what comes out. Times are readings of the monotonic clock.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::model::floating::MoveReason;

/// How well a member is placed to own the addresses. An owner hands them to a standby with a higher one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Priority {
    /// A link is down, or the process is exiting.
    #[default]
    Unfit,
    /// It drains. It takes over only after a crash.
    Leaving,
    /// Its node is cordoned, or it is not ready.
    Reluctant,
    Willing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Backup,
    /// Another member owns the addresses, but packets may still come here, and are forwarded.
    Yielding,
    Owner,
}

/// What a member says of itself in each heartbeat, as in VRRP's advertisement.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Advert {
    pub state: State,
    pub priority: Priority,
    pub interval_millis: u32,
    /// Of the source ports.
    pub share: u16,
    /// An owner's own, and else the highest that it has heard of.
    pub epoch: u64,
    /// Of the owner whose flows it has. Zero if it has none.
    pub flows_epoch: u64,
    /// The owner that it hears, if that is another.
    pub owner: Option<IpAddr>,
    pub request: Option<MoveRequest>,
    /// It has forwarded, and the owner has yet to confirm its flows.
    pub has_news: bool,
    /// It changes whenever the member may have drawn the traffic, so that the owner cannot miss that.
    pub claim: u64,

    // The rest is for an owner.
    /// It has the flows, and takes over when the heartbeats stop.
    pub standby: Option<IpAddr>,
    /// It is getting the flows, and is then the standby.
    pub candidate: Option<IpAddr>,
    pub in_sync: bool,
    /// The standby is to take over now.
    pub hand_over: Option<MoveReason>,
    pub announced: bool,
    /// Some of the flows may have closed unseen.
    pub has_doubts: bool,
    /// The other members that forward, by their shares.
    pub shares_in_use: BTreeMap<u16, IpAddr>,
}

/// Asks the owner of that epoch to hand over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MoveRequest {
    pub epoch: u64,
    pub to: Option<IpAddr>,
}

/// What the rest of the member has found out.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub priority: Priority,
    /// The open streams, by the member at the other end.
    pub streams: BTreeMap<IpAddr, Stream>,
    /// The last epoch whose announcement has succeeded.
    pub announced: u64,
    /// When a packet last came while this member forwarded and was not the owner.
    pub last_stray_packet: Duration,
    /// When a ping to a floating address was last answered.
    pub last_pong: Option<Duration>,
    /// The last [`Replication::forget`] that has been carried out.
    pub forgotten: u64,
    /// The `since` of the last [`Audit`] that has been carried out.
    pub audited: Duration,
    /// It goes by the wall clock, so that epochs rise even when every member has restarted.
    pub least_epoch: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream {
    /// Each end has had the other's table.
    pub is_synced: bool,
    /// The other end has all that happened here before this time, ages included.
    pub confirmed: Duration,
}

/// What the rest of the member is to do from now on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Duties {
    pub lease: Terms,
    /// The epoch to announce.
    pub announce: Option<u64>,
    /// The epoch for which a route is kept. That goes on until a successor has announced its own.
    pub route: Option<u64>,
    /// Whether to ping the addresses, to learn if anybody serves them.
    pub pings: bool,
    pub replication: Replication,
    pub audit: Option<Audit>,
}

/// Of the lease in the kernel: see `proxy_common::floating::Lease`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub forwards: bool,
    pub answers: bool,
    pub owns: bool,
    pub is_permanent: bool,
    /// For a member that does not forward, when its flows were last known to be current.
    pub until: Duration,
    pub settled_at: Duration,
    pub took_over_at: Option<Duration>,
    pub share: u16,
    pub port_hold: Duration,
    pub flows_epoch: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Replication {
    /// Other members may open streams to this one, which passes each one's changes on to the rest.
    pub serves: bool,
    /// The owner to keep a stream to.
    pub follows: Option<IpAddr>,
    /// This member has forwarded, so the owner is to get its flows and their ages.
    pub contributes: bool,
    /// Each stream is to be [confirmed](Stream::confirmed) up to this time.
    pub flush: Duration,
    /// When this rises, every floating flow is to be dropped, since it may be stale.
    pub forget: u64,
}

/// The flows that have been silent `since` then are to be probed, in case they have closed unseen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Audit {
    pub since: Duration,
    /// False if only those in the middle of a handshake or a close are in doubt.
    pub is_full: bool,
}
