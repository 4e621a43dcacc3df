//! A wrapped flow's peer, which is where its replies go.

use proxy_common::{
    flow::{Direction, Ending, Handle, Slot},
    next_hop::CachedHop,
    reason::{Reason, Step},
    tunnel::{Peer, Stamp},
};

use crate::{
    kernel,
    packet::Packet,
    table::{changes, index, lifecycle, slots},
};

#[inline(always)]
fn is_same_source(peer: &Peer, other: &Peer) -> bool {
    peer.address == other.address && peer.port == other.port && peer.pod == other.pod
}

/// Whether a packet with a good seal may be someone else's copy of one that the flow has seen.
#[inline(always)]
pub fn is_replay(packet: &Packet, known: &Peer) -> bool {
    !is_same_source(&packet.peer, known) && !Stamp::is_later(packet.peer.stamp, known.stamp)
}

/// For a packet with a good seal. Its node may have given it another outer source.
#[inline(never)]
pub fn follow_peer(packet: &Packet, slot: &mut Slot, handle: &Handle) -> Step {
    let (new, state) = (&packet.peer, slots::state_of(&slot.flow, handle)?);
    if is_replay(packet, &slot.flow.peer) {
        return Err(Reason::BadSeal);
    }
    if !is_same_source(new, &slot.flow.peer) {
        slot.flow.peer = *new;
        slot.local.next_hop[Direction::REPLY.index()] = CachedHop::default();
        changes::record(slot, handle.slot, state);
    } else if Stamp::is_later(new.stamp, slot.flow.peer.stamp) {
        slot.flow.peer.stamp = new.stamp;
    }
    Ok(())
}

/// For an agent's word that the Pod has gone, or may no longer have the flow. No reply goes to it
/// from now on, and nothing that it has sent before opens the flow again.
#[inline(never)]
pub fn close(packet: &Packet) {
    let Some((slot, handle)) = index::find(&packet.tuple) else {
        return;
    };
    let state = kernel::load(&slot.flow.state);
    if slot.flow.peer.pod == packet.peer.pod && state.generation() == handle.generation {
        (slot.flow.peer.port.0, slot.flow.peer.stamp) = (0, packet.peer.stamp);
        lifecycle::end(slot, handle.slot, state, Ending::CUT, packet.now);
    }
}
