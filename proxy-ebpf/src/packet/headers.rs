//! Headers as they lie on the wire. Fields are in network byte order.

use proxy_common::address::{Address, Family, Port, Protocol};

pub const ETHERNET_LEN: u32 = 14;
pub const ETHERTYPE_V4: u16 = Family::V4.ethertype();
pub const ETHERTYPE_V6: u16 = Family::V6.ethertype();

#[repr(C)]
pub struct Ethernet {
    macs: [u8; 12],
    pub ethertype: u16,
}

#[repr(C)]
pub struct Ipv4 {
    pub version_and_len: u8,
    pub tos: u8,
    pub total_len: u16,
    pub id: u16,
    pub fragment: u16,
    pub ttl: u8,
    pub protocol: Protocol,
    pub checksum: u16,
    pub source: u32,
    pub destination: u32,
}

/// The parts of `fragment`, in host byte order.
impl Ipv4 {
    pub const DONT_FRAGMENT: u16 = 0x4000;
    pub const MORE_FRAGMENTS: u16 = 0x2000;
    pub const OFFSET: u16 = 0x1fff;
}

#[repr(C)]
pub struct Ipv6 {
    pub version_and_flow: u32,
    pub payload_len: u16,
    pub next: Protocol,
    pub hop_limit: u8,
    pub source: Address,
    pub destination: Address,
}

impl Ipv6 {
    pub const MIN_MTU: u32 = 1280;
}

/// The first eight bytes of an IPv6 extension header, which are the whole of a fragment header.
#[repr(C)]
#[derive(Default)]
pub struct Extension {
    pub next: Protocol,
    pub len: u8,
    pub detail: u16,
    pub id: u32,
}

impl Extension {
    pub const HOP_BY_HOP: Protocol = Protocol(0);
    pub const ROUTING: Protocol = Protocol(43);
    pub const FRAGMENT: Protocol = Protocol(44);
    pub const DESTINATION: Protocol = Protocol(60);
}

/// The start of both transport headers.
#[repr(C, align(4))]
pub struct Ports {
    pub source: Port,
    pub destination: Port,
}

impl Ports {
    #[inline(always)]
    pub fn word(&self) -> u32 {
        bytemuck::must_cast([self.source, self.destination])
    }
}

#[repr(C)]
pub struct Tcp {
    pub ports: Ports,
    pub seq: u32,
    pub ack: u32,
    pub header_len: u8,
    pub flags: u8,
    pub window: u16,
    pub checksum: u16,
    pub urgent: u16,
}

#[repr(C)]
pub struct Udp {
    pub ports: Ports,
    pub len: u16,
    pub checksum: u16,
}

#[repr(C)]
pub struct Icmp {
    pub kind: u8,
    pub code: u8,
    pub checksum: u16,
    pub detail: u32,
}

/// The start of a ping or its answer.
#[repr(C)]
pub struct Echo {
    pub kind: u8,
    pub code: u8,
    pub checksum: u16,
    pub id: Port,
    pub sequence: u16,
}

impl Echo {
    /// The kinds of a request and of a reply.
    #[inline(always)]
    pub fn kinds(family: Family) -> (u8, u8) {
        match family {
            Family::V4 => (8, 0),
            _ => (128, 129),
        }
    }
}
