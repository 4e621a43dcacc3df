//! A flow's changes of state, and the counters that follow them.

use proxy_common::{
    address::Protocol,
    floating::Lease,
    flow::{Direction, Ending, Flow, Handle, LINGER, Phase, Slot, State},
    maps::{Counters, Timeouts},
    next_hop::CachedHop,
    time::Tick,
};

use super::{changes, health, index, log, port_bitmap};
use crate::{
    kernel,
    maps::{self, CLOSED, FLOWS, Lookup},
};

/// Makes the flow in the claimed slot `number` live, once both its tuples are in the index.
#[inline(always)]
pub fn start(slot: &mut Slot, number: u32, flags: u32) {
    if let Some(counters) = count_in(&slot.flow) {
        kernel::add(&mut counters.opened[slot.flow.protocol().index()], 1);
    }
    let state = publish(&mut slot.flow, State(flags).in_phase(Phase::OPENING));
    log::record(&slot.flow, state);
    changes::record(slot, number, state);
}

/// Likewise, for a flow that is in `state` on another member.
#[inline(always)]
pub fn start_copy(slot: &mut Slot, state: State) {
    if let Some(counters) = count_in(&slot.flow) {
        kernel::add(&mut counters.imported[slot.flow.protocol().index()], 1);
        kernel::add(
            &mut counters.established,
            (state.phase() == Phase::OPEN).into(),
        );
    }
    publish(&mut slot.flow, state);
}

/// Gives a new connection the number by which the members tell it from the last one with its tuples.
#[inline(always)]
pub fn make_floating(flow: &mut Flow) {
    flow.floating = kernel::random() as u16 | 1;
}

/// Counts a flow as live, and gives its Service's counters.
#[inline(always)]
fn count_in(flow: &Flow) -> Option<&'static mut Counters> {
    let (counters, globals) = (maps::counters(flow.service)?, maps::globals()?);
    kernel::add(&mut globals.live, 1);
    if flow.is_floating() {
        kernel::add(&mut counters.floating[flow.protocol().index()], 1);
        kernel::add(&mut globals.floating, 1);
    }
    Some(counters)
}

#[inline(always)]
fn publish(flow: &mut Flow, first: State) -> State {
    let claimed = kernel::load(&flow.state);
    let state = (claimed.in_phase(Phase::FREE)).with(first.0 & 0xffff | State::INDEXED);
    kernel::swap(&mut flow.state, claimed, state);
    state
}

/// Moves the live flow in slot `number` from `old` to `new`, unless another CPU changed it first.
#[inline(always)]
pub fn advance(slot: &mut Slot, number: u32, old: State, new: State, now: Tick) -> bool {
    if old.phase() != new.phase() {
        return change_phase::<true>(slot, number, old, new, now);
    }
    let is_swapped = kernel::swap(&mut slot.flow.state, old, new);
    if is_swapped {
        changes::record(slot, number, new);
    }
    is_swapped
}

/// As [`advance`], for what happened on another member, which has logged and replicated it.
#[inline(always)]
pub fn follow(slot: &mut Slot, number: u32, old: State, new: State, now: Tick) -> bool {
    if old.phase() == new.phase() {
        kernel::swap(&mut slot.flow.state, old, new)
    } else {
        change_phase::<false>(slot, number, old, new, now)
    }
}

/// Ends a flow that was seen in `state`.
#[inline(always)]
pub fn end(slot: &mut Slot, number: u32, state: State, ending: Ending, now: Tick) -> bool {
    state.is_live() && change_phase::<true>(slot, number, state, state.ended(ending), now)
}

/// Ends a floating flow whose port a crashed owner may have given to another. True if it is one.
#[inline(always)]
pub fn end_if_dropped_in_crash(slot: &mut Slot, number: u32, now: Tick) -> bool {
    let state = kernel::load(&slot.flow.state);
    if slot.flow.is_floating()
        && let (Some(lease), Some(settings)) = (maps::lease(), maps::settings())
        && let Some(ending) = lease.dropped_in_crash(&slot.flow, state, &settings.timeouts, now)
    {
        end(slot, number, state, ending, now);
        return true;
    }
    false
}

/// Drops this member's copy of a flow, and tells nobody.
#[inline(never)]
pub fn forget(slot: &mut Slot, handle: Handle, now: Tick) {
    let state = kernel::load(&slot.flow.state);
    if state.is_live() && state.generation() == handle.generation {
        change_phase::<false>(slot, handle.slot, state, state.ended(Ending::FINISHED), now);
    }
    unindex(&mut slot.flow, &handle, State::INDEXED);
}

/// `IS_NEWS` is false for a change that did not begin on this member.
#[inline(never)]
fn change_phase<const IS_NEWS: bool>(
    slot: &mut Slot,
    number: u32,
    old: State,
    new: State,
    now: Tick,
) -> bool {
    let (protocol, Some(counters)) = (slot.flow.protocol(), maps::counters(slot.flow.service))
    else {
        return false;
    };
    if !kernel::swap(&mut slot.flow.state, old, new) {
        return false;
    }
    if IS_NEWS {
        changes::record(slot, number, new);
    }
    if new.phase() == Phase::OPEN {
        kernel::add(&mut counters.established, 1);
        if protocol == Protocol::TCP {
            health::assure(&slot.flow.original().source);
        }
        return true;
    }
    if old.phase() == Phase::OPEN {
        kernel::add(&mut counters.established, u64::MAX);
    }
    slot.flow.last_seen = now;
    if let Some(globals) = maps::globals() {
        kernel::add(&mut globals.live, -1);
        if slot.flow.is_floating() {
            kernel::add(&mut globals.floating, -1);
            kernel::add(&mut counters.floating[protocol.index()], u64::MAX);
        }
        if globals.has_port_bitmaps != 0 {
            port_bitmap::note_closed(slot);
        }
    }
    kernel::add(&mut counters.ended[protocol.index()], 1);
    if IS_NEWS {
        log::record(&slot.flow, new);
        count_failure(counters, protocol, new);
    }
    // The queue has room for every slot.
    let _ = CLOSED.push(number, 0);
    true
}

