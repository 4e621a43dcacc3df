//! What a packet says about its flow.

use proxy_common::{
    address::Family,
    checksum::Sum,
    flow::{Flow, Side},
    reason::Reason,
    state::{Ending, Phase, State},
    tcp::{self, ACK, FIN, SYN, Segment, Tracker},
};

use super::reopen;
use crate::{
    flow::{health, life},
    kernel::{self, Skb},
    maps, next_hop,
    packet::{
        Packet,
        rewrite::shift,
        usual::{self, Stamps},
    },
    work::{Step, Work},
};

#[inline(always)]
pub fn track(skb: Skb, flow: &mut Flow, work: &mut Work) -> Step {
    let state = kernel::load(&flow.state);
    work.translation.edits = 0;
    if work.packet.is(Packet::LATER) {
        return Ok(());
    } else if work.packet.is_tcp() {
        segment(skb, flow, work, state)?;
    } else {
        datagram(flow, work, state);
    }
    if state.phase() == Phase::OPENING && state.has_any(State::LIMITED) {
        return keep_limit(flow, work);
    }
    Ok(())
}

#[inline(always)]
pub fn datagram(flow: &mut Flow, work: &Work, state: State) {
    flow.last_payload = work.now;
    if state.phase() == Phase::OPENING && work.handle.side == Side::TARGET {
        if flow.is_balanced != 0 {
            health::answered(flow, work.now);
        }
        life::advance(
            flow,
            work.handle.slot,
            state,
            state.in_phase(Phase::OPEN),
            work.now,
        );
    }
}

/// Whether a segment's timestamps must be shifted, or kept for the port's next flow.
#[inline(always)]
pub fn needs_options(segment: &Segment, state: State) -> bool {
    segment.has(SYN | FIN) || state.has_any(State::SHIFTED | State::ANY_FIN)
}

#[inline(always)]
fn segment(skb: Skb, flow: &mut Flow, work: &mut Work, state: State) -> Step {
    if needs_options(&work.packet.segment, state) {
        // A packet to be split may get a whole new checksum, which must not then be patched.
        if work.split != 0 || !usual_options(skb, flow, work) {
            options(skb, flow, work)?;
        }
    }
    let segment = &mut work.packet.segment;
    segment.ack = segment.ack.wrapping_add(work.translation.ack_shift);
    if segment.has(SYN) && state.is_live() && state.has_any(State::ANSWERED) {
        reopen::observe(flow, work)?;
    }
    follow(flow, work)
}

/// Moves the flow on by the segment in `work`, whose numbers must be the client's.
#[inline(always)]
pub fn follow(flow: &mut Flow, work: &Work) -> Step {
    // Both peers may close at once, on two CPUs. The loser looks again.
    if !step(flow, work) && !step_again(flow, work) {
        return Err(Reason::Contention);
    }
    Ok(())
}

#[inline(never)]
fn step_again(flow: &mut Flow, work: &Work) -> bool {
    step(flow, work)
}

#[inline(always)]
fn step(flow: &mut Flow, work: &Work) -> bool {
    let state = kernel::load(&flow.state);
    if !state.is_live() || state.generation() != work.handle.generation {
        return true;
    }
    let next = tcp::track(
        flow,
        state,
        work.handle.side,
        &work.packet.segment,
        work.now,
    );
    if next == state {
        return true;
    }
    if (next.0 ^ state.0) & State::ANSWERED != 0 && flow.is_balanced != 0 {
        health::answered(flow, work.now);
    }
    life::advance(flow, work.handle.slot, state, next, work.now)
}

/// As [`options`], with no call into the kernel. False if they are not the usual ones.
#[inline(always)]
fn usual_options(skb: Skb, flow: &mut Flow, work: &mut Work) -> bool {
    let (stamps, edits) = if work.packet.segment.has(SYN) {
        let (Some(largest), Some(syn)) =
            (largest_segment(flow, work), usual::syn(skb, &work.packet))
        else {
            return false;
        };
        work.packet.segment.scale = syn.scale;
        let edits = syn.clamp(largest);
        (&mut syn.stamps, edits)
    } else if let Some(stamps) = usual::stamps(skb, &work.packet) {
        (stamps, Sum::ZERO)
    } else {
        return false;
    };
    work.translation.edits = shift_stamps(stamps, &mut flow.tcp, work.handle.side, edits).word();
    true
}

/// Adds the change to `edits`.
#[inline(always)]
pub fn shift_stamps(stamps: &mut Stamps, tcp: &mut Tracker, from: Side, edits: Sum) -> Sum {
    if from != Side::CLIENT {
        return shift(&mut stamps.echoed, tcp.stamp_shift.wrapping_neg(), edits);
    }
    let edits = shift(&mut stamps.own, tcp.stamp_shift, edits);
    tcp.last_stamp = u32::from_be(stamps.own);
    edits
}

#[inline(never)]
fn options(skb: Skb, flow: &mut Flow, work: &mut Work) -> Step {
    work.options.read(skb, &work.packet)?;
    if work.packet.segment.has(SYN) {
        work.packet.segment.scale = work.options.window_scale;
        let largest = largest_segment(flow, work).ok_or(Reason::Kernel)?;
        work.options.clamp_segment_size(largest);
    }
    let (options, tcp) = (&mut work.options, &mut flow.tcp);
    if work.handle.side == Side::CLIENT {
        options.shift_stamp(tcp.stamp_shift);
        tcp.last_stamp = options.stamp();
    } else if work.packet.segment.has(ACK) {
        options.shift_echoes(tcp.stamp_shift.wrapping_neg(), tcp.seq_shift.wrapping_neg());
    }
    options.write(skb, &work.packet)
}

/// The most payload that fits the links on both sides, so that neither peer depends on ICMP.
#[inline(always)]
pub fn largest_segment(flow: &Flow, work: &mut Work) -> Option<u32> {
    let path = maps::path(flow.path)?;
    let mut room = |to, family: Family| {
        let mtu = next_hop::mtu(flow, to, work);
        mtu.checked_sub(family.header_len()).unwrap_or(u32::MAX)
    };
    let (to_client, to_target) = (
        room(Side::CLIENT, flow.family),
        room(Side::TARGET, path.family),
    );
    Some(to_client.min(to_target).saturating_sub(20))
}

/// Handshakes do not count against `maxConnections`, so a burst of them can overshoot it. Those
/// that do are ended before the target sees them complete.
#[inline(never)]
fn keep_limit(flow: &mut Flow, work: &Work) -> Step {
    let key = flow.listen_key();
    let (Some(listener), Some(tally)) = (maps::listener(&key), maps::tally(flow.service)) else {
        return Ok(());
    };
    let state = kernel::load(&flow.state);
    let is_over =
        listener.service == flow.service && listener.refuses(kernel::load(&tally.established));
    if state.phase() == Phase::OPEN
        && is_over
        && life::end(flow, work.handle.slot, state, Ending::CUT, work.now)
    {
        return Err(Reason::MaxConnections);
    }
    Ok(())
}
