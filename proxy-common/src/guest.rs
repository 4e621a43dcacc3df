//! Guests: the connections of others that leave from an address which flows use as well. On the
//! host's network those are the node's own sockets, and the Pods that it masquerades.
//!
//! Their keys are those of an arriving packet, as in the flow index. A guest whose tuple is taken
//! is moved: it has another port on the wire than it believes.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Address, Port, Protocol},
    flow::LINGER,
    tcp::{ACK, FIN, RST, SYN},
    time::{Span, Tick},
};

pub const MAX_GUESTS: u32 = 1 << 17;
pub const MAX_MOVED: u32 = 1 << 15;

/// A key of `WATCHED`: the two addresses of a path.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Ends {
    pub target: [u32; 4],
    pub source: [u32; 4],
}

impl Ends {
    #[inline(always)]
    pub const fn new(target: Address, source: Address) -> Self {
        Self {
            target: target.0,
            source: source.0,
        }
    }
}

/// An entry of `GUESTS`, under its tuple on the wire.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Guest {
    pub last_seen: Tick,
    /// The port that it has inside the node.
    pub port: Port,
    /// What it has sent, and what it has been sent. A byte each, as two CPUs may write at once.
    pub sent: u8,
    pub received: u8,
}

impl Guest {
    /// No shorter than conntrack's defaults, for as long as masquerade may use the tuple.
    const ESTABLISHED: Span = Span::of(Duration::from_secs(5 * 24 * 3600));
    const BRIEF: Span = Span::of(Duration::from_secs(180));

    /// One that was open before anybody looked.
    pub const fn established(port: Port, now: Tick) -> Self {
        Self {
            last_seen: now,
            port,
            sent: ACK,
            received: ACK,
        }
    }

    /// Notes the flags of a TCP segment that leaves.
    #[inline(always)]
    pub fn send(&mut self, flags: u8) {
        if flags & SYN != 0 {
            (self.sent, self.received) = (0, 0);
        } else if flags & RST == 0 && self.received & RST != 0 {
            // It goes on, so it did not accept that RST.
            self.received &= !RST;
        }
        self.sent = self.sent & !RST | flags;
    }

    /// Notes the flags of a TCP segment that arrives.
    #[inline(always)]
    pub fn receive(&mut self, flags: u8) {
        self.received |= flags;
    }

    #[inline(always)]
    pub const fn is_closed(&self) -> bool {
        (self.sent | self.received) & RST | self.sent & self.received & FIN != 0
    }

    #[inline(always)]
    pub fn has_expired(&self, protocol: Protocol, now: Tick) -> bool {
        let limit = if self.is_closed() {
            LINGER
        } else if protocol == Protocol::TCP && self.sent & self.received & ACK != 0 {
            Self::ESTABLISHED
        } else {
            Self::BRIEF
        };
        now.since(self.last_seen) > limit
    }
}

/// An entry of `MOVED`, under the tuple that the guest has inside the node.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Move {
    /// Its port on the wire.
    pub port: Port,
    pub zero: u16,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lasts(guest: &Guest, protocol: Protocol, seconds: u64) -> bool {
        !guest.has_expired(protocol, Tick::from_nanos(seconds * 1_000_000_000))
    }

    fn connected() -> Guest {
        let mut guest = Guest::default();
        guest.send(SYN);
        guest.receive(SYN | ACK);
        guest.send(ACK);
        guest
    }

    #[test]
    fn only_an_established_connection_may_be_silent_for_days() {
        let mut unanswered = Guest::default();
        unanswered.send(SYN);
        assert!(lasts(&connected(), Protocol::TCP, 4 * 24 * 3600));
        assert!(!lasts(&connected(), Protocol::TCP, 6 * 24 * 3600));
        let seeded = Guest::established(Port(1), Tick::default());
        for (guest, protocol) in [(unanswered, Protocol::TCP), (seeded, Protocol::UDP)] {
            assert!(lasts(&guest, protocol, 179) && !lasts(&guest, protocol, 181));
        }
    }

    #[test]
    fn it_takes_both_fins_to_close_and_a_syn_opens_anew() {
        let mut guest = connected();
        guest.send(FIN | ACK);
        assert!(!guest.is_closed());
        guest.receive(FIN | ACK);
        guest.send(ACK);
        assert!(guest.is_closed() && !lasts(&guest, Protocol::TCP, 66));
        guest.send(SYN);
        assert!(!guest.is_closed());
    }

    #[test]
    fn a_reset_that_the_guest_ignores_ends_nothing() {
        let mut guest = connected();
        guest.receive(RST);
        assert!(guest.is_closed());
        guest.send(ACK);
        assert!(lasts(&guest, Protocol::TCP, 3600));
    }
}
