//! Avoids source-port clashes between our SNAT and the node's own connections.
//!
//! With `hostNetwork`, we share the node's address with its sockets and with masqueraded Pods. The
//! kernel cannot see our flows, so it may pick a port that one of them is using. The TC egress
//! program therefore records each host connection, keyed by its reply tuple. New flows skip those
//! ports. If a flow had the port first, the host connection is remapped to another on the wire.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Address, Port, Protocol},
    flow::{
        LINGER, Tuple,
        tcp::{ACK, FIN, RST, SYN},
    },
    time::{Span, Tick},
};

pub const MAX_HOST_CONNECTIONS: u32 = 1 << 17;
pub const MAX_REMAPPED: u32 = 1 << 15;

/// The one entry of `FILTER`. Nearly all packets on a node are someone else's, and two bits tell so.
///
/// Whatever is for a flow or a host connection comes to a port that has been a listen port, between
/// addresses that have been a backend's or a remapped connection's, or to a floating address. A bit
/// is never cleared, so a packet may be looked at in vain but is never missed.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Filter {
    pub ports: [u64; 1024],
    pub pairs: [u64; 1024],
}

impl Filter {
    /// Whether packets that arrive at this port, between these addresses, may concern the proxy.
    #[inline(always)]
    pub const fn may_concern(&self, port: Port, remote: &Address, local: &Address) -> bool {
        let ((port_word, port_bit), (pair_word, pair_bit)) =
            (Self::port(port), Self::pair(remote, local));
        self.ports[port_word] & port_bit != 0 || self.pairs[pair_word] & pair_bit != 0
    }

    /// The word of `ports`, and the bit in it.
    #[inline(always)]
    pub const fn port(port: Port) -> (usize, u64) {
        (port.0 as usize / 64, 1 << (port.0 % 64))
    }

    /// Likewise, of `pairs`.
    #[inline(always)]
    pub const fn pair(remote: &Address, local: &Address) -> (usize, u64) {
        const ODD: u64 = 0xd6e8_feb8_6659_fd93;
        let hash = (remote.digest().rotate_left(32) ^ local.digest()).wrapping_mul(ODD);
        ((hash >> 54) as usize, 1 << (hash >> 48 & 63))
    }

    pub const fn add_port(&mut self, port: Port) {
        let (word, bit) = Self::port(port);
        self.ports[word] |= bit;
    }

    pub const fn add_pair(&mut self, pair: &AddressPair) {
        let (word, bit) = Self::pair(&pair.target, &pair.source);
        self.pairs[word] |= bit;
    }
}

/// A key of `WATCHED`: the two addresses of a backend.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct AddressPair {
    pub target: Address,
    pub source: Address,
}

impl AddressPair {
    #[inline(always)]
    pub const fn of(reply: &Tuple) -> Self {
        Self {
            target: reply.source,
            source: reply.destination,
        }
    }
}

/// An entry of `HOST_CONNS`, under its reply tuple on the wire.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct HostConnection {
    pub last_seen: Tick,
    /// The port that it has inside the node.
    pub port: Port,
    /// What it has sent, and what it has been sent. A byte each, as two CPUs may write at once.
    pub sent: u8,
    pub received: u8,
}

impl HostConnection {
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

/// An entry of `REMAPPED`, under the reply tuple that the connection has inside the node.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Remap {
    /// Its port on the wire.
    pub port: Port,
    pub zero: u16,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lasts(connection: &HostConnection, protocol: Protocol, seconds: u64) -> bool {
        !connection.has_expired(protocol, Tick::from_nanos(seconds * 1_000_000_000))
    }

    fn connected() -> HostConnection {
        let mut connection = HostConnection::default();
        connection.send(SYN);
        connection.receive(SYN | ACK);
        connection.send(ACK);
        connection
    }

    #[test]
    fn only_an_established_connection_may_be_silent_for_days() {
        let mut unanswered = HostConnection::default();
        unanswered.send(SYN);
        assert!(lasts(&connected(), Protocol::TCP, 4 * 24 * 3600));
        assert!(!lasts(&connected(), Protocol::TCP, 6 * 24 * 3600));
        let seeded = HostConnection::established(Port(1), Tick::default());
        for (connection, protocol) in [(unanswered, Protocol::TCP), (seeded, Protocol::UDP)] {
            assert!(lasts(&connection, protocol, 179) && !lasts(&connection, protocol, 181));
        }
    }

    #[test]
    fn it_takes_both_fins_to_close_and_a_syn_opens_anew() {
        let mut connection = connected();
        connection.send(FIN | ACK);
        assert!(!connection.is_closed());
        connection.receive(FIN | ACK);
        connection.send(ACK);
        assert!(connection.is_closed() && !lasts(&connection, Protocol::TCP, 66));
        connection.send(SYN);
        assert!(!connection.is_closed());
    }

    #[test]
    fn a_reset_that_the_host_ignores_ends_nothing() {
        let mut connection = connected();
        connection.receive(RST);
        assert!(connection.is_closed());
        connection.send(ACK);
        assert!(lasts(&connection, Protocol::TCP, 3600));
    }
}
