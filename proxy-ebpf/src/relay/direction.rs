//! What a packet becomes and where it goes, in each direction.

use proxy_common::{
    flow::{Flow, Side},
    reason::Reason,
    tables::{Hop, LOOPBACK},
};

use crate::{
    kernel::Skb,
    maps,
    work::{Step, Work},
};

/// A packet up to this size fits any link, also in another family, so no MTU is looked up.
const ALWAYS_FITS: u32 = 512;

#[inline(always)]
pub fn address(skb: Skb, flow: &Flow, work: &mut Work) -> Step {
    if work.handle.side == Side::CLIENT {
        to_target(flow, work)
    } else {
        to_client(skb, flow, work);
        Ok(())
    }
}

#[inline(always)]
fn to_target(flow: &Flow, work: &mut Work) -> Step {
    let (Some(path), Some(settings)) = (maps::path(flow.path), maps::settings()) else {
        return Err(Reason::Kernel);
    };
    let to = &mut work.translation;
    (to.source, to.source_port) = (path.source, flow.source_port);
    (to.destination, to.destination_port) = (path.target, flow.target_port);
    (to.seq_shift, to.ack_shift, to.family) = (flow.tcp.seq_shift, 0, path.family);
    work.hop = path.hop;
    if work.hop.kind == Hop::CACHED && !settings.vouches(work.now) {
        work.hop.kind = Hop::UNRESOLVED;
    }
    Ok(())
}

#[inline(always)]
fn to_client(skb: Skb, flow: &Flow, work: &mut Work) {
    let to = &mut work.translation;
    (to.source, to.source_port) = (flow.local, flow.listen_port);
    (to.destination, to.destination_port) = (flow.client, flow.client_port);
    (to.seq_shift, to.ack_shift, to.family) = (0, flow.tcp.seq_shift.wrapping_neg(), flow.family);
    let hop = &mut work.hop;
    (hop.interface, hop.macs, hop.kind) = (flow.client_interface, flow.client_macs, Hop::DIRECT);
    work.hop.mtu = client_mtu(skb, flow, work);
}

#[inline(always)]
pub fn client_mtu(skb: Skb, flow: &Flow, work: &mut Work) -> u32 {
    if skb.len() > ALWAYS_FITS {
        work.recent.mtu(flow.client_interface)
    } else {
        maps::ANY_MTU
    }
}

/// Replies go back the way that the client's last packet came.
#[inline(always)]
pub fn follow_client(skb: Skb, flow: &mut Flow, work: &Work) -> Step {
    let (interface, macs) = (skb.interface(), &work.packet.return_macs);
    if work.handle.side != Side::CLIENT
        || (interface == flow.client_interface && *macs == flow.client_macs)
    {
        return Ok(());
    }
    if interface == LOOPBACK
        || flow.client_interface == LOOPBACK
        || flow.state.generation() != work.handle.generation
    {
        return Err(Reason::NotOurs);
    }
    (flow.client_interface, flow.client_macs) = (interface, *macs);
    Ok(())
}
