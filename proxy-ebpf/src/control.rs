//! Serves the gateway's requests. It may be interrupted by packets, so it leaves `Work` alone.

use core::mem;

use aya_ebpf::programs::TcContext;
use proxy_common::{
    control::Request,
    flow::{Key, Side},
    state::Ending,
    tcp,
    time::Tick,
};

use crate::{
    flow::{index, life},
    kernel::{self, Round, Skb},
    maps,
};

struct Sweep {
    first: u32,
    now: Tick,
}

#[inline(always)]
pub fn serve(skb: Skb) -> u32 {
    let Some(request) = skb.header::<Request>(0).map(|request| *request) else {
        return 0;
    };
    if request.operation == Request::FIND {
        return index::find(&request.key).is_some().into();
    }
    let now = kernel::now();
    if request.operation == Request::APPLY_RESET {
        return apply_reset(&request.key, now).map_or(0, |slot| slot + 1);
    }
    if request.operation == Request::SWEEP {
        kernel::repeat(
            request.count,
            Sweep {
                first: request.slot,
                now,
            },
            sweep,
        );
        report(skb);
        return 1;
    }
    // A packet may change the state between the look and the swap.
    (0..3).any(|_| cut(&request, now)).into()
}

/// The slot of the flow that the RST has ended.
#[inline(never)]
fn apply_reset(key: &Key, now: Tick) -> Option<u32> {
    let (handle, mut segment) = (index::find(key)?, *maps::held_reset(key)?);
    let flow = maps::flow(handle.slot)?;
    let state = kernel::load(&flow.state);
    if !state.is_live() || state.generation() != handle.generation {
        return None;
    }
    if handle.side == Side::TARGET {
        segment.ack = segment.ack.wrapping_sub(flow.tcp.seq_shift);
    }
    let next = tcp::track(flow, state, handle.side, &segment, now);
    (!next.is_live() && life::advance(flow, handle.slot, state, next, now)).then_some(handle.slot)
}

/// The forwarding programs log nothing themselves. A log call has a loop that can make the verifier
/// go through the whole program eight times.
#[inline(always)]
fn report(skb: Skb) {
    let error = maps::cursors().map_or(0, |cursors| mem::take(&mut cursors.index_error));
    if error != 0 {
        aya_log_ebpf::warn!(
            &TcContext::new(skb.raw()),
            "the flow index refused an entry: {}",
            error
        );
    }
}

extern "C" fn sweep(round: u32, sweep: &mut Sweep) -> Round {
    life::age(sweep.first + round, sweep.now);
    Round::Again
}

#[inline(always)]
fn cut(request: &Request, now: Tick) -> bool {
    let Some(flow) = maps::flow(request.slot) else {
        return false;
    };
    let state = kernel::load(&flow.state);
    let spared = request.operation == Request::CUT_IF_IDLE
        && kernel::load(&flow.last_payload) != request.last_payload;
    u32::from(state.generation()) == request.generation
        && !spared
        && life::end(flow, request.slot, state, Ending::CUT, now)
}
