//! Finds a slot for a new flow: one never used, else the one closed longest ago. A Service that has
//! had its quota gets one only if some flow can be dropped early.

use core::time::Duration;

use proxy_common::{
    floating::Lease,
    flow::{Flow, Handle, Phase, Slot, State},
    maps::{Frontend, ServiceId},
    quota,
    reason::{Reason, Step},
    time::{Span, Tick},
};

use super::{lease, lifecycle};
use crate::{
    kernel::{self, Round},
    maps::{self, CLOSED, FLOWS, Lookup},
};

/// Bounds the work that one packet can cause when the table is full.
const MAX_INSPECTED: u32 = 1024;
/// After a search in vain, new flows are refused without one for this long.
const BACKOFF: Span = Span::of(Duration::from_millis(30));
/// A prime above any capacity, so the cursor meets each slot once, and leaves a run of taken ones.
const STRIDE: u64 = 2_654_435_761;
/// The closed slots that one packet may find still holding their ports.
const MAX_WAITING: u32 = 64;
const NONE: u32 = u32::MAX;

/// How many more slots the frontend's Service may take.
#[inline(never)]
pub fn left(frontend: &Frontend) -> u32 {
    let (Some(settings), Some(globals), Some(counters)) = (
        maps::settings(),
        maps::globals(),
        maps::counters(frontend.service),
    ) else {
        return 0;
    };
    let live = kernel::load(&globals.live).max(0).cast_unsigned();
    let free = settings.capacity.saturating_sub(live);
    let is_shared = frontend.shares & Frontend::SHARES_TABLE != 0;
    quota::slots_left(free, counters.all_live(), is_shared)
}

/// Drops a flow early, or as many as it takes for the Service to get a slot.
#[inline(never)]
pub fn make_room(frontend: &Frontend, now: Tick) -> Step {
    let (Some(settings), Some(globals)) = (maps::settings(), maps::globals()) else {
        return Err(Reason::Kernel);
    };
    if now.since(globals.early_drop_failed) < BACKOFF {
        return Err(Reason::TableFull);
    }
    let rounds = settings.capacity.min(MAX_INSPECTED);
    let (.., has_room) = kernel::repeat(rounds, (frontend, now, 0), inspect);
    if has_room == 0 {
        globals.early_drop_failed = now;
        return Err(Reason::TableFull);
    }
    Ok(())
}

extern "C" fn inspect(_: u32, (frontend, now, has_room): &mut (&Frontend, Tick, u32)) -> Round {
    let (Some(settings), Some(globals)) = (maps::settings(), maps::globals()) else {
        return Round::Done;
    };
    let turn = u64::from(kernel::add(&mut globals.early_drop_cursor, 1));
    let number = (turn * STRIDE % u64::from(settings.capacity.max(1))) as u32;
    let is_dropped = |slot| drop_early(slot, number, frontend.service, *now);
    if FLOWS.lookup(number).is_some_and(is_dropped) && left(frontend) != 0 {
        *has_room = 1;
        Round::Done
    } else {
        Round::Again
    }
}

/// Ends the slot's flow if it may make room for a new one of `service`.
#[inline(always)]
pub fn drop_early(slot: &mut Slot, number: u32, service: ServiceId, now: Tick) -> bool {
    let (state, Some(settings)) = (kernel::load(&slot.flow.state), maps::settings()) else {
        return false;
    };
    if slot.flow.is_floating() && !lease::grants(Lease::OWNS, now) {
        return false;
    }
    let ending = slot
        .flow
        .early_drop(state, service, &settings.timeouts, now);
    ending.is_some_and(|ending| lifecycle::end(slot, number, state, ending, now))
}

/// Claims a slot, with its handle in `claimed`.
#[inline(always)]
pub fn claim(claimed: &mut Handle, now: Tick) -> Result<&'static mut Slot, Reason> {
    let (Some(settings), Some(globals)) = (maps::settings(), maps::globals()) else {
        return Err(Reason::Kernel);
    };
    let mut number = kernel::load(&globals.next_unused);
    if number < settings.capacity {
        number = kernel::add(&mut globals.next_unused, 1);
    }
    if number >= settings.capacity {
        (number, _) = kernel::repeat(MAX_WAITING, (NONE, now), pop_closed);
    }
    let slot = FLOWS.lookup(number).ok_or(Reason::TableFull)?;
    let first = kernel::load(&slot.flow.state);
    *claimed = Handle::of(number, first);
    // Others can only clear a tuple's flag, so this loses a race at most twice.
    for _ in 0..3 {
        let flow = &mut slot.flow;
        if !first.has_any(State::INDEXED) || lifecycle::unindex(flow, claimed, State::INDEXED) {
            let state = kernel::load(&flow.state);
            kernel::swap(&mut flow.state, state, state.claimed());
            claimed.generation = state.claimed().generation();
            return Ok(slot);
        }
    }
    let _ = CLOSED.push(number, 0);
    Err(Reason::Contention)
}

extern "C" fn pop_closed(_: u32, (popped, now): &mut (u32, Tick)) -> Round {
    let Ok(Some(number)) = CLOSED.pop() else {
        return Round::Done;
    };
    if (FLOWS.lookup(number)).is_some_and(|slot| lifecycle::holds_port(&slot.flow, *now)) {
        let _ = CLOSED.push(number, 0);
        return Round::Again;
    }
    *popped = number;
    Round::Done
}

/// Returns a claimed slot that got no flow.
#[inline(always)]
pub fn give_back(slot: &mut Slot, number: u32) {
    let state = kernel::load(&slot.flow.state);
    kernel::swap(&mut slot.flow.state, state, state.in_phase(Phase::FREE));
    let _ = CLOSED.push(number, 0);
}

/// Fails if the slot has passed to another flow. So it proves that all which was read from the
/// slot before it was this flow's.
#[inline(always)]
pub fn state_of(flow: &Flow, handle: &Handle) -> Result<State, Reason> {
    kernel::barrier();
    let state = kernel::load(&flow.state);
    if state.generation() != handle.generation {
        return Err(Reason::Contention);
    }
    Ok(state)
}
