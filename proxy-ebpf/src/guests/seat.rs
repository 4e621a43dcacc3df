//! Finds a guest its tuple on the wire: the one it asks for, else one with another port.
//!
//! `work.packet.key` is its tuple inside the node, and `work.search.key` that on the wire.

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{
    address::Port,
    flow::{Key, Side},
    guest::{Guest, Move},
    reason::Reason,
    state::{Phase, State},
    time::Tick,
};

use crate::{
    flow::{index, life},
    kernel::{self, Round, Skb},
    maps,
    work::{Step, Work},
};

const ATTEMPTS: u32 = 64;
/// A guest is moved to a port in the upper half.
const HIGH: u16 = 1 << 15;
const EEXIST: i32 = 17;

/// How a search ended, in `work.search.found`.
const NOT_FOUND: u32 = 0;
const FOUND: u32 = 1;
const NO_ROOM: u32 = 2;

#[inline(always)]
pub fn is_seated(work: &Work) -> bool {
    maps::guest(&work.search.key).is_some_and(|guest| {
        guest.port == work.packet.key.local_port
            && !guest.has_expired(work.packet.key.protocol, work.now)
    })
}

/// The side of the flow that has this key, unless that flow has closed.
#[inline(always)]
pub fn live_holder(key: &Key) -> Option<Side> {
    let holder = index::find(key)?;
    let state = kernel::load(&maps::flow(holder.slot)?.state);
    (state.phase() != Phase::CLOSED).then_some(holder.side)
}

/// Tries the port that it was last moved to, then its own, then others at random.
#[inline(never)]
pub fn find(skb: Skb, work: &mut Work) -> Step {
    work.search.found = NOT_FOUND;
    kernel::repeat(ATTEMPTS, (skb, &mut *work), attempt);
    let (inner, port) = (&work.packet.key, work.search.key.local_port);
    match kernel::load(&work.search.found) {
        NOT_FOUND => Err(Reason::PortsExhausted),
        // Unrecorded, it is still better off sent than dropped.
        FOUND | NO_ROOM if port == inner.local_port => {
            let _ = maps::MOVED.remove(inner);
            Ok(())
        }
        FOUND if maps::MOVED.insert(inner, Move { port, zero: 0 }, 0).is_ok() => Ok(()),
        _ => {
            let _ = maps::GUESTS.remove(work.search.key);
            Err(Reason::TableFull)
        }
    }
}

extern "C" fn attempt(round: u32, (skb, work): &mut (Skb, &mut Work)) -> Round {
    let inner = work.packet.key.local_port;
    if round == 1 {
        work.search.key.local_port = inner;
    } else if round > 1 {
        work.search.key.local_port = Port::new(kernel::random() as u16 | HIGH);
    }
    let key = &work.search.key;
    if key.local_port != inner && kernel::is_own_connection(*skb, key, &work.packet.destination) {
        return Round::Again;
    }
    work.search.found = occupy(work);
    if kernel::load(&work.search.found) == NOT_FOUND {
        Round::Again
    } else {
        Round::Done
    }
}

#[inline(never)]
fn occupy(work: &mut Work) -> u32 {
    let key = &work.search.key;
    if !vacate(key, work.now) {
        return NOT_FOUND;
    }
    let guest = Guest {
        last_seen: work.now,
        port: work.packet.key.local_port,
        ..Guest::default()
    };
    let entered = if super::hold(key, work.now, false) {
        Err(-EEXIST)
    } else {
        maps::GUESTS.insert(key, guest, BPF_NOEXIST.into())
    };
    match entered {
        Ok(()) => {}
        // Another CPU may have seated this very guest.
        Err(error) if error == -EEXIST => return is_seated(work).into(),
        Err(_) => return NO_ROOM,
    }
    kernel::fence(&mut work.fence);
    if index::find(key).is_some() {
        let _ = maps::GUESTS.remove(key);
        return NOT_FOUND;
    }
    FOUND
}

/// Whether no flow has the tuple, or one that has closed could be moved out.
#[inline(always)]
fn vacate(key: &Key, now: Tick) -> bool {
    let Some(holder) = index::find(key) else {
        return true;
    };
    maps::flow(holder.slot).is_some_and(|flow| {
        kernel::load(&flow.state).phase() == Phase::CLOSED
            && !life::awaits_replies(flow, now)
            && life::release(flow, &holder, State::BOTH_KEYS)
    })
}
