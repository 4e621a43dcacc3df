//! A SYN on the tuple of a flow that seems alive. Either both ends have vanished, or the SYN is a
//! stray one. Only the target can tell: it accepts the SYN if it no longer has the connection.

use proxy_common::{
    flow::{Flow, Side},
    reason::Reason,
    state::State,
    tcp::{self, Segment},
};

use crate::{
    admit,
    flow::life,
    kernel, maps,
    work::{Step, Work},
};

/// An entry of `REOPENING`, under the flow's slot.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PendingSyn {
    generation: u32,
    syn: Segment,
}

/// For a segment with the SYN flag, on a flow that has been answered before.
#[inline(never)]
pub fn observe(flow: &mut Flow, work: &mut Work) -> Step {
    let (handle, segment) = (work.handle, work.packet.segment);
    let generation = handle.generation.into();
    if handle.side == Side::CLIENT {
        if segment.is_request() && tcp::is_another_connection(flow, &segment) {
            let listener = maps::listener(&flow.listen_key());
            let listener = listener.filter(|listener| listener.service == flow.service);
            admit::welcome(work, listener.ok_or(Reason::NoFlow)?)?;
            let pending = PendingSyn {
                generation,
                syn: segment,
            };
            let _ = maps::REOPENING.insert(handle.slot, pending, 0);
        }
        return Ok(());
    }
    let Some(pending) = maps::pending_syn(handle.slot) else {
        return Ok(());
    };
    if pending.generation == generation
        && tcp::accepts(&segment, &pending.syn)
        && life::reopen(flow, &work.handle, work.now)
    {
        let state: State = kernel::load(&flow.state);
        tcp::track(flow, state, Side::CLIENT, &pending.syn, work.now);
        let _ = maps::REOPENING.remove(handle.slot);
    }
    Ok(())
}
