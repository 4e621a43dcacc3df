//! The tunnel between a Pod and a floating address, by which the Pod reaches any destination.
//!
//! The agent's program wraps a packet in VXLAN as it leaves the Pod, and the proxy unwraps it before
//! it looks the flow up. The outer source proves nothing, so each [`Header`] has a [`seal`] on it.
//! The flow remembers the outer source as its [`Peer`], and replies are wrapped and sent there.

mod header;
pub mod seal;

use core::time::Duration;

use bytemuck::{Pod, Zeroable};
pub use header::{Header, Rule};
pub use seal::{Key, Stamp};

use crate::{
    address::{Address, Family, Port},
    maps::ServiceId,
    time::Tick,
};

/// The UDP port at the floating address. Network plugins use or filter VXLAN's usual ones.
pub const PORT: Port = Port::new(9008);

/// A node's masquerade forgets a silent peer after 30 s, so the owner speaks to it this often.
pub const KEEPALIVE: Duration = Duration::from_secs(8);

/// What wrapping adds to a packet. The outer family is always the inner one.
#[inline(always)]
pub const fn overhead(family: Family) -> u32 {
    family.header_len() + 8 + size_of::<Header>() as u32
}

/// Stands for a Pod's UID. It is never zero.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct PodId(pub u32);

impl PodId {
    /// The hash is FNV-1a. It need not resist attack, since the API server chooses UIDs.
    pub fn of(uid: &str) -> Self {
        let step = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        Self(uid.bytes().fold(0x811c_9dc5, step).max(1))
    }
}

/// Where a wrapped flow's packets come from, and its replies go. All zero in any other flow.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Peer {
    /// The outer source, which is the node's if that masquerades.
    pub address: Address,
    pub port: Port,
    /// The [`Stamp::short`] of the latest seal.
    pub stamp: u16,
    pub pod: PodId,
}

/// The one entry of `TUNNEL`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Tunnel {
    /// By family, the floating address that wrapped packets come to. Zero if there is none.
    pub addresses: [Address; 2],
    /// A seal may be made with either. They are the same, but while the key is being replaced.
    pub keys: [Key; 2],
    /// The wall clock less the monotonic one, in nanoseconds.
    pub clock_offset: u64,
}

/// An entry of `REFUSALS`, under the inner tuple: a Pod that proved who it is, and was turned down.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Refusal {
    pub pod: PodId,
    pub at: Tick,
    pub service: ServiceId,
    /// The number of a [`Reason`](crate::reason::Reason).
    pub reason: u16,
}
