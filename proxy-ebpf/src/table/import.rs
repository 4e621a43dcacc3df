//! Takes another member's flows into the table. None of this is logged or replicated again.

use proxy_common::{
    floating,
    flow::{Direction, Handle, Notes, Slot, Tuple},
    reason::{Reason, Step},
    time::Tick,
};

use super::{index, lifecycle, slots};
use crate::{
    kernel,
    maps::{FLOWS, Lookup},
};

/// Makes the table know what `copy` says. If another flow has one of its tuples, the copy wins
/// when it `overrides`, as the owner's do, or else by [`floating::displaces`].
#[inline(never)]
pub fn import(copy: &Slot, overrides: bool, now: Tick) -> Step {
    let new = &copy.flow;
    if let Some((slot, handle)) = index::find(new.original())
        && floating::is_same(new, &slot.flow, kernel::load(&slot.flow.state))
    {
        return update(slot, &handle, copy, now);
    }
    let is_wanted = new.state.is_live()
        && vacate(new.original(), copy, overrides, now)
        && vacate(new.reply(), copy, overrides, now);
    if is_wanted { insert(copy, now) } else { Ok(()) }
}

#[inline(never)]
fn update(slot: &mut Slot, handle: &Handle, copy: &Slot, now: Tick) -> Step {
    let old = kernel::load(&slot.flow.state);
    if !old.is_live() || old.generation() != handle.generation {
        return Ok(());
    }
    slot.local.notes.set(Notes::DOUBTED, false);
    let new = floating::merge(&mut slot.flow, old, &copy.flow, now);
    if !lifecycle::follow(slot, handle.slot, old, new, now) {
        return Err(Reason::Contention);
    }
    Ok(())
}

/// False if the flow that has the tuple is to keep it.
#[inline(never)]
fn vacate(tuple: &Tuple, copy: &Slot, overrides: bool, now: Tick) -> bool {
    let Some((slot, holder)) = index::find(tuple) else {
        return true;
    };
    let state = kernel::load(&slot.flow.state);
    if !overrides && !floating::displaces(&copy.flow, &slot.flow, state, now) {
        return false;
    }
    lifecycle::forget(slot, holder, now);
    true
}

#[inline(never)]
fn insert(copy: &Slot, now: Tick) -> Step {
    let mut handle = Handle::default();
    let slot = slots::claim(&mut handle, now)?;
    let (flow, new) = (&mut slot.flow, &copy.flow);
    (flow.service, flow.floating) = (new.service, new.floating);
    flow.tuples = new.tuples;
    flow.bytes = new.bytes;
    flow.tcp = new.tcp;
    flow.peer = new.peer;
    flow.seq_adjust = new.seq_adjust;
    (flow.created, flow.last_seen) = (new.created, new.last_seen);
    flow.last_payload = new.last_payload;
    slot.local = copy.local;
    let reply = handle.in_direction(Direction::REPLY);
    if claim(slot.flow.reply(), &reply) {
        if claim(slot.flow.original(), &handle) {
            lifecycle::start_copy(slot, new.state);
            return Ok(());
        }
        index::remove(slot.flow.reply(), &reply);
    }
    slots::give_back(slot, handle.slot);
    Err(Reason::Contention)
}

#[inline(never)]
fn claim(tuple: &Tuple, handle: &Handle) -> bool {
    index::insert(tuple, handle).is_ok()
}

/// Before a fresh copy of the owner's table. Each flow that is in it is cleared again.
#[inline(always)]
pub fn doubt(number: u32) {
    if let Some(slot) = FLOWS.lookup(number).filter(|slot| slot.flow.is_floating()) {
        slot.local.notes.set(Notes::DOUBTED, true);
    }
}

/// After that copy.
#[inline(always)]
pub fn forget_if_doubted(number: u32, now: Tick) {
    let Some(slot) = FLOWS.lookup(number) else {
        return;
    };
    let state = kernel::load(&slot.flow.state);
    kernel::barrier();
    if state.is_live() && slot.flow.is_floating() && slot.local.notes.has(Notes::DOUBTED) {
        lifecycle::forget(slot, Handle::of(number, state), now);
    }
}
