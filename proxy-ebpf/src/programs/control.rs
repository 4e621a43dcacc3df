//! Serves the gateway's requests. Packets may interrupt it, so it leaves the scratch space alone.

use core::mem;

use aya_ebpf::programs::TcContext;
use proxy_common::{
    floating::{IMPORTS_PER_BATCH, Imports},
    flow::{Ending, Tuple, tcp},
    maps::Request,
    time::Tick,
};

use crate::{
    host::filter,
    kernel::{self, Round, Skb},
    maps::{self, FLOWS, HELD_RESETS, IMPORTS, Lookup},
    table::{import, index, lifecycle},
};

#[inline(always)]
pub fn serve(skb: Skb) -> u32 {
    let Some(request) = skb.header::<Request>(0).map(|request| *request) else {
        return 0;
    };
    let now = Tick::from_nanos(kernel::nanos());
    match request.operation {
        Request::FIND => index::find(&request.tuple).is_some().into(),
        Request::APPLY_RESET => apply_reset(&request.tuple, now),
        Request::GC => {
            kernel::repeat(request.count, (request.slot, now), collect_garbage);
            log_index_error(skb);
            1
        }
        Request::IMPORT | Request::IMPORT_OVERRIDING => {
            let overrides = u32::from(request.operation == Request::IMPORT_OVERRIDING);
            kernel::repeat(request.count, (request.slot, overrides, now), import_next).0
        }
        Request::DOUBT => kernel::repeat(request.count, request.slot, doubt),
        Request::FORGET_DOUBTED => kernel::repeat(request.count, (request.slot, now), forget).0,
        Request::FILTER_PORT => {
            filter::add_port(request.tuple.destination_port);
            1
        }
        Request::FILTER_PAIR => {
            filter::add_pair(&request.tuple);
            1
        }
        // A packet may change the state between the look and the swap.
        _ => (0..3).any(|_| cut(&request, now)).into(),
    }
}

#[inline(never)]
fn apply_reset(tuple: &Tuple, now: Tick) -> u32 {
    let (Some((slot, handle)), Some(segment)) = (index::find(tuple), HELD_RESETS.lookup(tuple))
    else {
        return 0;
    };
    let state = kernel::load(&slot.flow.state);
    if !state.is_live() || state.generation() != handle.generation {
        return 0;
    }
    let next = tcp::track(&mut slot.flow, state, handle.direction, segment, now);
    let has_ended = !next.is_live() && lifecycle::advance(slot, handle.slot, state, next, now);
    if has_ended { handle.slot + 1 } else { 0 }
}

extern "C" fn collect_garbage(round: u32, (first, now): &mut (u32, Tick)) -> Round {
    lifecycle::collect_garbage(*first + round, *now);
    Round::Again
}

extern "C" fn import_next(_: u32, (next, overrides, now): &mut (u32, u32, Tick)) -> Round {
    let at = kernel::opaque(*next as usize) % IMPORTS_PER_BATCH;
    let import = |batch: &Imports| import::import(&batch[at], *overrides != 0, *now).is_ok();
    if !IMPORTS.get(0).is_some_and(import) {
        return Round::Done;
    }
    *next += 1;
    Round::Again
}

extern "C" fn doubt(round: u32, first: &mut u32) -> Round {
    import::doubt(*first + round);
    Round::Again
}

extern "C" fn forget(round: u32, (first, now): &mut (u32, Tick)) -> Round {
    import::forget_if_doubted(*first + round, *now);
    Round::Again
}

/// The forwarding programs log nothing themselves. A log call has a loop that can make the verifier
/// go through the whole program eight times.
#[inline(always)]
fn log_index_error(skb: Skb) {
    let error = maps::globals().map_or(0, |globals| mem::take(&mut globals.index_error));
    if error != 0 {
        let context = TcContext::new(skb.raw());
        aya_log_ebpf::warn!(&context, "the flow index refused an entry: {}", error);
    }
}

#[inline(always)]
fn cut(request: &Request, now: Tick) -> bool {
    let Some(slot) = FLOWS.lookup(request.slot) else {
        return false;
    };
    let state = kernel::load(&slot.flow.state);
    let is_spared = request.operation == Request::CUT_IF_IDLE
        && kernel::load(&slot.flow.last_payload) != request.last_payload;
    u32::from(state.generation()) == request.generation
        && !is_spared
        && lifecycle::end(slot, request.slot, state, Ending::CUT, now)
}
