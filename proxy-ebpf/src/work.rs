//! What is known about the packet in hand.
//!
//! It lives in a per-CPU map and not on the stack, which has only 512 bytes. The verifier also
//! tracks no values in a map, so it checks each step once and not once for each way to reach it.

use proxy_common::{
    flow::{Handle, Key},
    reason::Reason,
    tables::{Hop, ServiceId},
    tcp::Legacy,
    time::Tick,
};

use crate::packet::{
    Packet,
    options::Options,
    reply::{Answer, Draft},
    rewrite::Translation,
};

/// The result of a step: go on, or stop for a reason.
pub type Step = Result<(), Reason>;

#[repr(C)]
pub struct Work {
    pub packet: Packet,
    pub now: Tick,
    pub handle: Handle,
    pub service: ServiceId,
    pub translation: Translation,
    pub hop: Hop,
    pub options: Options,
    pub search: PortSearch,
    pub answer: Answer,
    pub draft: Draft,
}

/// A search for a source port.
#[repr(C)]
pub struct PortSearch {
    pub key: Key,
    pub start: u32,
    pub found: u32,
    /// Non-zero if the target may still hold the port's last connection in TIME_WAIT.
    pub inherited: u32,
    pub legacy: Legacy,
}
