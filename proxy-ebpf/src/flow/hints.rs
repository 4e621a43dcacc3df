//! A guess at a packet's slot, which spares most packets the hash lookup and its kernel calls.
//!
//! A hint is never trusted: the slot must hold the packet's very tuple. So hints need no upkeep,
//! and any CPU may overwrite one.

use proxy_common::{
    flow::{Handle, Key, Side},
    state::State,
};

use crate::{kernel, maps};

/// A hint is a slot in bits 8 to 31, a side in bit 7, and below it more bits of the key's hash.
const TAG: u32 = 0x7f;

/// The key's place among the hints, and its tag.
#[inline(always)]
fn place(key: &Key) -> Option<(&'static mut u32, u32)> {
    let ports = u64::from(key.remote_port.0) << 16 | u64::from(key.local_port.0);
    let hash = (key.remote.digest() ^ ports).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    Some((maps::hint((hash >> 48) as u16)?, (hash >> 41) as u32 & TAG))
}

#[inline(always)]
pub fn note(key: &Key, handle: &Handle) {
    if let Some((hint, tag)) = place(key) {
        *hint = handle.slot << 8 | (handle.side.index() as u32) << 7 | tag;
    }
}

#[inline(always)]
pub fn guess(key: &Key) -> Option<Handle> {
    let (hint, tag) = place(key)?;
    let hint = kernel::load(hint);
    if hint & TAG != tag {
        return None;
    }
    let (slot, side) = (
        hint >> 8,
        if hint & 0x80 == 0 {
            Side::CLIENT
        } else {
            Side::TARGET
        },
    );
    let flow = maps::flow(slot)?;
    // Read first. Should the slot change hands during the comparison, its generation will tell.
    let state = kernel::load(&flow.state);
    kernel::barrier();
    let holds = if side == Side::CLIENT {
        flow.client_key() == *key
    } else {
        flow.target_key(maps::path(flow.path)?) == *key
    };
    (holds && state.has_any(State::key(side))).then_some(Handle {
        slot,
        generation: state.generation(),
        side,
    })
}
