//! Floating addresses, as the programs see them.
//!
//! No interface has such an address, so the node's own stack never answers for it. The programs do,
//! under a [`Lease`] that the gateway renews with each heartbeat. They write each change of a flow's
//! state to a ring as a [`Change`], and the other member's programs take it in as a [`Record`].

mod lease;
mod record;

use bytemuck::{Pod, Zeroable};
pub use lease::Lease;
pub use record::{Record, displaces, is_same, merge};

use crate::{
    flow::{Flow, Slot},
    maps::BackendId,
};

/// Twice the config's limit, since an edit adds before it removes.
pub const MAX_FLOATING: u32 = 128;
/// The list of SNAT ports then holds only multiples of this, and each member adds its own share.
/// So two members that both forward never give out the same port.
pub const PORT_SHARES: u16 = 4;

/// The one entry of `IMPORTS`: another member's flows, for the control program to take in.
pub type Imports = [Slot; IMPORTS_PER_BATCH];
pub const IMPORTS_PER_BATCH: usize = 64;

/// An entry of `FLOATING`, under its address.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct FloatingLink {
    /// Where ARP and neighbour solicitations for the address are answered. Zero for nowhere.
    pub interface: u32,
    /// The end of the veth pair that takes the node's own clients. Zero if there is none.
    pub pair: u32,
    /// That of `interface`.
    pub mac: [u16; 3],
    /// Non-zero while this member cannot serve all the addresses, and is about to give them up.
    pub is_faulty: u16,
}

/// A record of `CHANGES`: a flow that has just opened, moved on or closed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Change {
    pub flow: Flow,
    pub slot: u32,
    pub backend: BackendId,
    pub zero: u16,
}
