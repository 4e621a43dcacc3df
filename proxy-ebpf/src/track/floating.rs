//! A floating flow's packets may have passed another member, and may belong there.

use proxy_common::{
    flow::{Direction, Handle, Slot, State, tcp},
    reason::Step,
};

use crate::{
    kernel,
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
    if lease.has_outdated(&slot.flow, kernel::load(&slot.flow.state), packet.now) {
        return Err(lease.no_flow(packet.now));
    }
    if packet.is_tcp() && !packet.is(Packet::LATER) {
        catch_up(packet, slot, handle);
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
