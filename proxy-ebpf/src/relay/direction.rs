//! What a packet becomes and where it goes, in each direction.

use proxy_common::{
    flow::{Flow, Side},
    next_hop::CachedHop,
    reason::Reason,
    tables::{LOOPBACK, Path},
};

use crate::{
    kernel::Skb,
    maps, next_hop,
    packet::rewrite::Translation,
    work::{Step, Work},
};

#[inline(always)]
pub fn address(flow: &mut Flow, work: &mut Work) -> Step {
    let (Some(path), Some(settings)) = (maps::path(flow.path), maps::settings()) else {
        return Err(Reason::Kernel);
    };
    if work.handle.side == Side::CLIENT {
        to_target(flow, path, &mut work.translation);
    } else {
        to_client(flow, &mut work.translation);
    }
    next_hop::towards(flow, work.handle.side.other(), settings, work);
    Ok(())
}

#[inline(always)]
fn to_target(flow: &Flow, path: &Path, to: &mut Translation) {
    (to.source, to.source_port) = (path.source, flow.source_port);
    (to.destination, to.destination_port) = (path.target, flow.target_port);
    (to.seq_shift, to.ack_shift, to.family) = (flow.tcp.seq_shift, 0, path.family);
}

#[inline(always)]
fn to_client(flow: &Flow, to: &mut Translation) {
    (to.source, to.source_port) = (flow.local, flow.listen_port);
    (to.destination, to.destination_port) = (flow.client, flow.client_port);
    (to.seq_shift, to.ack_shift, to.family) = (0, flow.tcp.seq_shift.wrapping_neg(), flow.family);
}

/// Notes the interface that the client's packets come by. Replies to a client on the node itself
/// must go back through it.
#[inline(always)]
pub fn follow_client(skb: Skb, flow: &mut Flow, work: &Work) -> Step {
    let interface = skb.interface();
    if work.handle.side != Side::CLIENT || interface == flow.client_interface {
        return Ok(());
    }
    if interface == LOOPBACK
        || flow.client_interface == LOOPBACK
        || flow.state.generation() != work.handle.generation
    {
        return Err(Reason::NotOurs);
    }
    flow.client_interface = interface;
    flow.next_hop[Side::CLIENT.index()] = CachedHop::default();
    Ok(())
}
