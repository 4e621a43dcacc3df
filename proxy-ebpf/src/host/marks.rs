//! Bits of `tc_index`. They stay on the packet, since it may pass a hook again: on a device below,
//! or in the old programs during an upgrade.

use proxy_common::maps::Settings;

use crate::kernel::Skb;

/// It leaves as it should: a flow's packet, or a host connection's with its port on the wire.
pub const OUTBOUND: u32 = 1 << 14;
/// It is a host connection's, with its inner port again, and so may look like a flow's.
pub const RESTORED: u32 = 1 << 13;

/// For a packet that the proxy sends itself.
#[inline(always)]
pub fn mark_own(skb: Skb, settings: &Settings) {
    if settings.has(Settings::HOST_NETWORK) {
        skb.set_tc_index(skb.tc_index() | OUTBOUND);
    }
}

#[inline(always)]
pub fn is_own(skb: Skb) -> bool {
    skb.tc_index() & OUTBOUND != 0
}

/// Whether an earlier hook has given the packet to a host connection. It also clears a mark that
/// came from another namespace.
#[inline(always)]
pub fn is_restored(skb: Skb, settings: &Settings) -> bool {
    if !settings.has(Settings::HOST_NETWORK) {
        return false;
    }
    let marks = skb.tc_index();
    if marks & OUTBOUND != 0 {
        skb.set_tc_index(marks & !OUTBOUND);
    }
    marks & RESTORED != 0
}
