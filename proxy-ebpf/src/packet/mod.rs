//! Reading, rewriting and answering packets. Nothing here knows about flows.

pub mod checksum;
pub mod envelope;
pub mod headers;
pub mod icmp;
pub mod ip;
pub mod options;
pub mod parse;
pub mod plain;
pub mod reply;
pub mod rewrite;
pub mod send;
pub mod split;
pub mod usual;

use core::mem::offset_of;

use proxy_common::{
    address::{Address, Macs, Protocol},
    flow::Key,
    tcp::Segment,
};

pub const ETHERNET_LEN: u32 = 14;

/// A packet as it arrived.
#[repr(C)]
pub struct Packet {
    pub key: Key,
    pub destination: Address,
    /// For UDP only `payload` is set.
    pub segment: Segment,
    /// Zero on a device without link addresses.
    pub macs: Macs,
    /// The offsets of the IP header, of what follows all IP headers, and of the payload.
    pub l3: u32,
    pub l4: u32,
    pub data: u32,
    /// The length from the IP header on.
    pub len: u32,
    pub id: u32,
    /// Zero for IPv4.
    pub flow_label: u32,
    /// A fragment's place in its datagram, in bytes.
    pub offset: u32,
    pub ttl: u8,
    pub class: u8,
    pub shape: u8,
}

impl Packet {
    /// It may be cut into fragments.
    pub const DIVISIBLE: u8 = 1;
    /// More fragments follow.
    pub const MORE: u8 = 2;
    /// A fragment that is not the first, and so has no transport header.
    pub const LATER: u8 = 4;
    pub const FRAGMENT: u8 = Self::MORE | Self::LATER;
    /// It has IPv4 options or IPv6 extension headers.
    pub const EXTRAS: u8 = 8;

    #[inline(always)]
    pub fn is(&self, any_of: u8) -> bool {
        self.shape & any_of != 0
    }

    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        self.key.protocol == Protocol::TCP
    }

    /// Whether it may begin a flow: a SYN, or any datagram.
    #[inline(always)]
    pub fn may_open(&self) -> bool {
        !self.is_tcp() || self.segment.is_request()
    }

    /// The length after the IP headers.
    #[inline(always)]
    pub fn transport_len(&self) -> u32 {
        self.l3 + self.len - self.l4
    }

    /// The offset of the transport checksum.
    #[inline(always)]
    pub fn checksum(&self) -> u32 {
        let within = if self.is_tcp() {
            offset_of!(headers::Tcp, checksum)
        } else {
            offset_of!(headers::Udp, checksum)
        };
        self.l4 + within as u32
    }
}
