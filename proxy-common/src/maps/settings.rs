//! What the gateway sets for the whole datapath.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::{
    address::Port,
    time::{Span, Tick},
};

/// Loopback has this index in every network namespace.
pub const LOOPBACK: u32 = 1;

/// The one entry of `LAYOUT`: JSON that describes the other maps, padded with zeros.
pub type Description = [u8; 8192];

/// An entry of `SOURCE_PORTS`, which holds one shuffled list of SNAT ports across its entries.
pub type PortBlock = [Port; PORTS_PER_BLOCK];
pub const PORTS_PER_BLOCK: usize = 1024;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Timeouts {
    pub tcp_established: Span,
    pub tcp_handshake: Span,
    pub tcp_half_closed: Span,
    pub udp: Span,
}

/// The one entry of `SETTINGS`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Settings {
    pub capacity: u32,
    pub timeouts: Timeouts,
    /// When the gateway last renewed the lease of the next-hop cache.
    pub heartbeat: Tick,
    pub flags: u32,
    /// The length of the list in `SOURCE_PORTS`.
    pub source_ports: u32,
    /// The migrations that this state has been through. Of two datapaths, the higher has taken over.
    pub epoch: u32,
    pub paused_at: Tick,
    pub routing: Routing,
}

/// Which of the kernel's answers are in force.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Routing {
    /// That of the [next-hop cache](crate::next_hop).
    pub generation: u32,
    /// The list in `POLICIES`.
    pub first_policy: u16,
    pub policies: u16,
}

impl Settings {
    /// New flows are refused.
    pub const EXITING: u32 = 1;
    /// Flows that open and close are written to `EVENTS`.
    pub const FLOW_LOG: u32 = 2;
    /// A migration is still filling the maps, and every packet is left to the old programs.
    pub const DORMANT: u32 = 4;
    /// A migration is taking its last copy of these maps, and no packet may change them.
    pub const PAUSED: u32 = 8;
    /// The node shares the SNAT addresses: see [`crate::host`].
    pub const HOST_NETWORK: u32 = 16;
    /// The old programs are paused, and the RSTs that they drop are kept in `HELD_RESETS`.
    pub const HOLDING: u32 = 32;
    /// There are [floating addresses](crate::floating).
    pub const FLOATING: u32 = 64;
    /// Wrapped packets are taken: see [`crate::tunnel`].
    pub const TUNNEL: u32 = 128;
    /// A pause ends by itself after this long, in case the migrating process has died.
    pub const LONGEST_PAUSE: Span = Span::of(Duration::from_secs(2));
    /// With no heartbeat for this long, next hops are left to the kernel's neighbour table.
    pub const LEASE: Span = Span::of(Duration::from_secs(3));

    #[inline(always)]
    pub const fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// Whether cached link addresses may be used.
    #[inline(always)]
    pub const fn has_lease(&self, now: Tick) -> bool {
        now.since(self.heartbeat).0 <= Self::LEASE.0
    }

    #[inline(always)]
    pub const fn is_paused(&self, now: Tick) -> bool {
        self.has(Self::PAUSED) && now.since(self.paused_at).0 < Self::LONGEST_PAUSE.0
    }
}
