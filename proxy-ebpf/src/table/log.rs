//! The flow log.

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use proxy_common::{
    flow::{Event, Flow, State, Tuple},
    maps::{ServiceId, Settings},
    reason::Reason,
    time::Tick,
    tunnel::{Peer, Refusal},
};

use crate::{kernel, maps};

/// Notes a flow that has just opened or closed. With no room it counts the loss, and never waits.
#[inline(always)]
pub fn record(flow: &Flow, state: State) {
    if maps::settings().is_some_and(|settings| settings.has(Settings::FLOW_LOG)) {
        write(flow, state);
    }
}

/// Notes a Pod whose wrapped flow has been refused, also for `outfall flows`.
#[inline(never)]
pub fn refuse(tuple: &Tuple, peer: &Peer, service: ServiceId, reason: Reason, now: Tick) {
    let refusal = Refusal {
        pod: peer.pod,
        at: now,
        service,
        reason: reason as u16,
    };
    let _ = maps::REFUSALS.insert(tuple, &refusal, 0);
    if !maps::settings().is_some_and(|settings| settings.has(Settings::FLOW_LOG)) {
        return;
    }
    let nanos = kernel::nanos();
    if let Some(mut entry) = maps::EVENTS.reserve::<Event>(0) {
        let event = entry.write(Event::default());
        (event.nanos, event.refusal, event.flow.service) = (nanos, reason as u64, service);
        event.flow.tuples[0] = *tuple;
        event.flow.peer = *peer;
        entry.submit(BPF_RB_NO_WAKEUP.into());
    } else if let Some(globals) = maps::globals() {
        kernel::add(&mut globals.lost_events, 1);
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
