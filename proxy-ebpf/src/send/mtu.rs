//! A router's checks of TTL and length.

use proxy_common::{
    address::Family,
    flow::{Direction, Slot},
    next_hop::{Hop, HopId},
    reason::Reason,
};

use crate::{
    kernel::Skb,
    maps::{HOPS, LINKS, Lookup},
    packet::{Packet, builder::header_len, headers::Tcp},
};

const LONGEST_V4_PAYLOAD: u32 = 65_535 - 20;

/// Whether a packet that keeps its headers needs no [`check`].
#[inline(always)]
pub fn surely_fits(packet: &Packet, hop: &Hop) -> bool {
    packet.ttl > 1 && packet.len <= hop.mtu
}

/// For a packet that leaves in `family`. True if it must be cut into fragments.
#[inline(always)]
pub fn check(skb: Skb, packet: &Packet, family: Family, hop: &Hop) -> Result<bool, Reason> {
    if packet.ttl <= 1 {
        return Err(Reason::TtlExceeded);
    }
    let end = packet.offset + packet.transport_len();
    if packet.is(Packet::LATER) && family == Family::V4 && end > LONGEST_V4_PAYLOAD {
        return Err(Reason::Fragment);
    }
    let segment_size = skb.segment_size();
    let len = packet.segment_len(segment_size);
    let is_too_long = header_len(family, packet.is(Packet::FRAGMENT)) + len > hop.mtu;
    if is_too_long && (segment_size != 0 || !packet.is(Packet::DIVISIBLE)) {
        return Err(Reason::TooBig);
    }
    Ok(is_too_long)
}

/// The hop's MTU, as the packet's sender must see it.
#[inline(always)]
pub fn for_sender(packet: &Packet, family: Family, hop: &Hop) -> u32 {
    let header = header_len(family, packet.is(Packet::FRAGMENT));
    hop.mtu
        .wrapping_sub(header)
        .wrapping_add(packet.tuple.family.header_len())
}

/// The most payload that fits the links on both sides, so that neither peer depends on ICMP.
#[inline(never)]
pub fn max_mss(slot: &Slot) -> u32 {
    let fitting = |direction: Direction| {
        let id = slot.local.next_hop[direction.index()].id();
        let hop = if direction == Direction::REPLY && id == HopId::NONE {
            LINKS.lookup(&slot.local.client_interface)
        } else {
            HOPS.lookup(id.0.into())
        };
        let mut mtu = hop
            .map(|hop| hop.mtu)
            .filter(|mtu| *mtu != 0)
            .unwrap_or(u32::MAX);
        let tuple = &slot.flow.tuples[direction.opposite().index()];
        if tuple.zone != 0 {
            mtu = slot.flow.inner_mtu(mtu);
        }
        mtu.saturating_sub(tuple.family.header_len())
    };
    let payload = fitting(Direction::ORIGINAL).min(fitting(Direction::REPLY));
    payload.saturating_sub(size_of::<Tcp>() as u32)
}
