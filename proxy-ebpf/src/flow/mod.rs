//! The flow table's operations. They take no lock: see `proxy_common::state`.

pub mod fragments;
pub mod index;
pub mod life;
pub mod log;
pub mod ports;
pub mod prefetch;
pub mod slots;

use proxy_common::{
    address::Port,
    state::{Phase, State},
};

use crate::{kernel, maps, work::Work};

/// Looks for the packet's flow, and leaves its handle in `work`.
#[inline(always)]
pub fn find(work: &mut Work) -> bool {
    if !index::search(&work.packet.key, &mut work.handle) {
        work.search.cleared = Port(0);
        return false;
    }
    !work.packet.may_open() || !makes_way(work)
}

/// A flow that is over gives its tuple up to a packet that begins another.
#[inline(always)]
fn makes_way(work: &mut Work) -> bool {
    let Some(flow) = maps::flow(work.handle.slot) else {
        return false;
    };
    let state = kernel::load(&flow.state);
    // A SYN after both FINs proves that the client is done, though its last ACK was lost.
    if state.phase() != Phase::CLOSED && !state.has_all(State::ANY_FIN) {
        return false;
    }
    let rejected = state.0 & (State::CHALLENGED | State::ANSWERED | State::SHIFTED);
    work.search.cleared = if rejected == State::CHALLENGED {
        flow.source_port
    } else {
        Port(0)
    };
    life::retire(&work.handle, work.now);
    true
}
