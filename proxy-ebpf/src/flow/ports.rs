//! Finds a source port for a new flow, and claims it by inserting the target's key.
//!
//! A port is in use only towards one target address and port. The search has two stages:
//! 1. the next few in the Service's turn, which are those longest out of use;
//! 2. the groups of ports that are not known to be full, where a flow may be dropped early.
//!
//! A SYN that a target in TIME_WAIT has rejected first gets the same port again, which the client's
//! RST has cleared. The next in turn would most likely be in TIME_WAIT too.

use proxy_common::{
    address::Port,
    flow::{Handle, Key, Side},
    reason::Reason,
    room::{PortPool, PortShare},
    state::{Ending, Phase, State},
    tables::{Listener, Path, ServiceId, Settings},
    tcp::Legacy,
    time::Span,
};

use super::{crowds, index, life, slots};
use crate::{
    guests,
    kernel::{self, Round, Skb},
    maps,
    work::{Step, Work},
};

const IN_TURN: u32 = 8;
/// A prime above any count of ports.
const STRIDE: u32 = 112_061;
/// A flow closed more recently may have its last ACK still on the way, behind our SYN.
const SETTLED: Span = Span(2);

/// A search for a source port.
#[repr(C)]
pub struct PortSearch {
    pub key: Key,
    pool: PortPool,
    pub share: PortShare,
    /// The group of the port in `key`, and in the second stage how far into it the search is.
    group: u32,
    within: u32,
    pub found: u32,
    /// State flags for the new flow.
    pub flags: u32,
    /// Non-zero if the target may still hold the port's last connection in TIME_WAIT.
    pub inherited: u32,
    pub legacy: Legacy,
    /// The port on which this client's RST has just ended a TIME_WAIT of the target's, or zero.
    pub cleared: Port,
    pub cleared_group: u32,
}

struct Search<'a> {
    skb: Skb,
    work: &'a mut Work,
}

/// Readies a search for a Service that holds `held` ports in each pool. It fails at once if the
/// pool is known to have no port for that Service, and then no slot has been touched.
#[inline(always)]
pub fn prepare(
    (listener, path): (&Listener, &Path),
    held: u32,
    settings: &Settings,
    work: &mut Work,
) -> Step {
    let (search, protocol) = (&mut work.search, work.packet.key.protocol);
    let is_shared = listener.shares & Listener::SHARES_PORTS != 0;
    search.share = PortShare::new(settings.source_ports, held, is_shared);
    search.pool = PortPool::new(&path.source, &path.target, listener.target_port, protocol);
    let Some(crowd) = crowds::find(&search.pool) else {
        return Ok(());
    };
    crowds::review(crowd, search.share.groups, work.now);
    if crowds::first_open(crowd) >= search.share.groups {
        return Err(Reason::PortsExhausted);
    }
    Ok(())
}

/// The claimed slot must be filled in but for its source port.
#[inline(always)]
pub fn claim(skb: Skb, work: &mut Work) -> Step {
    let (Some(flow), Some(settings)) = (maps::flow(work.handle.slot), maps::settings()) else {
        return Err(Reason::Kernel);
    };
    work.search.key = flow.target_key(maps::path(flow.path).ok_or(Reason::Kernel)?);
    (work.search.found, work.search.within) = (0, 0);
    // A review by another CPU may have the second stage meet some ports twice.
    let rounds = IN_TURN + 2 * settings.source_ports;
    kernel::repeat(rounds, Search { skb, work }, attempt);
    if kernel::load(&work.search.found) == 0 {
        return Err(Reason::PortsExhausted);
    }
    flow.port_group = work.search.group as u16;
    Ok(())
}

/// Where a Service's cursor stands among the ports. Services start apart, in case they share a target.
#[inline(always)]
pub fn in_turn(service: ServiceId, cursor: u64) -> u32 {
    (cursor as u32).wrapping_add(u32::from(service.0) * STRIDE)
}

extern "C" fn attempt(round: u32, search: &mut Search) -> Round {
    let work = &mut *search.work;
    let (is_crowded, is_retry) = (round >= IN_TURN, round == 0 && work.search.cleared.0 != 0);
    let chosen = if is_crowded {
        next_in_crowd(&mut work.search)
    } else {
        next_in_turn(work)
    };
    if !chosen {
        return Round::Done;
    }
    if is_retry {
        let search = &mut work.search;
        (search.key.local_port, search.group) = (search.cleared, search.cleared_group);
    }
    work.search.inherited = 0;
    if guests::are_expected() && guests::hold(&work.search.key, work.now, is_crowded) {
        return Round::Again;
    }
    if !vacate(work, !is_crowded && !is_retry, is_crowded)
        || !occupy(search.skb, work)
        || yields_to_guest(work)
    {
        return Round::Again;
    }
    if is_retry {
        // A shift by nothing marks the retry. If the target ignores RSTs, the next moves on.
        work.search.flags |= State::SHIFTED;
    }
    // The rest of the group has not been searched.
    if work.search.within != 0
        && let Some(crowd) = maps::crowd(&work.search.pool)
    {
        crowds::mark_open(crowd, work.search.group);
    }
    work.search.found = 1;
    Round::Done
}

/// Puts a port into the search's key.
#[inline(always)]
fn next_in_turn(work: &mut Work) -> bool {
    let (search, Some(tally)) = (&mut work.search, maps::tally(work.service)) else {
        return false;
    };
    let turn = in_turn(work.service, kernel::add(&mut tally.port_cursor, 1));
    let position = turn % search.share.in_turn.max(1);
    search.group = position / search.share.group_size.max(1);
    (maps::source_port(position).map(|port| search.key.local_port = port)).is_some()
}

/// Likewise. False once every group that the Service may use is full.
#[inline(never)]
fn next_in_crowd(search: &mut PortSearch) -> bool {
    let Some(settings) = maps::settings() else {
        return false;
    };
    if search.within == 0 {
        let Some(crowd) = crowds::find_or_add(&search.pool) else {
            return false;
        };
        search.group = crowds::first_open(crowd);
        if search.group >= search.share.groups {
            return false;
        }
        crowds::mark_full(crowd, search.group);
    }
    let position = search.group * search.share.group_size + search.within;
    search.within += 1;
    if search.within >= search.share.group_size || position + 1 >= settings.source_ports {
        search.within = 0;
    }
    (maps::source_port(position).map(|port| search.key.local_port = port)).is_some()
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
fn vacate(work: &mut Work, only_settled: bool, may_drop: bool) -> bool {
    let mut holder = Handle::default();
    if !index::search(&work.search.key, &mut holder) {
        return true;
    }
    if holder.side != Side::TARGET {
        return false;
    }
    if may_drop {
        slots::drop_early(holder.slot, work.service, work.now);
    }
    let Some(flow) = maps::flow(holder.slot) else {
        return false;
    };
    let state = kernel::load(&flow.state);
    if state.phase() != Phase::CLOSED
        || (only_settled && work.now.since(flow.last_seen) < SETTLED)
        || life::awaits_replies(flow, work.now)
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
