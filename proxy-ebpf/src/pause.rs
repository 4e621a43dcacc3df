//! While a successor takes its last copy of the state, packets must leave it as it is.

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use proxy_common::{tables::ListenKey, tcp::RST};

use crate::{
    flow::index,
    guests,
    kernel::Skb,
    maps,
    packet::{Packet, parse},
    work::Work,
};

/// Ours are dropped, since the stack would answer them with a RST. Their senders repeat them,
/// but for RSTs, which the successor holds.
#[inline(never)]
pub fn verdict(skb: Skb, work: &mut Work) -> i32 {
    if work.packet.is(Packet::LATER) || parse::transport(skb, &mut work.packet).is_err() {
        return TC_ACT_UNSPEC;
    }
    let key = &work.packet.key;
    let port = ListenKey {
        port: key.local_port,
        protocol: key.protocol,
        zero: 0,
    };
    let has_flow = index::find(key).is_some();
    if !has_flow && guests::are_expected() && guests::arrive::packet(skb, work) {
        return TC_ACT_UNSPEC;
    }
    let is_ours = has_flow
        || (maps::listener(&port).is_some() && work.recent.is_local(&work.packet.destination));
    if is_ours { TC_ACT_SHOT } else { TC_ACT_UNSPEC }
}

/// In the successor's programs, which run ahead of the paused ones and still leave each packet to them.
#[inline(never)]
pub fn hold_reset(skb: Skb, work: &mut Work) {
    let packet = &mut work.packet;
    let parsed = parse::link(skb, packet)
        .and_then(|()| parse::network(skb, packet))
        .and_then(|()| parse::transport(skb, packet));
    if parsed.is_ok() && !packet.is(Packet::LATER) && packet.is_tcp() && packet.segment.has(RST) {
        let _ = maps::HELD_RESETS.insert(&packet.key, &packet.segment, 0);
    }
}
