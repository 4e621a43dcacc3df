//! Keeps a node's own clients of a floating address on the node, while it is the owner.
//!
//! The node routes that address to a neighbour whoever owns it, because masquerade drops a
//! connection whose output interface changes. So the owner takes such packets back as they leave.

use proxy_common::{
    address::Macs,
    floating::Lease,
    reason::{Reason::NotOurs, Step},
};

use super::neighbours::{self, Solicitation};
use crate::{
    kernel::Skb,
    maps::{self, LINKS, Lookup},
    packet::{Packet, parse},
    table::lease,
};

/// For an Ethernet frame that leaves, and is not the proxy's. `Ok` if it has been redirected.
#[inline(never)]
pub fn take_back(skb: Skb, packet: &mut Packet, solicitation: &mut Solicitation) -> Step {
    if skb.has_vlan_tag() != 0 || !lease::grants(Lease::ANSWERS, packet.now) {
        return Err(NotOurs);
    }
    let is_ip = parse::network(skb, packet).is_ok();
    // No other host would answer the node's own question.
    if (!is_ip || packet.is_icmp()) && neighbours::answer(skb, packet.now, solicitation).is_ok() {
        return skb.redirect_to_ingress(skb.interface());
    }
    let link = is_ip.then(|| maps::floating(&packet.tuple.destination));
    let pair = (link.flatten().and_then(|link| LINKS.lookup(&link.pair))).ok_or(NotOurs)?;
    skb.store(0, &pair.macs, size_of::<Macs>() as u32)?;
    skb.redirect_to_ingress(pair.interface)
}
