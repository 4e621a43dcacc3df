//! What is known about the packet in hand.
//!
//! It lives in a per-CPU map and not on the stack, which has only 512 bytes. The verifier also
//! tracks no values in a map, so it checks each step once and not once for each way to reach it.

use proxy_common::{
    address::Port,
    flow::{Handle, Key},
    reason::Reason,
    tables::{Hop, ServiceId},
    tcp::Legacy,
    time::Tick,
};

use crate::packet::{
    Packet,
    checksum::Adder,
    envelope::Envelope,
    icmp::{Message, Quoted},
    options::Options,
    rewrite::Translation,
};
use crate::recent::Recent;

/// The result of a step: go on, or stop for a reason.
pub type Step = Result<(), Reason>;

#[repr(C)]
pub struct Work {
    pub packet: Packet,
    pub now: Tick,
    pub recent: Recent,
    pub handle: Handle,
    pub service: ServiceId,
    pub translation: Translation,
    pub hop: Hop,
    /// Non-zero if the packet must leave as fragments.
    pub split: u8,
    pub fragment_id: u32,
    pub options: Options,
    pub search: PortSearch,
    pub envelope: Envelope,
    pub message: Message,
    pub quoted: Quoted,
    pub adder: Adder,
    /// For [`crate::kernel::fence`].
    pub fence: u32,
}

/// A search for a source port.
#[repr(C)]
pub struct PortSearch {
    pub key: Key,
    pub start: u32,
    pub found: u32,
    /// State flags for the new flow.
    pub flags: u32,
    /// Non-zero if the target may still hold the port's last connection in TIME_WAIT.
    pub inherited: u32,
    pub legacy: Legacy,
    /// The port on which this client's RST has just ended a TIME_WAIT of the target's, or zero.
    pub cleared: Port,
}
