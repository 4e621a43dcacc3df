//! What a packet says about its flow.

use core::hint::cold_path;

use proxy_common::{
    flow::{
        Direction, Ending, Flow, Handle, Notes, Phase, Slot, State,
        tcp::{self, SYN},
    },
    maps::{FrontendKey, Traffic},
    reason::{Reason, Step},
    time::Tick,
};

use super::reopen;
use crate::{
    host::connections as host,
    kernel::{self, Skb},
    maps,
    packet::{
        Packet,
        icmp::{Kind, Message},
    },
    table::{health, lifecycle, slots},
};

/// A closed flow still carries retransmissions, unless the proxy ended it.
#[inline(never)]
pub fn check_late(skb: Skb, packet: &Packet, state: State) -> Step {
    if kernel::is_own_connection(skb, &packet.tuple) && !host::is_remapped(&packet.tuple) {
        Err(Reason::NotOurs)
    } else if state.ending().is_imposed() {
        Err(Reason::FlowEnded)
    } else {
        Ok(())
    }
}

/// Counts a GSO packet as the packets that it stands for.
#[inline(always)]
pub fn count(
    skb: Skb,
    packet: &Packet,
    flow: &mut Flow,
    traffic: &mut Traffic,
    direction: Direction,
) {
    let packets = match skb.segment_size() {
        0 => 1,
        size => packet.segment.payload.div_ceil(size).max(1),
    };
    let bytes = u64::from(packet.segment.payload + packets * (packet.data - packet.l3));
    traffic.packets[direction.index()] += u64::from(packets);
    traffic.bytes[direction.index()] += bytes;
    flow.bytes[direction.index()] += bytes;
    if kernel::load(&flow.state).is_live() {
        flow.last_seen = packet.now;
    }
}

/// Moves the flow's state on.
#[inline(always)]
pub fn update(packet: &Packet, slot: &mut Slot, handle: &Handle) -> Step {
    if packet.is(Packet::LATER) {
        return Ok(());
    }
    let state = slots::state_of(&slot.flow, handle)?;
    if packet.is_tcp() {
        segment(packet, slot, handle, state)?;
    } else {
        datagram(slot, handle, state, packet.now);
    }
    if state.phase() == Phase::OPENING && state.has_any(State::LIMITED) {
        cold_path();
        return enforce_max_connections(packet, slot, handle);
    }
    Ok(())
}

#[inline(always)]
fn datagram(slot: &mut Slot, handle: &Handle, state: State, now: Tick) {
    slot.flow.last_payload = now;
    if state.phase() == Phase::OPENING && handle.direction == Direction::REPLY {
        cold_path();
        if slot.local.notes.has(Notes::BALANCED) {
            health::answered(slot, now);
        }
        lifecycle::advance(slot, handle.slot, state, state.in_phase(Phase::OPEN), now);
    }
}

#[inline(always)]
fn segment(packet: &Packet, slot: &mut Slot, handle: &Handle, state: State) -> Step {
    if packet.options.are_read != 0 && handle.direction == Direction::ORIGINAL {
        let adjust = &mut slot.flow.seq_adjust;
        adjust.last_stamp = packet.options.stamp.wrapping_add(adjust.offsets.stamp);
    }
    if tcp::is_steady(state, &packet.segment) {
        let flow = &mut slot.flow;
        tcp::track_steady(flow, handle.direction, &packet.segment, packet.now);
        return Ok(());
    }
    if packet.segment.has(SYN) && state.is_live() && state.has_any(State::ANSWERED) {
        cold_path();
        reopen::observe(packet, slot, handle)?;
    }
    // Both peers may close at once, on two CPUs. The loser looks again.
    if !step(packet, slot, handle) && !step(packet, slot, handle) {
        return Err(Reason::Contention);
    }
    Ok(())
}

/// False if another CPU changed the state first.
#[inline(never)]
fn step(packet: &Packet, slot: &mut Slot, handle: &Handle) -> bool {
    let state = kernel::load(&slot.flow.state);
    if !state.is_live() || state.generation() != handle.generation {
        return true;
    }
    let next = tcp::track(
        &mut slot.flow,
        state,
        handle.direction,
        &packet.segment,
        packet.now,
    );
    if next == state {
        return true;
    }
    if (next.0 ^ state.0) & State::ANSWERED != 0 && slot.local.notes.has(Notes::BALANCED) {
        health::answered(slot, packet.now);
    }
    lifecycle::advance(slot, handle.slot, state, next, packet.now)
}

/// Handshakes do not count against `maxConnections`, so a burst of them can overshoot it. Those
/// that do are ended before the target sees them complete.
#[inline(never)]
fn enforce_max_connections(packet: &Packet, slot: &mut Slot, handle: &Handle) -> Step {
    let flow = &slot.flow;
    let key = match handle.direction {
        Direction::ORIGINAL => packet.frontend(),
        _ => FrontendKey::of(flow.original()),
    };
    let (Some(frontend), Some(counters)) = (maps::frontend(key), maps::counters(flow.service))
    else {
        return Ok(());
    };
    let state = kernel::load(&flow.state);
    let is_over = state.phase() == Phase::OPEN
        && frontend.service == flow.service
        && frontend.refuses(kernel::load(&counters.established));
    if is_over && lifecycle::end(slot, handle.slot, state, Ending::CUT, packet.now) {
        return Err(Reason::MaxConnections);
    }
    Ok(())
}

/// Ends a flow that cannot be sent, if it has never carried a packet.
#[inline(never)]
pub fn end_unsent(slot: &mut Slot, number: u32, now: Tick) {
    let state = kernel::load(&slot.flow.state);
    if slot.flow.bytes[Direction::ORIGINAL.index()] == 0 {
        lifecycle::end(slot, number, state, Ending::UNREACHABLE, now);
    }
}

/// A client gives up on a target that it cannot reach at all. Once the target has answered, an
/// error ends nothing (RFC 5382, REQ-10).
#[inline(never)]
pub fn note_icmp_error(packet: &Packet, error: &Message, slot: &mut Slot, handle: &Handle) {
    let (flow, state) = (&slot.flow, kernel::load(&slot.flow.state));
    let syn = flow.tcp.acked[Direction::REPLY.index()]
        .wrapping_sub(1)
        .wrapping_add(flow.seq_adjust.offsets.seq);
    if handle.direction == Direction::REPLY
        && error.kind.is_unreachable()
        && state.phase() == Phase::OPENING
        && !state.has_any(State::ANSWERED)
        && (!packet.is_tcp() || u32::from_be(error.quoted.seq) == syn)
    {
        let ending = if error.kind == Kind::PORT_UNREACHABLE {
            Ending::REFUSED
        } else {
            Ending::UNREACHABLE
        };
        lifecycle::end(slot, handle.slot, state, ending, packet.now);
    }
}
