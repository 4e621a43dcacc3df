//! Reading, rewriting and answering packets. Nothing here knows about flows.

pub mod headers;
pub mod options;
mod parse;
pub mod reply;
pub mod rewrite;
pub mod send;

pub use parse::parse;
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
    /// The Ethernet addresses that a reply would have.
    pub return_macs: Macs,
    /// The offsets of the IP header, the transport header and the payload.
    pub l3: u32,
    pub l4: u32,
    pub data: u32,
    /// The length from the IP header on.
    pub len: u32,
    pub ttl: u8,
    pub is_fragment: u8,
}

impl Packet {
    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        self.key.protocol == Protocol::TCP
    }

    /// Whether it may begin a flow: a SYN, or any datagram.
    #[inline(always)]
    pub fn may_open(&self) -> bool {
        !self.is_tcp() || self.segment.is_request()
    }
}
