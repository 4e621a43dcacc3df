//! What is known of the packet in hand.

use core::mem::offset_of;

use proxy_common::{
    address::Protocol,
    flow::{
        Tuple,
        tcp::{RST, Segment},
    },
    maps::FrontendKey,
    time::Tick,
    tunnel::{Header, Peer},
};

use super::headers;

/// A packet as it arrived.
#[repr(C)]
pub struct Packet {
    pub tuple: Tuple,
    /// For UDP only `payload` is set. A ping also has its ICMP type in `flags`.
    pub segment: Segment,
    pub options: Options,
    pub now: Tick,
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
    /// Non-zero if it is for a floating address. It is set only for a packet that has no flow.
    pub is_floating: u8,
    /// These two are set once it has been unwrapped.
    pub peer: Peer,
    pub wrapper: Header,
}

/// A segment's TCP options. Each position counts from the TCP header, and is zero for an option that
/// is absent. Most segments' options do not matter, and are not read.
#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub struct Options {
    pub are_read: u8,
    /// Of the whole option, and only on a SYN.
    pub mss_at: u8,
    pub mss: u16,
    /// Of the sender's timestamp, which the echoed one follows.
    pub stamps_at: u8,
    /// Of the first of the SACK blocks' edges.
    pub sack_at: u8,
    pub sack_edges: u8,
    pub cursor: u8,
    pub stamp: u32,
}

impl Packet {
    /// Bits of `shape`. It may be cut into fragments.
    pub const DIVISIBLE: u8 = 1;
    /// More fragments follow.
    pub const MORE: u8 = 2;
    /// A fragment that is not the first, and so has no transport header.
    pub const LATER: u8 = 4;
    pub const FRAGMENT: u8 = Self::MORE | Self::LATER;
    /// It has IPv4 options or IPv6 extension headers.
    pub const EXTRAS: u8 = 8;
    /// A ping, or the answer to one.
    pub const ECHO: u8 = 16;
    /// It came out of the tunnel.
    pub const UNWRAPPED: u8 = 32;

    #[inline(always)]
    pub fn is(&self, any_of: u8) -> bool {
        self.shape & any_of != 0
    }

    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        self.tuple.protocol == Protocol::TCP
    }

    #[inline(always)]
    pub fn is_icmp(&self) -> bool {
        matches!(self.tuple.protocol, Protocol::ICMP | Protocol::ICMP6)
    }

    /// For a packet that is [`Self::ECHO`], and no later fragment.
    #[inline(always)]
    pub fn is_echo_request(&self) -> bool {
        self.segment.flags == headers::Echo::kinds(self.tuple.family).0
    }

    /// Whether it asks for a new TCP connection.
    #[inline(always)]
    pub fn is_syn(&self) -> bool {
        self.is_tcp() && self.segment.is_request()
    }

    #[inline(always)]
    pub fn is_reset(&self) -> bool {
        self.is_tcp() && self.segment.has(RST)
    }

    /// Whether it may begin a flow: a SYN, or any datagram.
    #[inline(always)]
    pub fn may_open(&self) -> bool {
        !self.is_tcp() || self.segment.is_request()
    }

    /// Of the frontend that it is for, if it is a client's.
    #[inline(always)]
    pub fn frontend(&self) -> FrontendKey {
        if self.is(Self::UNWRAPPED) {
            self.wrapper.frontend(self.tuple.protocol)
        } else {
            FrontendKey::of(&self.tuple)
        }
    }

    /// The length after the IP headers of each packet that it stands for, given its GSO size.
    #[inline(always)]
    pub fn segment_len(&self, segment_size: u32) -> u32 {
        match segment_size {
            0 => self.transport_len(),
            _ => self.data - self.l4 + segment_size,
        }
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
        } else if self.is(Self::ECHO) {
            offset_of!(headers::Echo, checksum)
        } else {
            offset_of!(headers::Udp, checksum)
        };
        self.l4 + within as u32
    }
}
