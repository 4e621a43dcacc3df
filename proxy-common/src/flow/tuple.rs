//! What tells one connection's packets from another's.

use core::net::SocketAddr;

use bytemuck::{Pod, Zeroable};

use crate::address::{Address, Family, Port, Protocol};

/// Which way a packet travels, in conntrack's words.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Direction(u16);

impl Direction {
    /// From the client.
    pub const ORIGINAL: Self = Self(0);
    /// From the target.
    pub const REPLY: Self = Self(1);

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
    pub const fn opposite(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// A packet's addresses, ports and protocol. A ping's id counts as the port of the end that asks.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Tuple {
    pub source: Address,
    pub destination: Address,
    pub source_port: Port,
    pub destination_port: Port,
    pub protocol: Protocol,
    pub family: Family,
    /// As in conntrack, it keeps apart tuples that are otherwise equal. It is zero on the wire.
    pub zone: u16,
}

impl Tuple {
    pub fn new(protocol: Protocol, from: SocketAddr, to: SocketAddr) -> Self {
        Self {
            source: from.ip().into(),
            destination: to.ip().into(),
            source_port: Port::new(from.port()),
            destination_port: Port::new(to.port()),
            protocol,
            family: Family::of(from.ip()),
            zone: 0,
        }
    }

    pub fn sender(&self) -> SocketAddr {
        self.source.with_port(self.source_port)
    }

    pub fn receiver(&self) -> SocketAddr {
        self.destination.with_port(self.destination_port)
    }

    /// Also clears the zone. This and the next two write whole words, since the index reads them
    /// so, and a load that spans several fresh stores stalls.
    #[inline(always)]
    pub fn set_kind(&mut self, protocol: Protocol, family: Family) {
        let family: u8 = bytemuck::cast(family);
        bytemuck::cast_mut::<_, [u32; 10]>(self)[9] =
            u32::from(protocol.0) | u32::from(family) << 8;
    }

    #[inline(always)]
    pub fn set_v4(&mut self, source: u32, destination: u32) {
        let low = |address: u32| u64::from(address) << 32 | 0xffff_0000;
        let words = bytemuck::cast_mut::<_, [u64; 5]>(self);
        (words[0], words[1], words[2], words[3]) = (0, low(source), 0, low(destination));
    }

    /// `ports` are the first four bytes of the transport header.
    #[inline(always)]
    pub fn set_ports(&mut self, ports: u32) {
        bytemuck::cast_mut::<_, [u32; 10]>(self)[8] = ports;
    }

    /// Becomes the tuple of an answer to `other`. It works in place, to spare BPF's small stack.
    #[inline(always)]
    pub fn set_inverse_of(&mut self, other: &Self) {
        self.source = other.destination;
        self.destination = other.source;
        self.source_port = other.destination_port;
        self.destination_port = other.source_port;
        (self.protocol, self.family) = (other.protocol, other.family);
    }
}

// Word by word: the derived form calls `memcmp`, which BPF lacks.
impl PartialEq for Tuple {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let a: &[u64; 5] = bytemuck::cast_ref(self);
        let b: &[u64; 5] = bytemuck::cast_ref(other);
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) | (a[4] ^ b[4]) == 0
    }
}
