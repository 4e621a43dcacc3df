//! A packet of a known flow: address it, note what it says about the flow, count it, send it.

mod direction;
pub mod errors;
pub mod express;
pub mod reopen;
mod reshape;
mod track;

use proxy_common::{
    address::Family,
    flow::{Flow, Side},
    next_hop::Hop,
    reason::Reason,
    state::{Ending, Phase, State},
};

use crate::{
    flow::life,
    guests,
    kernel::{self, Skb},
    maps,
    packet::{Packet, envelope::header_len, rewrite, send::send},
    work::{Step, Work},
};

const LONGEST_V4_PAYLOAD: u32 = 65_535 - 20;

#[inline(always)]
pub fn relay(skb: Skb, work: &mut Work) -> Step {
    let flow = maps::flow(work.handle.slot).ok_or(Reason::NotOurs)?;
    direction::follow_client(skb, flow, work)?;
    let state = address(flow, work)?;
    if state.phase() == Phase::CLOSED {
        straggler(skb, work, state)?;
    }
    if work.hop.interface == 0 {
        return Err(stranded(flow, work));
    }
    fits(skb, work)?;
    let is_reshaped = work.packet.is(Packet::FRAGMENT | Packet::EXTRAS)
        || work.translation.family != work.packet.key.family
        || work.split != 0;
    if is_reshaped {
        work.adder.check_header(skb, &work.packet)?;
    }
    count(skb, flow, work);
    track::track(skb, flow, work)?;

    if is_reshaped {
        return reshape::reshape(skb, work);
    }
    let (packet, to) = (&work.packet, &work.translation);
    let addresses = rewrite::network(skb, packet, to)?;
    rewrite::transport(skb, packet, to, addresses)?;
    send(skb, packet, to.family, &work.hop)
}

/// Fills in the translation and the hop, and returns the flow's state.
#[inline(always)]
fn address(flow: &mut Flow, work: &mut Work) -> Result<State, Reason> {
    work.service = flow.service;
    direction::address(flow, work)?;
    // Read after the addresses: an unchanged generation proves that they were this flow's.
    let state = kernel::load(&flow.state);
    if state.generation() != work.handle.generation {
        return Err(Reason::Contention);
    }
    Ok(state)
}

/// A closed flow still carries retransmissions, unless the proxy ended it.
#[inline(never)]
fn straggler(skb: Skb, work: &Work, state: State) -> Step {
    let (key, local) = (&work.packet.key, &work.packet.destination);
    if kernel::is_own_connection(skb, key, local) && !guests::is_moved(key) {
        Err(Reason::NotOurs)
    } else if state.ending().is_imposed() {
        Err(Reason::FlowEnded)
    } else {
        Ok(())
    }
}

/// Why a packet has no hop. A flow that IPsec forbids from its start is ended.
#[inline(never)]
fn stranded(flow: &mut Flow, work: &Work) -> Reason {
    if work.hop.kind != Hop::PROTECTED {
        return Reason::NoRoute;
    }
    let state = kernel::load(&flow.state);
    if flow.bytes[Side::CLIENT.index()] == 0 {
        life::end(flow, work.handle.slot, state, Ending::UNREACHABLE, work.now);
    }
    Reason::IpsecPolicy
}

/// The checks of a router, which a redirect skips.
#[inline(always)]
fn fits(skb: Skb, work: &mut Work) -> Step {
    let packet = &work.packet;
    if packet.ttl <= 1 {
        return Err(Reason::TtlExceeded);
    }
    if packet.is(Packet::LATER)
        && work.translation.family == Family::V4
        && packet.offset + packet.transport_len() > LONGEST_V4_PAYLOAD
    {
        return Err(Reason::Fragment);
    }
    let segment_size = skb.segment_size();
    let transport = if segment_size == 0 {
        packet.transport_len()
    } else {
        packet.data - packet.l4 + segment_size
    };
    let header = header_len(work.translation.family, packet.is(Packet::FRAGMENT));
    work.split = (header + transport > work.hop.mtu).into();
    if work.split != 0 && (segment_size != 0 || !packet.is(Packet::DIVISIBLE)) {
        work.message.mtu = work.hop.mtu - header + packet.key.family.header_len();
        return Err(Reason::TooBig);
    }
    Ok(())
}

/// Counts a GSO packet as the packets that it stands for.
#[inline(always)]
fn count(skb: Skb, flow: &mut Flow, work: &Work) {
    let (packet, side) = (&work.packet, work.handle.side.index());
    let packets = match skb.segment_size() {
        0 => 1,
        size => packet.segment.payload.div_ceil(size).max(1),
    };
    let bytes = u64::from(packet.segment.payload + packets * (packet.data - packet.l3));
    if let Some(traffic) = maps::traffic(work.service) {
        traffic.packets[side] += u64::from(packets);
        traffic.bytes[side] += bytes;
    }
    flow.bytes[side] += bytes;
    if flow.last_seen != work.now && kernel::load(&flow.state).is_live() {
        flow.last_seen = work.now;
    }
}
