//! The flow log.

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use proxy_common::{
    flow::{Event, Flow, State},
    maps::Settings,
};

use crate::{kernel, maps};

/// Notes a flow that has just opened or closed. With no room it counts the loss, and never waits.
#[inline(always)]
pub fn record(flow: &Flow, state: State) {
    if maps::settings().is_some_and(|settings| settings.has(Settings::FLOW_LOG)) {
        write(flow, state);
    }
}

#[inline(never)]
fn write(flow: &Flow, state: State) {
    let nanos = kernel::nanos();
    if let Some(mut entry) = maps::EVENTS.reserve::<Event>(0) {
        entry
            .write(Event {
                nanos,
                refusal: 0,
                flow: *flow,
            })
            .flow
            .state = state;
        entry.submit(BPF_RB_NO_WAKEUP.into());
    } else if let Some(globals) = maps::globals() {
        kernel::add(&mut globals.lost_events, 1);
    }
}
