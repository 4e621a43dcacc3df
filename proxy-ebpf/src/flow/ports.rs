//! Finds a source port for a new flow, and claims it by inserting the target's key.
//!
//! A port is in use only towards one target address and port. The search has three stages:
//! 1. the next few in the Service's turn, which are those longest out of use;
//! 2. a short walk from a random place, for any port that is free or whose flow is closed;
//! 3. the next in turn again, and then a long walk, where a flow that has expired or is still
//!    opening gives way.
//!
//! A SYN that a target in TIME_WAIT has rejected first gets the same port again, which the client's
//! RST has cleared. The next in turn would most likely be in TIME_WAIT too.

use proxy_common::{
    flow::{Handle, Side},
    reason::Reason,
    state::{Ending, Phase, State},
    tables::ServiceId,
    time::Span,
};

use super::{index, life, slots};
use crate::{
    guests,
    kernel::{self, Round, Skb},
    maps,
    work::{Step, Work},
};

const IN_TURN: u32 = 8;
const SHORT_WALK: u32 = 128;
/// Bounds the work that one packet can cause. A smaller range is searched in full.
const MAX_WALK: u32 = 4096;
/// A prime above any count of ports, so the walk meets each once, and leaves a run of taken ones.
const STRIDE: u32 = 112_061;
/// A flow closed more recently may have its last ACK still on the way, behind our SYN.
const SETTLED: Span = Span(2);

struct Search<'a> {
    skb: Skb,
    work: &'a mut Work,
}

/// The claimed slot must be filled in but for its source port.
#[inline(always)]
pub fn claim(skb: Skb, work: &mut Work) -> Step {
    let (Some(flow), Some(settings)) = (maps::flow(work.handle.slot), maps::settings()) else {
        return Err(Reason::Kernel);
    };
    work.search.key = flow.target_key(maps::path(flow.path).ok_or(Reason::Kernel)?);
    work.search.found = 0;
    let rounds = 2 * IN_TURN + SHORT_WALK + settings.source_ports.min(MAX_WALK);
    kernel::repeat(rounds, Search { skb, work }, attempt);
    if kernel::load(&work.search.found) == 0 {
        return Err(Reason::PortsExhausted);
    }
    Ok(())
}

/// Where a Service's cursor stands among the ports. Services start apart, in case they share a target.
#[inline(always)]
pub fn in_turn(service: ServiceId, cursor: u64) -> u32 {
    (cursor as u32).wrapping_add(u32::from(service.0) * STRIDE)
}

extern "C" fn attempt(round: u32, search: &mut Search) -> Round {
    let work = &mut *search.work;
    let (Some(settings), Some(tally)) = (maps::settings(), maps::tally(work.service)) else {
        return Round::Done;
    };
    let count = settings.source_ports;
    if count == 0 {
        return Round::Done;
    }
    let last_stage = round.checked_sub(IN_TURN + SHORT_WALK);
    if round == IN_TURN {
        work.search.start = kernel::random() >> 16;
    }
    let position = if last_stage.unwrap_or(round) < IN_TURN {
        in_turn(work.service, kernel::add(&mut tally.port_cursor, 1))
    } else {
        work.search.start + round * STRIDE
    };
    let Some(port) = maps::source_port(position % count) else {
        return Round::Done;
    };
    let is_retry = round == 0 && work.search.cleared.0 != 0;
    work.search.key.local_port = if is_retry { work.search.cleared } else { port };
    work.search.inherited = 0;
    if guests::are_expected() && guests::hold(&work.search.key, work.now, last_stage.is_some()) {
        return Round::Again;
    }
    if vacate(work, round < IN_TURN && !is_retry, last_stage.is_some())
        && occupy(search.skb, work)
        && !yields_to_guest(work)
    {
        if is_retry {
            // A shift by nothing marks the retry. If the target ignores RSTs, the next moves on.
            work.search.flags |= State::SHIFTED;
        }
        work.search.found = 1;
        return Round::Done;
    }
    Round::Again
}

/// Gives the port up again if a guest took it at the same instant.
#[inline(always)]
fn yields_to_guest(work: &mut Work) -> bool {
    if !guests::are_expected() {
        return false;
    }
    kernel::fence(&mut work.fence);
    let is_taken = maps::guest(&work.search.key).is_some();
    if is_taken {
        index::remove(&work.search.key, &work.handle.of_target());
    }
    is_taken
}

/// Whether the port is free, or its flow could be moved out.
#[inline(always)]
fn vacate(work: &mut Work, only_settled: bool, displace: bool) -> bool {
    let mut holder = Handle::default();
    if !index::search(&work.search.key, &mut holder) {
        return true;
    }
    if holder.side != Side::TARGET {
        return false;
    }
    if displace {
        slots::gives_way(holder.slot, work.now);
    }
    let Some(flow) = maps::flow(holder.slot) else {
        return false;
    };
    let state = kernel::load(&flow.state);
    if state.phase() != Phase::CLOSED || (only_settled && work.now.since(flow.last_seen) < SETTLED)
    {
        return false;
    }
    work.search.inherited = (state.ending() == Ending::FINISHED).into();
    work.search.legacy = flow.tcp.legacy();
    // Both keys: a straggler from the old client must not reach the new connection.
    life::release(flow, &holder, State::BOTH_KEYS)
}

#[inline(always)]
fn occupy(skb: Skb, work: &Work) -> bool {
    let Some(flow) = maps::flow(work.handle.slot) else {
        return false;
    };
    let Some(path) = maps::path(flow.path) else {
        return false;
    };
    if kernel::is_own_connection(skb, &work.search.key, &path.source) {
        return false;
    }
    flow.source_port = work.search.key.local_port;
    index::enter(&work.search.key, &work.handle.of_target()).is_ok()
}
