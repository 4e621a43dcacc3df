//! The flow table: an array of slots, and an [index](crate::index) with a key for each side of a flow.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Address, Family, Port, Protocol},
    health::Backend,
    next_hop::{CachedHop, RouteKey},
    state::{Ending, Phase, State},
    tables::{ListenKey, Path, PathId, ServiceId, Timeouts},
    tcp::Tracker,
    time::{Span, Tick},
};

/// How long a closed flow keeps its keys when nothing needs them: Linux's TIME_WAIT and a margin.
pub const LINGER: Span = Span::of(Duration::from_secs(65));

/// A handshake that has taken this long has had its SYN repeated, and is not likely to finish.
const STALLED: Span = Span::of(Duration::from_secs(3));
/// How long a late datagram is waited for, unless the flow is a stream. Both are conntrack's values.
const UDP_EXCHANGE: Span = Span::of(Duration::from_secs(30));
/// An answered UDP flow that has carried packets for longer than this is a stream.
const UDP_STREAM: Span = Span::of(Duration::from_secs(2));

/// The peer that sent a packet.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Side(u16);

impl Side {
    pub const CLIENT: Self = Self(0);
    pub const TARGET: Self = Self(1);

    /// Goes by the lowest bit.
    #[inline(always)]
    pub const fn from_index(index: usize) -> Self {
        Self(index as u16 & 1)
    }

    #[inline(always)]
    pub const fn index(self) -> usize {
        self.0 as usize & 1
    }

    #[inline(always)]
    #[must_use]
    pub const fn other(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// An arriving packet's tuple. With the local address as a digest it takes 32 bytes, which keeps
/// a spilled key within the kernel's 96-byte size class.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Key {
    pub remote: Address,
    pub local: u64,
    pub remote_port: Port,
    pub local_port: Port,
    pub protocol: Protocol,
    pub family: Family,
    pub zero: u16,
}

impl PartialEq for Key {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let [a, b, c, d]: [u64; 4] = bytemuck::cast(*self);
        let [w, x, y, z]: [u64; 4] = bytemuck::cast(*other);
        (a ^ w) | (b ^ x) | (c ^ y) | (d ^ z) == 0
    }
}

/// What a key leads to.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Handle {
    pub slot: u32,
    pub generation: u16,
    pub side: Side,
}

impl Handle {
    /// The same flow, by its target's key.
    #[inline(always)]
    #[must_use]
    pub const fn of_target(self) -> Self {
        Self {
            side: Side::TARGET,
            ..self
        }
    }
}

/// One slot, in two cache lines: the first is only read once the flow is open.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Flow {
    pub state: State,
    pub service: ServiceId,
    /// Gives the target's address and the address that the target sees.
    pub path: PathId,
    pub client: Address,
    /// The proxy's address that the client reached.
    pub local: Address,
    pub client_port: Port,
    pub listen_port: Port,
    pub source_port: Port,
    pub target_port: Port,
    /// Where the client's packets arrive.
    pub client_interface: u32,
    /// By the side that packets go to.
    pub next_hop: [CachedHop; 2],
    /// Where its source port stands in the list: see [`crate::room::Crowd`].
    pub port_group: u16,
    /// Non-zero if its Service had other addresses, so that this one's answer is worth noting.
    pub is_balanced: u16,

    /// IP bytes, by the side that sent them.
    pub bytes: [u64; 2],
    pub tcp: Tracker,
    /// The window scale that each side offered.
    pub window_scale: [u8; 2],
    pub protocol: Protocol,
    /// The client's family. The path has the target's.
    pub family: Family,
    pub last_payload: Tick,
    /// Of a closed flow, when it closed.
    pub last_seen: Tick,
    pub created: Tick,
}

impl Flow {
    #[inline(always)]
    pub fn client_key(&self) -> Key {
        Key {
            remote: self.client,
            local: self.local.digest(),
            remote_port: self.client_port,
            local_port: self.listen_port,
            protocol: self.protocol,
            family: self.family,
            zero: 0,
        }
    }

    #[inline(always)]
    pub fn target_key(&self, path: &Path) -> Key {
        Key {
            remote: path.target,
            local: path.source.digest(),
            remote_port: self.target_port,
            local_port: self.source_port,
            protocol: self.protocol,
            family: path.family,
            zero: 0,
        }
    }

    /// Whether a live flow has been silent for longer than its kind may be.
    #[inline(always)]
    pub fn has_expired(&self, state: State, timeouts: &Timeouts, now: Tick) -> bool {
        let limit = if self.protocol == Protocol::UDP {
            timeouts.udp
        } else if state.has_any(State::ANY_FIN) {
            timeouts.tcp_half_closed
        } else if state.phase() == Phase::OPEN {
            timeouts.tcp_established
        } else {
            timeouts.tcp_handshake
        };
        now.since(self.last_seen) > limit
    }

    /// How a live flow ends, if it may end early because a new flow of `service` needs its room.
    #[inline(always)]
    pub fn early_drop(
        &self,
        state: State,
        service: ServiceId,
        timeouts: &Timeouts,
        now: Tick,
    ) -> Option<Ending> {
        let is_opening = state.phase() == Phase::OPENING;
        if self.has_expired(state, timeouts, now) {
            Some(Ending::EXPIRED)
        } else if self.protocol == Protocol::UDP {
            let is_stream = !is_opening && self.last_seen.since(self.created) > UDP_STREAM;
            (!is_stream && now.since(self.last_seen) > UDP_EXCHANGE).then_some(Ending::EXPIRED)
        } else {
            let has_stalled = is_opening && now.since(self.created) > STALLED;
            (has_stalled && self.service == service).then_some(Ending::DISPLACED)
        }
    }

    /// Whether a closed flow must keep its source port, because datagrams for it may still come.
    /// TCP needs no such wait: a late segment fits no other connection's window.
    #[inline(always)]
    pub fn awaits_replies(&self, state: State, timeouts: &Timeouts, now: Tick) -> bool {
        self.protocol == Protocol::UDP
            && state.has_any(State::key(Side::TARGET))
            && (state.ending() == Ending::CUT || state.ending() == Ending::FINISHED)
            && now.since(self.last_seen) <= UDP_EXCHANGE.min(timeouts.udp)
    }

    #[inline(always)]
    pub const fn backend(&self) -> Backend {
        Backend::new(self.path, self.target_port, self.protocol)
    }

    #[inline(always)]
    pub const fn client_route(&self) -> RouteKey {
        RouteKey {
            peer: self.client,
            local: self.local,
            interface: self.client_interface,
        }
    }

    #[inline(always)]
    pub const fn listen_key(&self) -> ListenKey {
        ListenKey {
            port: self.listen_port,
            protocol: self.protocol,
            zero: 0,
        }
    }
}

const _: () = assert!(size_of::<Key>() == 32 && size_of::<Handle>() == 8);
const _: () = assert!(size_of::<Flow>() == 128);

#[cfg(test)]
mod tests;
