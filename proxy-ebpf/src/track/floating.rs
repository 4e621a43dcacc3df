//! A floating flow's packets may have passed another member, and may belong there.

use core::time::Duration;

use proxy_common::{
    floating::Lease,
    flow::{Direction, Handle, Phase, Slot, State, tcp},
    reason::Step,
    time::{Span, Tick},
};

use crate::{
    kernel, maps,
    packet::Packet,
    table::{changes, lease, lifecycle},
};

/// A shorter silence is not worth a look at the flow's timeout.
const PAUSE: Span = Span::of(Duration::from_millis(500));

/// Before the packet is counted, which hides when the last one came.
#[inline(never)]
pub fn check(packet: &Packet, slot: &mut Slot, handle: &Handle) -> Step {
    let (lease, now) = (lease::on_arrival(packet.now)?, packet.now);
    if lease.may_have_missed(&slot.flow, now) {
        check_port(slot, handle.slot, lease, now)?;
        if packet.is_tcp() && !packet.is(Packet::LATER) {
            catch_up(packet, slot, handle);
        }
    }
    if now.since(slot.flow.last_seen) > PAUSE {
        report_waking(slot, handle, now);
    }
    Ok(())
}

#[inline(always)]
pub fn check_icmp_error(slot: &mut Slot, number: u32, now: Tick) -> Step {
    check_port(slot, number, lease::on_arrival(now)?, now)
}

/// A crashed owner may have given the flow's port to another client, whose replies would come here.
#[inline(never)]
fn check_port(slot: &mut Slot, number: u32, lease: &Lease, now: Tick) -> Step {
    if lease.predates_crash(&slot.flow, now)
        && (kernel::load(&slot.flow.state).phase() == Phase::CLOSED
            || lifecycle::end_if_dropped_in_crash(slot, number, now))
    {
        return Err(lease.no_flow(now));
    }
    Ok(())
}

/// Ages are replicated only now and then. A packet after a long silence cannot wait for that, since
/// after a crash the standby would end the flow as one that may have been dropped early.
#[inline(never)]
fn report_waking(slot: &mut Slot, handle: &Handle, now: Tick) {
    let (flow, state) = (&slot.flow, kernel::load(&slot.flow.state));
    if state.is_live()
        && state.generation() == handle.generation
        && let Some(settings) = maps::settings()
        && now.since(flow.last_seen).0 > flow.early_timeout(state, &settings.timeouts).0 / 2
    {
        slot.flow.last_seen = now;
        changes::record(slot, handle.slot, state);
    }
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
