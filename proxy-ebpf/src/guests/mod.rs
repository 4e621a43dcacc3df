//! Keeps flows and guests off each other's tuples: see `proxy_common::guest`.
//!
//! Each side enters its tuple in its own map and then looks in the other's, so of two that want
//! one tuple at the same instant at least one steps back.

pub mod arrive;
pub mod depart;
mod seat;

use aya_ebpf::bindings::BPF_F_MARK_MANGLED_0;
use proxy_common::{address::Port, checksum::Sum, flow::Key, tables::Settings, time::Tick};

use crate::{
    kernel::Skb,
    maps,
    packet::Packet,
    work::{Step, Work},
};

/// Bits of `tc_index`. They stay on the packet, since it may pass a hook again: on a device below,
/// or in a predecessor's program during an upgrade.
///
/// It leaves as it should: a flow's packet, or a guest's with its port on the wire.
const OUTBOUND: u32 = 1 << 14;
/// It is a guest's, with its inner port again, and so may look like a flow's.
const RESTORED: u32 = 1 << 13;

#[inline(always)]
pub fn are_expected() -> bool {
    maps::settings().is_some_and(|settings| settings.flags & Settings::GUESTS != 0)
}

/// Marks a packet that the proxy sends itself.
#[inline(always)]
pub fn mark_own(skb: Skb, settings: &Settings) {
    if settings.flags & Settings::GUESTS != 0 {
        skb.set_tc_index(skb.tc_index() | OUTBOUND);
    }
}

/// Whether a guest has this tuple on the wire. With `evict`, one that has closed gives it up.
#[inline(never)]
pub fn hold(key: &Key, now: Tick, evict: bool) -> bool {
    let Some(guest) = maps::guest(key) else {
        return false;
    };
    if guest.has_expired(key.protocol, now) || (evict && guest.is_closed()) {
        let _ = maps::GUESTS.remove(key);
        return false;
    }
    true
}

/// Whether a guest believes that it has this tuple, and has another on the wire. What comes late
/// for the flow that made it move must not reach it.
#[inline(always)]
pub fn is_moved(key: &Key) -> bool {
    are_expected() && maps::moved(key).is_some()
}

/// Where a port lies in a packet, and the checksum that covers it.
struct Field {
    port: u32,
    checksum: u32,
    flags: u32,
}

impl Field {
    const SOURCE: u32 = 0;
    const DESTINATION: u32 = 2;

    #[inline(always)]
    fn in_header(packet: &Packet, which: u32) -> Self {
        Self {
            port: packet.l4 + which,
            checksum: packet.checksum(),
            flags: u32::from(!packet.is_tcp()) * BPF_F_MARK_MANGLED_0,
        }
    }

    /// In the packet that an ICMP error quotes.
    #[inline(always)]
    fn in_quote(work: &Work, which: u32) -> Self {
        Self {
            port: work.quoted.start + which,
            checksum: work.packet.l4 + 2,
            flags: 0,
        }
    }

    /// By helpers alone: a program that writes directly has the kernel copy the headers of every
    /// cloned packet first, and all that TCP sends is cloned.
    #[inline(always)]
    fn replace(&self, skb: Skb, old: Port, new: Port) -> Step {
        if old == new {
            return Ok(());
        }
        skb.store(self.port, &new, 2)?;
        let change = Sum::ZERO.replace(old.0.into(), new.0.into());
        skb.patch_checksum(self.checksum, change, self.flags)
    }
}
