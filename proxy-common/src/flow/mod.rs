//! A flow is what Linux calls a conntrack entry: one connection, with a tuple for each direction.

mod slot;
mod state;
pub mod tcp;
mod tuple;

use core::time::Duration;

use bytemuck::{Pod, Zeroable};
pub use slot::{Handle, Local, Notes, Slot};
pub use state::{Ending, Phase, State};
pub use tuple::{Direction, Tuple};

use crate::{
    address::Protocol,
    maps::{ServiceId, Timeouts},
    nat::SeqAdjust,
    time::{Span, Tick},
    tunnel::{self, Peer},
};

/// How long a closed flow keeps its tuples when nothing needs them: Linux's TIME_WAIT and a margin.
pub const LINGER: Span = Span::of(Duration::from_secs(65));

/// A handshake that has taken this long has had its SYN repeated, and is not likely to finish.
const STALLED: Span = Span::of(Duration::from_secs(3));
/// How long a late datagram is waited for, unless the flow is a stream. Both are conntrack's values.
const UDP_EXCHANGE: Span = Span::of(Duration::from_secs(30));
/// An answered UDP flow that has carried packets for longer than this is a stream.
const UDP_STREAM: Span = Span::of(Duration::from_secs(2));

/// The portable record of a flow: enough to translate its packets, list it, log it or reset it.
///
/// It names no interface, neighbour or backend; those are in [`Local`]. Its times are readings
/// of a clock, so whoever hands a record on also says what that clock read.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Flow {
    pub state: State,
    pub service: ServiceId,
    /// Zero unless the client dialled a floating address. It is random, so that members can tell
    /// two flows apart that have had the same tuples.
    pub floating: u16,
    /// By direction, as packets arrive. Arrays below go by direction too.
    pub tuples: [Tuple; 2],
    /// From the IP header on.
    pub bytes: [u64; 2],
    pub tcp: tcp::Tracker,
    pub seq_adjust: SeqAdjust,
    pub last_payload: Tick,
    /// Of a closed flow, when it closed.
    pub last_seen: Tick,
    pub created: Tick,
    pub peer: Peer,
}

/// A record of the flow log: a flow that has just opened if it is live, and else just closed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Event {
    /// By the monotonic clock.
    pub nanos: u64,
    /// Unless it is zero, the number of the [`Reason`](crate::reason::Reason) for which a wrapped
    /// flow was refused. Only its Service, original tuple and peer are set then.
    pub refusal: u64,
    pub flow: Flow,
}

impl Flow {
    /// From the client to the address and listen port that it dialled.
    #[inline(always)]
    pub const fn original(&self) -> &Tuple {
        &self.tuples[Direction::ORIGINAL.index()]
    }

    /// From the DNAT target to the SNAT address and port.
    #[inline(always)]
    pub const fn reply(&self) -> &Tuple {
        &self.tuples[Direction::REPLY.index()]
    }

    #[inline(always)]
    pub const fn protocol(&self) -> Protocol {
        self.original().protocol
    }

    #[inline(always)]
    pub const fn is_floating(&self) -> bool {
        self.floating != 0
    }

    /// Whether the client's packets come through the [tunnel](crate::tunnel).
    #[inline(always)]
    pub const fn is_wrapped(&self) -> bool {
        self.pod_mtu() != 0
    }

    /// The MTU of a wrapped flow's Pod. It doubles as the zone, which saves room in the slot.
    #[inline(always)]
    pub const fn pod_mtu(&self) -> u16 {
        self.original().zone
    }

    /// The longest packet that reaches a wrapped flow's Pod, if it leaves by a link with this MTU.
    #[inline(always)]
    pub fn inner_mtu(&self, link: u32) -> u32 {
        let outer = link.min(self.pod_mtu().into());
        outer.saturating_sub(tunnel::overhead(self.original().family))
    }

    /// Whether a live flow has been silent for longer than its kind may be.
    #[inline(always)]
    pub fn has_expired(&self, state: State, timeouts: &Timeouts, now: Tick) -> bool {
        now.since(self.last_seen) > self.timeout(state, timeouts)
    }

    #[inline(always)]
    pub fn timeout(&self, state: State, timeouts: &Timeouts) -> Span {
        if self.protocol() != Protocol::TCP {
            timeouts.udp
        } else if state.has_any(State::ANY_FIN) {
            timeouts.tcp_half_closed
        } else if state.phase() == Phase::OPEN {
            timeouts.tcp_established
        } else {
            timeouts.tcp_handshake
        }
    }

    /// The silence after which a live flow may be dropped early.
    #[inline(always)]
    pub fn early_timeout(&self, state: State, timeouts: &Timeouts) -> Span {
        let timeout = self.timeout(state, timeouts);
        let is_stream =
            state.phase() == Phase::OPEN && self.last_seen.since(self.created) > UDP_STREAM;
        if self.protocol() == Protocol::TCP || is_stream {
            timeout
        } else {
            timeout.min(UDP_EXCHANGE)
        }
    }

    /// How a live flow ends, if it may be dropped early to make room for a new flow of `service`.
    #[inline(always)]
    pub fn early_drop(
        &self,
        state: State,
        service: ServiceId,
        timeouts: &Timeouts,
        now: Tick,
    ) -> Option<Ending> {
        if now.since(self.last_seen) > self.early_timeout(state, timeouts) {
            return Some(Ending::EXPIRED);
        }
        let has_stalled = self.protocol() == Protocol::TCP
            && state.phase() == Phase::OPENING
            && now.since(self.created) > STALLED;
        (has_stalled && self.service == service).then_some(Ending::DISPLACED)
    }

    /// Whether a closed flow must keep its SNAT port, because datagrams for it may still come.
    /// TCP needs no such wait: a late segment fits no other connection's window.
    #[inline(always)]
    pub fn awaits_replies(&self, state: State, timeouts: &Timeouts, now: Tick) -> bool {
        self.protocol() != Protocol::TCP
            && state.has_any(State::indexed(Direction::REPLY))
            && (state.ending() == Ending::CUT || state.ending() == Ending::FINISHED)
            && now.since(self.last_seen) <= UDP_EXCHANGE.min(timeouts.udp)
    }
}

#[cfg(test)]
mod tests;
