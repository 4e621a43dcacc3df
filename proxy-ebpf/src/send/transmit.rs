//! Hands a finished packet to its next hop.

use core::hint::cold_path;

use proxy_common::{
    address::Family,
    maps::LOOPBACK,
    next_hop::Hop,
    reason::{Reason::Malformed, Step},
};

use super::next_hop::NextHop;
use crate::{
    kernel::Skb,
    packet::{
        Packet,
        headers::{ETHERNET_LEN, Ethernet},
    },
};

#[inline(always)]
pub fn transmit(skb: Skb, packet: &Packet, family: Family, next: &mut NextHop) -> Step {
    if skb.has_vlan_tag() != 0 {
        cold_path();
        skb.remove_vlan_tag()?;
    }
    if next.is_wrapped != 0 {
        next.wrapper.put_on(skb, packet)?;
    }
    let hop = &next.hop;
    if packet.l3 == 0 || family != packet.tuple.family {
        cold_path();
        set_ethertype(skb, packet, family)?;
    }
    *skb.header(0).ok_or(Malformed)? = hop.macs;
    if hop.interface == LOOPBACK || hop.kind == Hop::BY_ROUTE {
        cold_path();
        // The stack takes a packet for 127.0.0.1 only if it comes with a route.
        skb.redirect_by_route(hop.interface)
    } else if hop.kind == Hop::UNRESOLVED {
        cold_path();
        skb.redirect_to(hop.interface, hop.neighbour_family, &hop.neighbour)
    } else {
        skb.redirect(hop.interface)
    }
}

#[inline(never)]
fn set_ethertype(skb: Skb, packet: &Packet, family: Family) -> Step {
    // The kernel takes the header off again for a device that has none.
    if packet.l3 == 0 {
        skb.add_link_header(ETHERNET_LEN)?;
    }
    skb.header::<Ethernet>(0).ok_or(Malformed)?.ethertype = family.ethertype();
    Ok(())
}
