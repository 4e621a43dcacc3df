//! A flow's changes of state, and the counters that follow them.

use proxy_common::{
    address::Protocol,
    flow::{Flow, Handle, LINGER, Side},
    next_hop::CachedHop,
    state::{Ending, Phase, State},
    time::Tick,
};

use super::{crowds, health, index, log};
use crate::{kernel, maps};

/// Moves a live flow from `old` to `new`, unless another CPU changed it first.
#[inline(always)]
pub fn advance(flow: &mut Flow, slot: u32, old: State, new: State, now: Tick) -> bool {
    if old.phase() == new.phase() {
        kernel::swap(&mut flow.state, old, new)
    } else {
        change_phase(flow, slot, old, new, now)
    }
}

#[inline(never)]
fn change_phase(flow: &mut Flow, slot: u32, old: State, new: State, now: Tick) -> bool {
    let (protocol, Some(tally)) = (flow.protocol, maps::tally(flow.service)) else {
        return false;
    };
    if !kernel::swap(&mut flow.state, old, new) {
        return false;
    }
    if (old.phase() == Phase::OPEN) != (new.phase() == Phase::OPEN) {
        let step = if new.phase() == Phase::OPEN {
            1
        } else {
            u64::MAX
        };
        kernel::add(&mut tally.established, step);
    }
    if new.phase() != Phase::CLOSED {
        if protocol == Protocol::TCP {
            health::prove(&flow.client);
        }
        return true;
    }
    flow.last_seen = now;
    log::record(flow, new);
    if let Some(cursors) = maps::cursors() {
        kernel::add(&mut cursors.live, -1);
        if cursors.has_crowds != 0 {
            crowds::note_closed(flow);
        }
    }
    kernel::add(&mut tally.ended[protocol.index()], 1);
    let ending = new.ending();
    if ending == Ending::REFUSED {
        kernel::add(&mut tally.refused, 1);
    } else if ending == Ending::UNREACHABLE {
        kernel::add(&mut tally.unreachable, 1);
    } else if ending == Ending::EXPIRED {
        kernel::add(&mut tally.expired[protocol.index()], 1);
        if protocol == Protocol::TCP && !old.has_any(State::ANSWERED) {
            kernel::add(&mut tally.timed_out, 1);
        }
    }
    // The queue has room for every slot.
    let _ = maps::CLOSED.push(slot, 0);
    true
}

/// Ends a flow that was seen in `state`.
#[inline(always)]
pub fn end(flow: &mut Flow, slot: u32, state: State, ending: Ending, now: Tick) -> bool {
    state.is_live() && change_phase(flow, slot, state, state.ended(ending), now)
}

/// Ends a TCP flow whose ends have vanished, and counts a new one with the same keys in its place.
#[inline(never)]
pub fn reopen(flow: &mut Flow, handle: &Handle, now: Tick) -> bool {
    let (old, Some(tally)) = (kernel::load(&flow.state), maps::tally(flow.service)) else {
        return false;
    };
    let is_same = old.is_live() && old.generation() == handle.generation;
    if !is_same || !kernel::swap(&mut flow.state, old, old.reopened()) {
        return false;
    }
    if old.phase() == Phase::OPEN {
        kernel::add(&mut tally.established, u64::MAX);
    }
    log::record(flow, old.ended(Ending::DISPLACED));
    (flow.created, flow.last_payload, flow.bytes) = (now, now, [0; 2]);
    kernel::add(&mut tally.opened[Protocol::TCP.index()], 1);
    kernel::add(&mut tally.ended[Protocol::TCP.index()], 1);
    log::record(flow, old.reopened());
    true
}

/// Whether a closed flow must keep its target's key, and so its slot, for a while yet.
#[inline(always)]
pub fn awaits_replies(flow: &Flow, now: Tick) -> bool {
    let state = kernel::load(&flow.state);
    maps::settings().is_some_and(|settings| flow.awaits_replies(state, &settings.timeouts, now))
}

/// Frees the key that led to `handle`, of a flow that is closed or may be taken for finished.
#[inline(never)]
pub fn retire(handle: &Handle, now: Tick) {
    let Some(flow) = maps::flow(handle.slot) else {
        return;
    };
    let state = kernel::load(&flow.state);
    if state.generation() == handle.generation {
        end(flow, handle.slot, state, Ending::FINISHED, now);
        release(flow, handle, State::key(handle.side));
    }
}

/// Takes these keys of a closed flow out of the index. False if another CPU got in the way.
#[inline(never)]
pub fn release(flow: &mut Flow, handle: &Handle, keys: u32) -> bool {
    let state = kernel::load(&flow.state);
    if state.generation() != handle.generation || state.is_live() {
        return false;
    }
    let held = State(state.0 & keys);
    if held.0 == 0 {
        return true;
    }
    let Some(path) = maps::path(flow.path) else {
        return false;
    };
    // Read first: with its flags cleared, the slot may be another flow's.
    let (client, target) = (flow.client_key(), flow.target_key(path));
    if !kernel::swap(&mut flow.state, state, state.without(keys)) {
        return false;
    }
    if held.has_any(State::key(Side::CLIENT)) {
        index::remove(
            &client,
            &Handle {
                side: Side::CLIENT,
                ..*handle
            },
        );
    }
    if held.has_any(State::key(Side::TARGET)) {
        index::remove(&target, &handle.of_target());
    }
    true
}

/// Ends the slot's flow if it has been silent for too long, or frees its keys if it is long closed.
#[inline(always)]
pub fn age(slot: u32, now: Tick) {
    let (Some(flow), Some(settings)) = (maps::flow(slot), maps::settings()) else {
        return;
    };
    let state = kernel::load(&flow.state);
    if state.is_live() {
        if flow.has_expired(state, &settings.timeouts, now) {
            end(flow, slot, state, Ending::EXPIRED, now);
        }
        // Before its generation can come round again.
        for hop in &mut flow.next_hop {
            if !hop.is_of(settings.routing.generation) {
                *hop = CachedHop::new(hop.id(), 0);
            }
        }
    } else if state.has_any(State::BOTH_KEYS) && now.since(flow.last_seen) > LINGER {
        let handle = Handle {
            slot,
            generation: state.generation(),
            side: Side::CLIENT,
        };
        release(flow, &handle, State::BOTH_KEYS);
    }
}
