//! Finds a slot for a new flow: one never used, else the one closed longest ago. A Service that has
//! had its share gets one only if some flow can be dropped early.

use core::time::Duration;

use proxy_common::{
    flow::{Handle, Side},
    reason::Reason,
    room,
    state::{Phase, State},
    tables::{Listener, ServiceId},
    time::{Span, Tick},
};

use super::life;
use crate::{
    kernel::{self, Round},
    maps,
    work::{Step, Work},
};

/// Bounds the work that one packet can cause when the table is full.
const MAX_INSPECTED: u32 = 1024;
/// After a search in vain, new flows are refused without one for this long.
const REST: Span = Span::of(Duration::from_millis(30));
/// A prime above any capacity, so the hand meets each slot once, and leaves a run of taken ones.
const STRIDE: u64 = 2_654_435_761;
/// The closed slots that one packet may find still waiting for replies.
const MAX_WAITING: u32 = 64;

const NONE: u32 = u32::MAX;

/// How many more slots the listener's Service may take.
#[inline(never)]
pub fn left(listener: &Listener) -> u32 {
    let (Some(settings), Some(cursors), Some(tally)) = (
        maps::settings(),
        maps::cursors(),
        maps::tally(listener.service),
    ) else {
        return 0;
    };
    let live = kernel::load(&cursors.live).max(0).cast_unsigned();
    let is_shared = listener.shares & Listener::SHARES_TABLE != 0;
    room::slots_left(
        settings.capacity.saturating_sub(live),
        tally.all_live(),
        is_shared,
    )
}

/// Drops a flow early, or as many as it takes for the Service to get a slot.
#[inline(never)]
pub fn make_room(listener: &Listener, work: &mut Work) -> Step {
    let (Some(settings), Some(cursors)) = (maps::settings(), maps::cursors()) else {
        return Err(Reason::Kernel);
    };
    if work.now.since(cursors.searched_in_vain) < REST {
        return Err(Reason::TableFull);
    }
    work.search.found = 0;
    let rounds = settings.capacity.min(MAX_INSPECTED);
    kernel::repeat(rounds, (listener, &mut *work), inspect);
    if kernel::load(&work.search.found) == 0 {
        cursors.searched_in_vain = work.now;
        return Err(Reason::TableFull);
    }
    Ok(())
}

extern "C" fn inspect(_: u32, (listener, work): &mut (&Listener, &mut Work)) -> Round {
    let (Some(settings), Some(cursors)) = (maps::settings(), maps::cursors()) else {
        return Round::Done;
    };
    let turn = u64::from(kernel::add(&mut cursors.hand, 1));
    let slot = (turn * STRIDE % u64::from(settings.capacity.max(1))) as u32;
    if drop_early(slot, listener.service, work.now) && left(listener) != 0 {
        work.search.found = 1;
        Round::Done
    } else {
        Round::Again
    }
}

/// Ends the slot's flow if it may give way to a new one of `service`.
#[inline(always)]
pub fn drop_early(slot: u32, service: ServiceId, now: Tick) -> bool {
    let (Some(flow), Some(settings)) = (maps::flow(slot), maps::settings()) else {
        return false;
    };
    let state = kernel::load(&flow.state);
    (flow.early_drop(state, service, &settings.timeouts, now))
        .is_some_and(|ending| life::end(flow, slot, state, ending, now))
}

/// Claims a slot, and leaves its handle in `work`.
#[inline(always)]
pub fn claim(work: &mut Work) -> Step {
    let (Some(settings), Some(cursors)) = (maps::settings(), maps::cursors()) else {
        return Err(Reason::Kernel);
    };
    let mut slot = kernel::load(&cursors.fresh);
    if slot < settings.capacity {
        slot = kernel::add(&mut cursors.fresh, 1);
    }
    if slot >= settings.capacity {
        work.handle.slot = NONE;
        kernel::repeat(MAX_WAITING, &mut *work, take_closed);
        slot = kernel::load(&work.handle.slot);
        if slot == NONE {
            return Err(Reason::TableFull);
        }
    }
    work.handle = Handle {
        slot,
        generation: 0,
        side: Side::CLIENT,
    };
    take_over(&mut work.handle)
}

extern "C" fn take_closed(_: u32, work: &mut &mut Work) -> Round {
    let Ok(Some(slot)) = maps::CLOSED.pop() else {
        return Round::Done;
    };
    if maps::flow(slot).is_some_and(|flow| life::awaits_replies(flow, work.now)) {
        let _ = maps::CLOSED.push(slot, 0);
        return Round::Again;
    }
    work.handle.slot = slot;
    Round::Done
}

#[inline(always)]
fn take_over(handle: &mut Handle) -> Step {
    let flow = maps::flow(handle.slot).ok_or(Reason::Kernel)?;
    let first = kernel::load(&flow.state);
    handle.generation = first.generation();
    // Others can only clear a key's flag, so this loses a race at most twice.
    for _ in 0..3 {
        if !first.has_any(State::BOTH_KEYS) || life::release(flow, handle, State::BOTH_KEYS) {
            let state = kernel::load(&flow.state);
            kernel::swap(&mut flow.state, state, state.claimed());
            handle.generation = state.claimed().generation();
            return Ok(());
        }
    }
    let _ = maps::CLOSED.push(handle.slot, 0);
    Err(Reason::Contention)
}

/// Returns a claimed slot that got no flow.
#[inline(always)]
pub fn give_back(handle: &Handle) {
    if let Some(flow) = maps::flow(handle.slot) {
        let state = kernel::load(&flow.state);
        kernel::swap(&mut flow.state, state, state.in_phase(Phase::FREE));
        let _ = maps::CLOSED.push(handle.slot, 0);
    }
}
