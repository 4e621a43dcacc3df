//! While a migration takes its last copy of the maps, packets must leave them as they are.

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};

use crate::{
    host,
    kernel::Skb,
    maps::{self, HELD_RESETS},
    packet::{Packet, parse},
    table::index,
};

/// In the old programs. Our packets are dropped, since the stack would answer them with a RST.
/// Their senders repeat them, but for RSTs, which the new programs hold.
#[inline(never)]
pub fn verdict(skb: Skb, packet: &mut Packet) -> i32 {
    if packet.is(Packet::LATER) || parse::transport(skb, packet).is_err() {
        return TC_ACT_UNSPEC;
    }
    let tuple = &packet.tuple;
    let is_ours = index::find(tuple).is_some()
        || maps::floating(&tuple.destination).is_some()
        || (!host::ingress::claim(skb, packet) && maps::is_served(tuple));
    if is_ours { TC_ACT_SHOT } else { TC_ACT_UNSPEC }
}

/// In the new programs, which run ahead of the paused ones and still leave each packet to them.
#[inline(never)]
pub fn hold_reset(skb: Skb, packet: &mut Packet) {
    if parse::is_for_this_device(skb)
        && parse::network(skb, packet).is_ok()
        && !packet.is(Packet::LATER)
        && parse::transport(skb, packet).is_ok()
        && packet.is_reset()
    {
        let _ = HELD_RESETS.insert(&packet.tuple, &packet.segment, 0);
    }
}
