//! The changes of floating flows, which the gateway sends on to the other members.

use proxy_common::{
    floating::Change,
    flow::{Slot, State},
};

use crate::{kernel, maps};

/// Notes the flow in slot `number`, which has just come to be in `state`.
#[inline(always)]
pub fn record(slot: &Slot, number: u32, state: State) {
    if slot.flow.is_floating() {
        write(slot, number, state);
    }
}

/// With no room it counts the loss, and the gateway then copies the whole table again.
#[inline(never)]
fn write(slot: &Slot, number: u32, state: State) {
    if let Some(mut entry) = maps::CHANGES.reserve::<Change>(0) {
        let change = entry.write(Change {
            flow: slot.flow,
            slot: number,
            backend: slot.local.backend,
            zero: 0,
        });
        change.flow.state = state;
        // This wakes the gateway only if it has read all the others.
        entry.submit(0);
    } else if let Some(globals) = maps::globals() {
        kernel::add(&mut globals.lost_changes, 1);
    }
}