#[inline(always)]
fn count_failure(counters: &mut Counters, protocol: Protocol, closed: State) {
    let ending = closed.ending();
    if ending == Ending::REFUSED {
        kernel::add(&mut counters.refused, 1);
    } else if ending == Ending::UNREACHABLE {
        kernel::add(&mut counters.unreachable, 1);
    } else if ending == Ending::EXPIRED {
        kernel::add(&mut counters.expired[protocol.index()], 1);
        if protocol == Protocol::TCP && !closed.has_any(State::ANSWERED) {
            kernel::add(&mut counters.timed_out, 1);
        }
    }
}

/// Ends a TCP flow whose ends have vanished, and counts a new one with the same tuples in its place.
#[inline(never)]
pub fn reopen(flow: &mut Flow, handle: &Handle, now: Tick) -> bool {
    let (old, Some(counters)) = (kernel::load(&flow.state), maps::counters(flow.service)) else {
        return false;
    };
    let is_same = old.is_live() && old.generation() == handle.generation;
    if !is_same || !kernel::swap(&mut flow.state, old, old.reopened()) {
        return false;
    }
    if old.phase() == Phase::OPEN {
        kernel::add(&mut counters.established, u64::MAX);
    }
    log::record(flow, old.ended(Ending::DISPLACED));
    (flow.created, flow.last_payload, flow.bytes) = (now, now, [0; 2]);
    if flow.is_floating() {
        make_floating(flow);
    }
    kernel::add(&mut counters.opened[Protocol::TCP.index()], 1);
    kernel::add(&mut counters.ended[Protocol::TCP.index()], 1);
    log::record(flow, old.reopened());
    true
}

/// Whether a closed flow must keep its reply tuple, and so its slot, for a while yet.
#[inline(always)]
pub fn holds_port(flow: &Flow, now: Tick) -> bool {
    let state = kernel::load(&flow.state);
    maps::settings().is_some_and(|settings| flow.awaits_replies(state, &settings.timeouts, now))
        || (flow.is_floating()
            && maps::lease().is_some_and(|lease| lease.holds_port(flow, state, now)))
}

/// Takes the tuples with these `flags` of a closed flow out of the index. False if another CPU got
/// in the way.
#[inline(never)]
pub fn unindex(flow: &mut Flow, handle: &Handle, flags: u32) -> bool {
    let state = kernel::load(&flow.state);
    if state.generation() != handle.generation || state.is_live() {
        return false;
    }
    let held = State(state.0 & flags);
    if held.0 == 0 {
        return true;
    }
    // Read first: with its flags cleared, the slot may be another flow's.
    let tuples = flow.tuples;
    if !kernel::swap(&mut flow.state, state, state.without(flags)) {
        return false;
    }
    if held.has_any(State::indexed(Direction::ORIGINAL)) {
        index::remove(&tuples[0], &handle.in_direction(Direction::ORIGINAL));
    }
    if held.has_any(State::indexed(Direction::REPLY)) {
        index::remove(&tuples[1], &handle.in_direction(Direction::REPLY));
    }
    true
}

/// Ends the slot's flow if it has been silent for too long, or frees its tuples if it is long closed.
#[inline(always)]
pub fn collect_garbage(number: u32, now: Tick) {
    let (Some(slot), Some(settings)) = (FLOWS.lookup(number), maps::settings()) else {
        return;
    };
    let state = kernel::load(&slot.flow.state);
    if state.is_live() {
        expire(slot, number, state, &settings.timeouts, now);
        // Before its generation can come round again.
        for hop in &mut slot.local.next_hop {
            if !hop.is_of(settings.routing.generation) {
                *hop = CachedHop::new(hop.id(), 0);
            }
        }
    } else if state.has_any(State::INDEXED) && now.since(slot.flow.last_seen) > LINGER {
        unindex(&mut slot.flow, &Handle::of(number, state), State::INDEXED);
    }
}

/// Only the owner ends a floating flow. Any other member merely drops its copy.
#[inline(always)]
fn expire(slot: &mut Slot, number: u32, state: State, timeouts: &Timeouts, now: Tick) {
    if end_if_dropped_in_crash(slot, number, now) || !slot.flow.has_expired(state, timeouts, now) {
        return;
    }
    let flow = &slot.flow;
    match maps::lease().filter(|_| flow.is_floating()) {
        Some(lease) if !lease.has_expired(flow, flow.timeout(state, timeouts), now) => {}
        Some(lease) if !lease.grants(Lease::OWNS, now) => {
            forget(slot, Handle::of(number, state), now);
        }
        _ => _ = end(slot, number, state, Ending::EXPIRED, now),
    }
}
