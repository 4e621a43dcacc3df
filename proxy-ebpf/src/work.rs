//! What is known about the packet in hand.
//!
//! It lives in a per-CPU map and not on the stack, which has only 512 bytes. The verifier also
//! tracks no values in a map, so it checks each step once and not once for each way to reach it.

use proxy_common::{flow::Handle, next_hop::Hop, reason::Reason, tables::ServiceId, time::Tick};

use crate::{
    flow::{fragments, ports::PortSearch},
    next_hop::Lookup,
    packet::{
        Packet,
        checksum::Adder,
        envelope::Envelope,
        icmp::{Message, Quoted},
        options::Options,
        rewrite::Translation,
    },
    recent::Recent,
};

/// The result of a step: go on, or stop for a reason.
pub type Step = Result<(), Reason>;

#[repr(C)]
pub struct Work {
    pub packet: Packet,
    pub now: Tick,
    pub recent: Recent,
    pub handle: Handle,
    pub service: ServiceId,
    /// Non-zero once `handle` is the flow of a packet that takes the general way.
    pub has_flow: u8,
    pub translation: Translation,
    pub hop: Hop,
    /// Non-zero if the packet must leave as fragments.
    pub split: u8,
    pub fragment_id: u32,
    pub options: Options,
    pub search: PortSearch,
    pub lookup: Lookup,
    pub envelope: Envelope,
    pub message: Message,
    pub quoted: Quoted,
    pub adder: Adder,
    /// For [`crate::kernel::fence`].
    pub fence: u32,
    pub fragments: fragments::Scratch,
}
