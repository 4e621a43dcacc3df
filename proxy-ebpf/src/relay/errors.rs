//! An ICMP error about a packet that the proxy sent goes on to whoever sent that packet first.

use proxy_common::{
    address::Family,
    checksum::Sum,
    flow::{Flow, Side},
    reason::Reason,
    state::{Ending, Phase, State},
};

use crate::{
    flow::{index, life},
    guests,
    kernel::{self, Skb},
    maps,
    packet::{
        envelope::header_len,
        icmp::{self, Complaint},
        send::send,
    },
    work::{Step, Work},
};

#[inline(never)]
pub fn relay(skb: Skb, work: &mut Work) -> Step {
    let (family, from) = (work.packet.key.family, work.packet.key.remote);
    let covered = Sum::pseudo_header(
        &from,
        &work.packet.destination,
        icmp::protocol(family),
        work.packet.transport_len(),
    );
    work.message.read(skb, &mut work.packet, &mut work.quoted)?;
    let Some(handle) = index::find(&work.packet.key) else {
        if guests::are_expected() {
            guests::arrive::error(skb, work);
        }
        return Err(Reason::NotOurs);
    };
    work.handle = handle;
    let flow = maps::flow(work.handle.slot).ok_or(Reason::NotOurs)?;
    let state = super::address(flow, work)?;
    if !state.is_live() {
        return Err(if guests::is_moved(&work.packet.key) {
            Reason::FlowEnded
        } else {
            Reason::NotOurs
        });
    }
    // The error is written anew, which would hide any damage to it.
    let seed = if family == Family::V4 {
        Sum::ZERO
    } else {
        covered
    };
    if work.adder.field(skb, &work.packet, seed)? != 0 {
        return Err(Reason::Malformed);
    }
    conclude(flow, work);
    if work.hop.interface == 0 {
        return Err(super::stranded(flow, work));
    }
    pass_on(skb, work)
}

/// A client gives up on a target that it cannot reach at all. Once the target has answered, an
/// error ends nothing (RFC 5382, REQ-10).
#[inline(never)]
fn conclude(flow: &mut Flow, work: &Work) {
    let (state, complaint) = (kernel::load(&flow.state), work.message.complaint);
    let syn = flow.tcp.acked[Side::TARGET.index()]
        .wrapping_sub(1)
        .wrapping_add(flow.tcp.seq_shift);
    if work.handle.side == Side::TARGET
        && complaint.is_unreachable()
        && state.phase() == Phase::OPENING
        && !state.has_any(State::ANSWERED)
        && (!work.packet.is_tcp() || u32::from_be(work.quoted.seq) == syn)
    {
        let ending = if complaint == Complaint::REFUSAL {
            Ending::REFUSED
        } else {
            Ending::UNREACHABLE
        };
        life::end(flow, work.handle.slot, state, ending, work.now);
    }
}

/// Quotes the packet as its first sender made it.
#[inline(never)]
fn pass_on(skb: Skb, work: &mut Work) -> Step {
    let Work {
        packet,
        translation: to,
        quoted,
        envelope,
        message,
        ..
    } = work;
    // A datagram may have gained a fragment header as well.
    let grown = header_len(
        packet.key.family,
        !packet.is_tcp() && to.family == Family::V4,
    );
    message.mtu = message
        .mtu
        .saturating_add(to.family.header_len())
        .saturating_sub(grown);
    (quoted.ports.source, quoted.ports.destination) = (to.destination_port, to.source_port);
    quoted.seq = u32::from_be(quoted.seq).wrapping_add(to.ack_shift).to_be();

    // The quote is put together in the packet, which is long enough and about to be replaced.
    envelope.address(to.family, &to.destination, &to.source);
    envelope.carry(packet.key.protocol, quoted.len);
    let (start, len) = (packet.l3, envelope.len() + quoted.present);
    envelope.write(skb, start)?;
    skb.overwrite(start + envelope.len(), quoted, quoted.present)?;
    message.quote = [0; _];
    skb.load(start, &mut message.quote, len)?;

    envelope.address(to.family, &to.source, &to.destination);
    message.write(skb, packet, envelope, len)?;
    send(skb, packet, to.family, &work.hop)
}
