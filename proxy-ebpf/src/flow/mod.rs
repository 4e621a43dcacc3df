//! The flow table's operations. They take no lock: see `proxy_common::state`.

pub mod crowds;
pub mod fragments;
pub mod health;
pub mod index;
pub mod life;
pub mod log;
pub mod ports;
pub mod prefetch;
pub mod slots;

use proxy_common::{
    address::{Port, Protocol},
    flow::{Flow, Side},
    state::{Ending, Phase, State},
    tables::{Listener, MAX_TARGETS},
};

use crate::{kernel, maps, next_hop, work::Work};

/// Looks for the packet's flow, and leaves its handle in `work`.
#[inline(always)]
pub fn find(work: &mut Work) -> bool {
    if !index::search(&work.packet.key, &mut work.handle) {
        work.search.cleared = Port(0);
        return false;
    }
    !work.packet.may_open() || !makes_way(work)
}

/// A flow that is over, or whose target has gone, gives its tuple up to a packet that begins another.
#[inline(always)]
fn makes_way(work: &mut Work) -> bool {
    let Some(flow) = maps::flow(work.handle.slot) else {
        return false;
    };
    let state = kernel::load(&flow.state);
    // A SYN after both FINs proves that the client is done, though its last ACK was lost.
    if state.phase() != Phase::CLOSED && !state.has_all(State::ANY_FIN) {
        if work.handle.side != Side::CLIENT || !has_lost_target(flow, state) {
            return false;
        }
        if flow.protocol == Protocol::TCP {
            life::end(flow, work.handle.slot, state, Ending::UNREACHABLE, work.now);
        }
    }
    let rejected = state.0 & (State::CHALLENGED | State::ANSWERED | State::SHIFTED);
    work.search.cleared = if rejected == State::CHALLENGED {
        flow.source_port
    } else {
        Port(0)
    };
    work.search.cleared_group = flow.port_group.into();
    life::retire(&work.handle, work.now);
    true
}

/// Whether the Service now sends its clients elsewhere, and this flow can follow: it is UDP, or
/// has had no answer. A flow with an answer stays at an address that is merely avoided.
#[inline(never)]
fn has_lost_target(flow: &Flow, state: State) -> bool {
    let is_settled = if flow.protocol == Protocol::TCP {
        state.has_any(State::ANSWERED)
    } else {
        // Any change to a listener voids the cached hops.
        maps::settings().is_some_and(|now| next_hop::cached(flow, Side::TARGET, now).is_some())
    };
    let listener = (!is_settled).then(|| maps::listener(&flow.listen_key()));
    let Some(listener) = listener.flatten() else {
        return false;
    };
    let family = flow.family.index();
    let mut count = listener.path_count[family];
    if listener.service != flow.service || count == 0 {
        return false;
    }
    if state.phase() == Phase::OPEN {
        count += listener.avoided_count[family];
    }
    listener.target_port != flow.target_port || !leads_to_target_of(listener, count, flow)
}

#[inline(always)]
fn leads_to_target_of(listener: &Listener, count: u8, flow: &Flow) -> bool {
    let target = |id| maps::path(id).map(|path| &path.target);
    let (paths, own) = (&listener.paths[flow.family.index()], target(flow.path));
    (0..MAX_TARGETS).any(|at| at < count.into() && target(paths[at]) == own)
}
