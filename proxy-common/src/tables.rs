//! The maps beside the flow table. Each is written by the gateway or by eBPF, never by both.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Address, Family, Port, Protocol},
    next_hop::Route,
    reason::Reason,
    time::{Span, Tick},
};

/// Three times the config's limit: an edit adds before it removes, and a removed Service keeps its
/// id while it has flows.
pub const MAX_SERVICES: u32 = 3 * 4096;
/// Twice the config's limit, since an edit adds before it removes.
pub const MAX_LISTENERS: u32 = 32_768;
/// The target addresses that take new flows. Past that, each Service uses fewer of its own.
pub const MAX_PATHS_IN_USE: usize = 1 << 15;
/// About twice as many, since an address keeps its path while it has flows.
pub const MAX_PATHS: u32 = u16::MAX as u32;
/// Four times the values that a config may have: an edit adds before it removes, and may be cut short.
pub const MAX_ALLOW_RULES: u32 = 1 << 22;
/// The addresses of one Service that clients of one family are spread over.
pub const MAX_TARGETS: usize = 32;
/// Loopback has this index in every network namespace.
pub const LOOPBACK: u32 = 1;

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct ServiceId(pub u16);

impl ServiceId {
    /// No Service has it. In `ALLOWED` it lists the addresses that some Pod is known to have.
    pub const KNOWN: Self = Self(u16::MAX);
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct PathId(pub u16);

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
    /// When the gateway last vouched for the cached next hops.
    pub heartbeat: Tick,
    pub flags: u32,
    /// The length of the list in `SOURCE_PORTS`.
    pub source_ports: u32,
    /// The migrations that this state has been through. Of two planes, the higher has taken over.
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
    /// The maps are still being filled, and every packet is left to the predecessor's programs.
    pub const DORMANT: u32 = 4;
    /// A successor is taking its last copy, and no packet may change the state.
    pub const PAUSED: u32 = 8;
    /// Others share the source addresses, and their tuples are kept in `GUESTS`.
    pub const GUESTS: u32 = 16;
    /// The predecessor is paused, and the RSTs that it drops are kept in `HELD_RESETS`.
    pub const HOLDING: u32 = 32;
    /// A pause ends by itself after this long, in case the successor has died.
    pub const LONGEST_PAUSE: Span = Span::of(Duration::from_secs(2));
    /// With no heartbeat for this long, next hops are left to the kernel's neighbour table.
    pub const LEASE: Span = Span::of(Duration::from_secs(3));

    /// Whether cached next hops may be used.
    #[inline(always)]
    pub const fn vouches(&self, now: Tick) -> bool {
        now.since(self.heartbeat).0 <= Self::LEASE.0
    }

    #[inline(always)]
    pub const fn is_paused(&self, now: Tick) -> bool {
        self.flags & Self::PAUSED != 0 && now.since(self.paused_at).0 < Self::LONGEST_PAUSE.0
    }
}

/// The one entry of `LAYOUT`: JSON that describes the other maps, padded with zeros.
pub type Description = [u8; 8192];

/// The one entry of `CURSORS`, which eBPF moves.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Cursors {
    /// The first slot that has never been used. It may overshoot the capacity.
    pub fresh: u32,
    /// Where the search for a flow that can give way goes on.
    pub hand: u32,
    /// Records of the flow log that found no room.
    pub lost_events: u64,
    /// The kernel's last error for a new key, until a sweep has logged it.
    pub index_error: i64,
    /// The flows that are live. It can dip below zero for an instant.
    pub live: i32,
    /// When the hand last went a whole way and found no flow to give way.
    pub searched_in_vain: Tick,
    /// Non-zero once `CROWDS` has had an entry.
    pub has_crowds: u32,
    /// Counts the datagrams that get a new IP id.
    pub datagrams: u32,
}

/// An entry of `SOURCE_PORTS`, which holds one shuffled list across its entries.
pub type PortBlock = [Port; PORTS_PER_BLOCK];
pub const PORTS_PER_BLOCK: usize = 1024;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct ListenKey {
    pub port: Port,
    pub protocol: Protocol,
    pub zero: u8,
}

/// All that a new flow needs to know, in one entry so that an edit is atomic.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Listener {
    pub service: ServiceId,
    pub target_port: Port,
    /// Zero for no limit.
    pub max_connections: u32,
    /// Non-zero if a client needs an entry in `ALLOWED`.
    pub restricted: u16,
    /// The paths that take new flows. It goes by the client's family, as the next two do.
    pub path_count: [u8; 2],
    /// The paths after those, which have stopped answering and keep the flows that they have.
    pub avoided_count: [u8; 2],
    pub paths: [[PathId; MAX_TARGETS]; 2],
    /// The Service's ports of this protocol.
    pub ports: u16,
    /// How long a client with no entry in `ALLOWED` is ignored before it is refused.
    pub refuse_after: Span,
    /// What other Services compete for: see [`crate::room`].
    pub shares: u32,
}

impl Listener {
    pub const SHARES_TABLE: u32 = 1;
    pub const SHARES_PORTS: u32 = 2;

    /// The paths for the clients of a family, with those that are avoided.
    pub fn all_paths(&self, family: usize) -> &[PathId] {
        &self.paths[family][..usize::from(self.path_count[family] + self.avoided_count[family])]
    }

    /// Whether this many established flows are too many.
    #[inline(always)]
    pub const fn refuses(&self, established: u64) -> bool {
        // The count can dip below zero while one CPU ends a flow that another has just opened.
        self.max_connections != 0 && established as i64 > self.max_connections as i64
    }
}

/// A key of `ALLOWED`, after its prefix length.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct AllowKey {
    pub service: ServiceId,
    pub family: Family,
    pub zero: u8,
    pub client: Address,
}

impl AllowKey {
    /// The bits before the address.
    pub const FIXED_BITS: u32 = 32;
}

/// The way to one target address. Only `route` changes while any slot refers to the path.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Path {
    pub target: Address,
    pub source: Address,
    /// Zero in an unused entry.
    pub family: Family,
    pub zero: [u8; 5],
    pub route: Route,
    /// The name of the only interface that it may use, padded with zeros.
    pub via: [u8; 16],
}

/// An entry of `NAMES`. Only a successor reads it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Name {
    pub len: u8,
    pub bytes: [u8; 127],
}

/// A Service's counters for every packet, kept per CPU. Arrays go by the sender's side.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Traffic {
    pub packets: [u64; 2],
    pub bytes: [u64; 2],
}

/// A Service's counters for rarer events, shared between CPUs. Pairs go by protocol.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Tally {
    /// Before `opened`, so that a copy made front to back never shows more ended than opened.
    pub ended: [u64; 2],
    pub opened: [u64; 2],
    /// Flows in the open phase now.
    pub established: u64,
    /// Nanoseconds of the monotonic clock, or zero for never.
    pub last_arrival: u64,
    /// Walks the source ports, so that the port longest out of use comes next.
    pub port_cursor: u64,
    pub expired: [u64; 2],
    pub refused: u64,
    pub timed_out: u64,
    pub unreachable: u64,
    pub drops: [u64; Reason::ROOM],
}

impl Tally {
    /// The live flows of a protocol.
    #[inline(always)]
    pub const fn live(&self, protocol: Protocol) -> u32 {
        let at = protocol.index();
        self.opened[at].saturating_sub(self.ended[at]) as u32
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
