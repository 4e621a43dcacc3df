//! Looks a packet's flow up by its tuple.

use core::hint::cold_path;

use proxy_common::{
    address::{Address, Protocol},
    flow::{Direction, Ending, Handle, Phase, Slot, State},
    maps::{BackendId, MAX_TARGETS, Settings},
};

use super::{snat_port::Retry, tunnel};
use crate::{
    kernel::{self, Round},
    maps,
    packet::Packet,
    table::{index, lifecycle},
};

/// The packet's flow, with its handle in `found`. `None` also if the packet begins another flow on
/// the same tuple, and `retry` then has what that one must know.
#[inline(always)]
pub fn find(
    packet: &Packet,
    settings: &Settings,
    found: &mut Handle,
    retry: &mut Retry,
) -> Option<&'static mut Slot> {
    let Some(slot) = index::search(&packet.tuple, found) else {
        cold_path();
        *retry = Retry::NONE;
        return None;
    };
    if !packet.may_open() || is_settled(slot, found.direction, settings) {
        return Some(slot);
    }
    cold_path();
    (!replace(slot, found, packet, retry)).then_some(slot)
}

/// A SYN after both FINs proves that the client is done, though its last ACK was lost.
#[inline(always)]
fn is_over(state: State) -> bool {
    state.phase() == Phase::CLOSED || state.has_all(State::ANY_FIN)
}

/// Whether the flow is sure to go on, which spares each datagram a look at its frontend.
#[inline(always)]
fn is_settled(slot: &Slot, direction: Direction, settings: &Settings) -> bool {
    let state = kernel::load(&slot.flow.state);
    if is_over(state) {
        false
    } else if slot.flow.protocol() == Protocol::TCP {
        direction == Direction::REPLY || state.has_any(State::ANSWERED)
    } else {
        // Any change to a frontend voids the cached hops. That is asked first, as it seldom varies.
        slot.local.next_hop[Direction::ORIGINAL.index()].is_of(settings.routing.generation)
            || kernel::opaque(direction.index()) == Direction::REPLY.index()
    }
}

/// A flow that is over, or whose backend has gone, gives up the tuple that led to it.
#[inline(never)]
fn replace(slot: &mut Slot, handle: &Handle, packet: &Packet, retry: &mut Retry) -> bool {
    lifecycle::end_if_dropped_in_crash(slot, handle.slot, packet.now);
    let state = kernel::load(&slot.flow.state);
    if (packet.is(Packet::UNWRAPPED) && tunnel::is_replay(packet, &slot.flow.peer))
        || (!is_over(state) && !has_lost_backend(slot, state, packet))
    {
        return false;
    }
    *retry = Retry::after(slot, state);
    let ending = if packet.is_tcp() && !is_over(state) {
        Ending::UNREACHABLE
    } else {
        Ending::FINISHED
    };
    // Read again: a reply may have moved the state on during the look at the frontend.
    let state = kernel::load(&slot.flow.state);
    if state.generation() == handle.generation {
        lifecycle::end(slot, handle.slot, state, ending, packet.now);
        lifecycle::unindex(&mut slot.flow, handle, State::indexed(handle.direction));
    }
    true
}

/// Whether the Service now sends its clients elsewhere. A flow that has had an answer stays at a
/// backend that is merely ejected.
#[inline(never)]
fn has_lost_backend(slot: &Slot, state: State, packet: &Packet) -> bool {
    let (original, reply) = (slot.flow.original(), slot.flow.reply());
    let Some(frontend) = maps::frontend(packet.frontend()) else {
        return false;
    };
    let family = original.family.index();
    let mut count = frontend.backend_count[family];
    if frontend.service != slot.flow.service || count == 0 || frontend.is_policy() {
        return false;
    }
    if frontend.target_port != reply.source_port {
        return true;
    }
    if state.phase() == Phase::OPEN {
        count += frontend.ejected_count[family];
    }
    let search = (&frontend.backends[family], &reply.source, 0);
    let (.., is_listed) = kernel::repeat(count.into(), search, compare_backend);
    is_listed == 0
}

extern "C" fn compare_backend(
    at: u32,
    (backends, target, is_listed): &mut (&[BackendId; MAX_TARGETS], &Address, u32),
) -> Round {
    let backend = maps::backend(backends[kernel::opaque(at as usize) % MAX_TARGETS]);
    if backend.is_none_or(|backend| backend.target != **target) {
        return Round::Again;
    }
    *is_listed = 1;
    Round::Done
}
