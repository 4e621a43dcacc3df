//! A flow's changes of state, and the counters that follow them.

use proxy_common::{
    address::Protocol,
    flow::{Direction, Ending, Flow, Handle, LINGER, Phase, Slot, State},
    next_hop::CachedHop,
    time::Tick,
};

use super::{health, index, log, port_bitmap};
use crate::{
    kernel,
    maps::{self, CLOSED, FLOWS, Lookup},
};

/// Makes a claimed slot's flow live, once both its tuples are in the index.
#[inline(always)]
pub fn start(slot: &mut Slot, flags: u32) {
    let flow = &mut slot.flow;
    if let (Some(counters), Some(globals)) = (maps::counters(flow.service), maps::globals()) {
        kernel::add(&mut counters.opened[flow.protocol().index()], 1);
        kernel::add(&mut globals.live, 1);
    }
    let claimed = kernel::load(&flow.state);
    let state = claimed
        .in_phase(Phase::OPENING)
        .with(flags | State::INDEXED);
    kernel::swap(&mut flow.state, claimed, state);
    log::record(flow, state);
}

/// Moves the live flow in slot `number` from `old` to `new`, unless another CPU changed it first.
#[inline(always)]
pub fn advance(slot: &mut Slot, number: u32, old: State, new: State, now: Tick) -> bool {
    if old.phase() == new.phase() {
        kernel::swap(&mut slot.flow.state, old, new)
    } else {
        change_phase(slot, number, old, new, now)
    }
}

/// Ends a flow that was seen in `state`.
#[inline(always)]
pub fn end(slot: &mut Slot, number: u32, state: State, ending: Ending, now: Tick) -> bool {
    state.is_live() && change_phase(slot, number, state, state.ended(ending), now)
}

#[inline(never)]
fn change_phase(slot: &mut Slot, number: u32, old: State, new: State, now: Tick) -> bool {
    let (protocol, Some(counters)) = (slot.flow.protocol(), maps::counters(slot.flow.service))
    else {
        return false;
    };
    if !kernel::swap(&mut slot.flow.state, old, new) {
        return false;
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
    log::record(&slot.flow, new);
    if let Some(globals) = maps::globals() {
        kernel::add(&mut globals.live, -1);
        if globals.has_port_bitmaps != 0 {
            port_bitmap::note_closed(slot);
        }
    }
    kernel::add(&mut counters.ended[protocol.index()], 1);
    let ending = new.ending();
    if ending == Ending::REFUSED {
        kernel::add(&mut counters.refused, 1);
    } else if ending == Ending::UNREACHABLE {
        kernel::add(&mut counters.unreachable, 1);
    } else if ending == Ending::EXPIRED {
        kernel::add(&mut counters.expired[protocol.index()], 1);
        if protocol == Protocol::TCP && !old.has_any(State::ANSWERED) {
            kernel::add(&mut counters.timed_out, 1);
        }
    }
    // The queue has room for every slot.
    let _ = CLOSED.push(number, 0);
    true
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
    kernel::add(&mut counters.opened[Protocol::TCP.index()], 1);
    kernel::add(&mut counters.ended[Protocol::TCP.index()], 1);
    log::record(flow, old.reopened());
    true
}

/// Whether a closed flow must keep its reply tuple, and so its slot, for a while yet.
#[inline(always)]
pub fn awaits_replies(flow: &Flow, now: Tick) -> bool {
    let state = kernel::load(&flow.state);
    maps::settings().is_some_and(|settings| flow.awaits_replies(state, &settings.timeouts, now))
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
        if slot.flow.has_expired(state, &settings.timeouts, now) {
            end(slot, number, state, Ending::EXPIRED, now);
        }
        // Before its generation can come round again.
        for hop in &mut slot.local.next_hop {
            if !hop.is_of(settings.routing.generation) {
                *hop = CachedHop::new(hop.id(), 0);
            }
        }
    } else if state.has_any(State::INDEXED) && now.since(slot.flow.last_seen) > LINGER {
        let handle = Handle {
            slot: number,
            generation: state.generation(),
            direction: Direction::ORIGINAL,
        };
        unindex(&mut slot.flow, &handle, State::INDEXED);
    }
}
