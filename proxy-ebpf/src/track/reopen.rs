//! A SYN on the tuple of a flow that seems alive. Either both ends have vanished, or the SYN is a
//! stray one. Only the target can tell: it accepts the SYN if it no longer has the connection.

use proxy_common::{
    flow::{
        Direction, Handle, Slot,
        tcp::{self, PendingSyn},
    },
    reason::{Reason, Step},
};

use crate::{
    classify, kernel,
    maps::{self, Lookup, PENDING_SYNS},
    packet::Packet,
    table::{changes, lifecycle},
};

/// For a segment with the SYN flag, on a flow that has been answered before.
#[inline(never)]
pub fn observe(packet: &Packet, slot: &mut Slot, handle: &Handle) -> Step {
    let flow = &mut slot.flow;
    let (segment, generation) = (&packet.segment, handle.generation.into());
    if handle.direction == Direction::ORIGINAL {
        if segment.is_request() && tcp::is_another_connection(flow, segment) {
            let frontend = maps::frontend(packet.frontend());
            let frontend = frontend.filter(|frontend| frontend.service == flow.service);
            classify::admit(packet, frontend.ok_or(Reason::NoFlow)?, flow.is_floating())?;
            let syn = *segment;
            let _ = PENDING_SYNS.insert(&handle.slot, PendingSyn { generation, syn }, 0);
        }
    } else if let Some(pending) = PENDING_SYNS.lookup(&handle.slot)
        && pending.generation == generation
        && tcp::accepts(flow, segment, &pending.syn)
        && lifecycle::reopen(flow, handle, packet.now)
    {
        let state = kernel::load(&flow.state);
        tcp::track(flow, state, Direction::ORIGINAL, &pending.syn, packet.now);
        changes::record(slot, handle.slot, state);
        let _ = PENDING_SYNS.remove(&handle.slot);
    }
    Ok(())
}
