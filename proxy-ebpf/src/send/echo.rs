//! Answers a ping for a floating address. A new member pings to learn whether the address is in use.

use proxy_common::{
    address::Family,
    checksum::Sum,
    reason::{Reason::NotOurs, Step},
};

use crate::{
    kernel::Skb,
    packet::{
        Packet,
        headers::{Echo, Ipv4, Ipv6},
    },
};

/// Turns an echo request into its reply. Swapping the addresses changes no checksum.
#[inline(never)]
pub fn reply(skb: Skb, packet: &Packet) -> Step {
    let tuple = &packet.tuple;
    let (request, reply) = Echo::kinds(tuple.family);
    let icmp = skb.pulled::<Echo>(packet.l4).ok_or(NotOurs)?;
    if !packet.is_icmp() || packet.is(Packet::FRAGMENT | Packet::EXTRAS) || icmp.kind != request {
        return Err(NotOurs);
    }
    let word = |kind: u8| u32::from(u16::from_ne_bytes([kind, 0]));
    icmp.kind = reply;
    icmp.checksum = (Sum::ZERO.replace(word(request), word(reply))).apply(icmp.checksum);
    if tuple.family == Family::V4 {
        let ip = skb.header::<Ipv4>(packet.l3).ok_or(NotOurs)?;
        (ip.source, ip.destination) = (tuple.destination.v4(), tuple.source.v4());
    } else {
        let ip = skb.header::<Ipv6>(packet.l3).ok_or(NotOurs)?;
        ip.source = tuple.destination;
        ip.destination = tuple.source;
    }
    Ok(())
}
