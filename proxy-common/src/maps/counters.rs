//! What eBPF counts.

use bytemuck::{Pod, Zeroable};

use crate::{address::Protocol, reason::Reason, time::Tick};

/// A Service's counters for every packet, kept per CPU. Arrays go by direction.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Traffic {
    pub packets: [u64; 2],
    pub bytes: [u64; 2],
}

/// A Service's counters for rarer events, shared between CPUs. Pairs go by protocol.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Counters {
    /// Before `opened`, so that a copy made front to back never shows more ended than opened.
    pub ended: [u64; 2],
    pub opened: [u64; 2],
    /// Flows that another member opened.
    pub imported: [u64; 2],
    /// Floating flows that are live now.
    pub floating: [u64; 2],
    /// Flows in the open phase now.
    pub established: u64,
    /// Nanoseconds of the monotonic clock, or zero for never.
    pub last_arrival: u64,
    /// Likewise, for the clients of floating addresses, which `last_arrival` leaves out.
    pub last_floating_arrival: u64,
    /// Walks the SNAT ports, so that the port longest out of use comes next.
    pub port_cursor: u64,
    pub expired: [u64; 2],
    pub refused: u64,
    pub timed_out: u64,
    pub unreachable: u64,
    /// By [`Reason`].
    pub drops: [u64; Reason::CAPACITY],
}

impl Counters {
    /// The live flows of a protocol.
    #[inline(always)]
    pub const fn live(&self, protocol: Protocol) -> u32 {
        let at = protocol.index();
        (self.opened[at] + self.imported[at]).saturating_sub(self.ended[at]) as u32
    }

    #[inline(always)]
    pub const fn all_live(&self) -> u32 {
        self.live(Protocol::TCP) + self.live(Protocol::UDP)
    }

    /// The TCP handshakes under way. Unanswered UDP flows may add to that.
    #[inline(always)]
    pub fn handshakes(&self) -> u32 {
        let opening = self.all_live().saturating_sub(self.established as u32);
        opening.min(self.live(Protocol::TCP))
    }
}

/// The one entry of `GLOBALS`: the variables that belong to no flow and no Service.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Globals {
    /// The first slot that has never been used. It may overshoot the capacity.
    pub next_unused: u32,
    /// Where the search for a flow to drop early goes on.
    pub early_drop_cursor: u32,
    /// Records of the flow log that found no room.
    pub lost_events: u64,
    /// The kernel's last error for a new index entry, until the GC has logged it.
    pub index_error: i64,
    /// The flows that are live. It can dip below zero for an instant.
    pub live: i32,
    /// When a search last found no flow to drop early.
    pub early_drop_failed: Tick,
    /// Non-zero once `PORT_BITMAPS` has had an entry.
    pub has_port_bitmaps: u32,
    /// Counts the datagrams that get a new IP id.
    pub ip_id: u32,
    /// Changes of floating flows that found no room in their ring.
    pub lost_changes: u64,
    /// The floating ones among the live flows.
    pub floating: i32,
    /// When a packet for a floating address last came, while this member forwarded but was not the owner.
    pub last_stray_packet: Tick,
}
