//! A packet whose IP header must be made anew: it changes family, is or becomes a fragment, or has
//! options. Those are addressed to the proxy, and go no further.

use crate::{
    flow::fragments,
    kernel::Skb,
    packet::{Packet, rewrite, send::send, split},
    work::{Step, Work},
};

#[inline(never)]
pub fn reshape(skb: Skb, work: &mut Work) -> Step {
    if !work.packet.is(Packet::LATER) {
        transport(skb, work)?;
    }
    let (packet, to, envelope) = (&work.packet, &work.translation, &mut work.envelope);
    envelope.copy(packet);
    envelope.address(to.family, &to.source, &to.destination);
    (envelope.id, envelope.ttl) = (work.fragment_id, packet.ttl - 1);
    envelope.in_pieces |= work.split;
    envelope.replace_headers(skb, packet)?;
    if work.split != 0 {
        return split::begin(skb, work);
    }
    send(skb, packet, to.family, &work.hop)
}

#[inline(never)]
fn transport(skb: Skb, work: &mut Work) -> Step {
    if work.packet.is(Packet::DIVISIBLE) {
        work.fragment_id = fragments::new_id(&work.translation.destination);
    }
    if work.packet.is(Packet::MORE) {
        fragments::remember(skb, work)?;
    }
    let (packet, to) = (&work.packet, &work.translation);
    if !packet.is_tcp() && to.family != packet.key.family {
        // Segmenting a list of datagrams whose headers have changed size can crash the kernel.
        skb.flatten()?;
        work.adder.supply(skb, packet)?;
    }
    if work.split != 0 && !packet.is(Packet::MORE) {
        work.adder.finish(skb, packet)?;
    }
    rewrite::transport(skb, packet, to, rewrite::address_change(packet, to))
}
