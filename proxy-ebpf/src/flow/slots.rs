//! Finds a slot for a new flow: one never used, else the one closed longest ago, else one whose
//! flow has expired or never got through its handshake.

use proxy_common::{
    flow::{Handle, Side},
    reason::Reason,
    state::{Ending, Phase, State},
    time::Tick,
};

use super::life;
use crate::{
    kernel::{self, Round},
    maps,
    work::{Step, Work},
};

/// Bounds the work that one packet can cause when the table is full.
const MAX_INSPECTED: u32 = 4096;
/// A prime above any capacity, so the hand meets each slot once, and leaves a run of taken ones.
const STRIDE: u64 = 2_654_435_761;

const NONE: u32 = u32::MAX;

#[inline(always)]
fn pop() -> u32 {
    maps::CLOSED.pop().ok().flatten().unwrap_or(NONE)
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
        work.handle.slot = pop();
        if work.handle.slot == NONE {
            kernel::repeat(settings.capacity.min(MAX_INSPECTED), &mut *work, displace);
        }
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

/// The hand goes round the table, so a new flow has a full turn to finish its handshake.
extern "C" fn displace(_: u32, work: &mut &mut Work) -> Round {
    let (Some(settings), Some(cursors)) = (maps::settings(), maps::cursors()) else {
        return Round::Done;
    };
    let turn = u64::from(kernel::add(&mut cursors.hand, 1));
    let slot = (turn * STRIDE % u64::from(settings.capacity.max(1))) as u32;
    if gives_way(slot, work.now) {
        // Another CPU may take the slot from the queue first, and then the search goes on.
        work.handle.slot = pop();
    }
    if work.handle.slot == NONE {
        Round::Again
    } else {
        Round::Done
    }
}

/// Ends the slot's flow if it has expired or is still opening.
#[inline(always)]
pub fn gives_way(slot: u32, now: Tick) -> bool {
    let (Some(flow), Some(settings)) = (maps::flow(slot), maps::settings()) else {
        return false;
    };
    let state = kernel::load(&flow.state);
    let ending = if flow.has_expired(state, &settings.timeouts, now) {
        Ending::EXPIRED
    } else if state.phase() == Phase::OPENING {
        Ending::DISPLACED
    } else {
        return false;
    };
    life::end(flow, slot, state, ending, now)
}
