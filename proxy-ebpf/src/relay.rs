//! A packet of a known flow: address it, note what it says about the flow, count it, send it.

use proxy_common::{
    flow::{Flow, Side},
    reason::Reason,
    state::{Phase, State},
    tables::{Hop, LOOPBACK, Settings},
    tcp::{self, ACK, FIN, SYN},
};

use crate::{
    flow::life,
    kernel::{self, Skb},
    maps,
    packet::{rewrite::rewrite, send::send},
    work::{Step, Work},
};

/// No link has a smaller MTU, so up to this size the client's is not looked up.
const ALWAYS_FITS: u32 = 576;

#[inline(always)]
pub fn relay(skb: Skb, work: &mut Work) -> Step {
    let flow = maps::flow(work.handle.slot).ok_or(Reason::NotOurs)?;
    work.service = flow.service;
    if work.handle.side == Side::CLIENT {
        to_target(skb, flow, work)?;
    } else {
        to_client(skb, flow, work)?;
    }
    // Read after the addresses: an unchanged generation proves that they were this flow's.
    let state = kernel::load(&flow.state);
    if state.generation() != work.handle.generation {
        return Err(Reason::Contention);
    }
    if state.phase() == Phase::CLOSED {
        straggler(skb, work, state)?;
    }
    fits(skb, work)?;
    if work.packet.is_tcp() {
        segment(skb, flow, work)?;
    } else {
        datagram(flow, work, state);
    }
    count(skb, flow, work);
    rewrite(skb, &work.packet, &work.translation)?;
    send(skb, &work.packet, work.translation.family, &work.hop)
}

#[inline(always)]
fn to_target(skb: Skb, flow: &mut Flow, work: &mut Work) -> Step {
    let (Some(path), Some(settings)) = (maps::path(flow.path), maps::settings()) else {
        return Err(Reason::Kernel);
    };
    let (interface, macs) = (skb.interface(), &work.packet.return_macs);
    if interface != flow.client_interface || *macs != flow.client_macs {
        if interface == LOOPBACK || flow.client_interface == LOOPBACK {
            return Err(Reason::NotOurs);
        }
        (flow.client_interface, flow.client_macs) = (interface, *macs);
    }
    let to = &mut work.translation;
    (to.source, to.source_port) = (path.source, flow.source_port);
    (to.destination, to.destination_port) = (path.target, flow.target_port);
    (to.seq_shift, to.ack_shift, to.family) = (flow.tcp.seq_shift, 0, path.family);
    work.hop = path.hop;
    if work.hop.kind == Hop::CACHED && work.now.since(settings.heartbeat) > Settings::LEASE {
        work.hop.kind = Hop::UNRESOLVED;
    }
    Ok(())
}

#[inline(always)]
fn to_client(skb: Skb, flow: &Flow, work: &mut Work) -> Step {
    let to = &mut work.translation;
    (to.source, to.source_port) = (flow.local, flow.listen_port);
    (to.destination, to.destination_port) = (flow.client, flow.client_port);
    (to.seq_shift, to.ack_shift, to.family) = (0, flow.tcp.seq_shift.wrapping_neg(), flow.family);
    let hop = &mut work.hop;
    (hop.interface, hop.macs, hop.kind) = (flow.client_interface, flow.client_macs, Hop::DIRECT);
    hop.mtu = if skb.len() > ALWAYS_FITS {
        maps::mtu(hop.interface).unwrap_or(u32::MAX)
    } else {
        ALWAYS_FITS
    };
    Ok(())
}

/// A closed flow still carries retransmissions, unless the proxy ended it.
#[inline(never)]
fn straggler(skb: Skb, work: &Work, state: State) -> Step {
    if kernel::is_own_connection(skb, &work.packet.key, &work.packet.destination) {
        Err(Reason::NotOurs)
    } else if state.ending().is_imposed() {
        Err(Reason::FlowEnded)
    } else {
        Ok(())
    }
}

/// The checks of a router, which a redirect skips.
#[inline(always)]
fn fits(skb: Skb, work: &Work) -> Step {
    let packet = &work.packet;
    let on_wire = match skb.segment_size() {
        0 => packet.len,
        size => packet.data - packet.l3 + size,
    };
    if packet.is_fragment != 0 {
        Err(Reason::Fragment)
    } else if work.hop.interface == 0 {
        Err(Reason::NoRoute)
    } else if packet.ttl <= 1 {
        Err(Reason::TtlExceeded)
    } else if on_wire > work.hop.mtu {
        Err(Reason::TooBig)
    } else {
        Ok(())
    }
}

#[inline(always)]
fn datagram(flow: &mut Flow, work: &Work, state: State) {
    flow.last_payload = work.now;
    if state.phase() == Phase::OPENING && work.handle.side == Side::TARGET {
        life::advance(
            flow,
            work.handle.slot,
            state,
            state.in_phase(Phase::OPEN),
            work.now,
        );
    }
}

#[inline(always)]
fn segment(skb: Skb, flow: &mut Flow, work: &mut Work) -> Step {
    let state = kernel::load(&flow.state);
    if work.packet.segment.has(SYN | FIN) || state.has_any(State::SHIFTED | State::ANY_FIN) {
        options(skb, flow, work)?;
    }
    let segment = &mut work.packet.segment;
    segment.ack = segment.ack.wrapping_add(work.translation.ack_shift);
    // Both peers may close at once, on two CPUs. The loser looks again.
    if !track(flow, work) && !track(flow, work) {
        return Err(Reason::Contention);
    }
    Ok(())
}

#[inline(never)]
fn track(flow: &mut Flow, work: &Work) -> bool {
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
    next == state || life::advance(flow, work.handle.slot, state, next, work.now)
}

#[inline(never)]
fn options(skb: Skb, flow: &mut Flow, work: &mut Work) -> Step {
    let (options, tcp) = (&mut work.options, &mut flow.tcp);
    options.read(skb, &work.packet)?;
    work.packet.segment.scale = options.window_scale;
    if work.handle.side == Side::CLIENT {
        options.shift_stamp(tcp.stamp_shift);
        tcp.last_stamp = options.stamp();
    } else if work.packet.segment.has(ACK) {
        options.shift_echoes(tcp.stamp_shift.wrapping_neg(), tcp.seq_shift.wrapping_neg());
    }
    options.write(skb, &work.packet)
}

/// Counts a GSO packet as the packets that it stands for.
#[inline(always)]
fn count(skb: Skb, flow: &mut Flow, work: &Work) {
    let (packet, side) = (&work.packet, work.handle.side.index());
    let packets = match skb.segment_size() {
        0 => 1,
        size => packet.segment.payload.div_ceil(size).max(1),
    };
    let bytes = u64::from(packet.len + (packets - 1) * (packet.data - packet.l3));
    if let Some(traffic) = maps::traffic(work.service) {
        traffic.packets[side] += u64::from(packets);
        traffic.bytes[side] += bytes;
    }
    flow.bytes[side] += bytes;
    if flow.last_seen != work.now && kernel::load(&flow.state).is_live() {
        flow.last_seen = work.now;
    }
}
