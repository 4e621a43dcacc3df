//! A floating flow's packets may have passed another member, and may belong there.

use proxy_common::{
    floating::Lease,
    flow::{Direction, Flow, Handle, Phase, Slot, State, tcp},
    reason::{Reason, Step},
    time::Tick,
};

use crate::{
    kernel, maps,
    packet::Packet,
    table::{lease, lifecycle},
};

/// Before the packet is counted, which hides when the last one came.
#[inline(never)]
pub fn check(packet: &Packet, slot: &mut Slot, handle: &Handle) -> Step {
    let lease = lease::on_arrival(packet.now)?;
    if !lease.may_have_missed(&slot.flow, packet.now) {
        return Ok(());
    }
    if lease.predates_crash(&slot.flow, packet.now) {
        check_port(&slot.flow, handle.direction, lease, packet.now)?;
    }
    if packet.is_tcp() && !packet.is(Packet::LATER) {
        catch_up(packet, slot, handle);
    }
    Ok(())
}

/// The crashed owner may have given the flow's port to another client, whose replies would come here.
/// A flow that it could have dropped early for that gets none until its own client has sent again.
#[inline(never)]
fn check_port(flow: &Flow, direction: Direction, lease: &Lease, now: Tick) -> Step {
    let timeouts = &maps::settings().ok_or(Reason::Kernel)?.timeouts;
    let state = kernel::load(&flow.state);
    if state.phase() == Phase::CLOSED {
        return Err(lease.no_flow(now));
    }
    let dropped = flow.early_drop(state, flow.service, timeouts, lease.took_over_at);
    if direction == Direction::REPLY && dropped.is_some() {
        return Err(Reason::Moving);
    }
    Ok(())
}

#[inline(never)]
fn catch_up(packet: &Packet, slot: &mut Slot, handle: &Handle) {
    let state = kernel::load(&slot.flow.state);
    if !state.is_live() || state.generation() != handle.generation {
        return;
    }
    // A client acknowledges only once it has had the SYN-ACK.
    let is_answered = state.has_any(State::ANSWERED)
        || (handle.direction == Direction::ORIGINAL
            && packet.segment.flags & (tcp::SYN | tcp::ACK | tcp::RST) == tcp::ACK
            && lifecycle::follow(
                slot,
                handle.slot,
                state,
                state.with(State::ANSWERED),
                packet.now,
            ));
    if is_answered {
        tcp::relearn(&mut slot.flow, handle.direction, &packet.segment);
    }
}
