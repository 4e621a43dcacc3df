//! Rewrites one port of a packet that goes on through the stack.

use aya_ebpf::bindings::BPF_F_MARK_MANGLED_0;
use proxy_common::{address::Port, checksum::Sum, reason::Step};

use crate::{
    kernel::Skb,
    packet::{Packet, icmp::Message},
};

/// Where a port lies in a packet, and the checksum that covers it.
pub struct PortField {
    port: u32,
    checksum: u32,
    flags: u32,
}

impl PortField {
    pub const SOURCE: u32 = 0;
    pub const DESTINATION: u32 = 2;

    #[inline(always)]
    pub fn in_header(packet: &Packet, which: u32) -> Self {
        Self {
            port: packet.l4 + which,
            checksum: packet.checksum(),
            flags: u32::from(!packet.is_tcp()) * BPF_F_MARK_MANGLED_0,
        }
    }

    /// In the packet that an ICMP error quotes.
    #[inline(always)]
    pub fn in_quote(packet: &Packet, error: &Message, which: u32) -> Self {
        Self {
            port: error.quoted.start + which,
            checksum: packet.l4 + 2,
            flags: 0,
        }
    }

    /// By helpers alone: a program that writes directly has the kernel copy the headers of every
    /// cloned packet first, and all that TCP sends is cloned.
    #[inline(always)]
    pub fn replace(&self, skb: Skb, old: Port, new: Port) -> Step {
        if old == new {
            return Ok(());
        }
        skb.store(self.port, &new, 2)?;
        let change = Sum::ZERO.replace(old.0.into(), new.0.into());
        skb.patch_checksum(self.checksum, change, self.flags)
    }
}
