//! Serves the gateway's requests. It may be interrupted by packets, so it leaves `Work` alone.

use core::mem;

use aya_ebpf::programs::TcContext;
use proxy_common::{control::Request, state::Ending, time::Tick};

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
pub fn serve(skb: Skb) -> bool {
    let Some(request) = skb.header::<Request>(0).map(|request| *request) else {
        return false;
    };
    if request.operation == Request::FIND {
        return index::find(&request.key).is_some();
    }
    let now = kernel::now();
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
        return true;
    }
    // A packet may change the state between the look and the swap.
    (0..3).any(|_| cut(&request, now))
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
