//! Sends a translated packet that is too long for its link as fragments.
//!
//! A program can shorten a packet, but not copy out its tail. So it sends a clone round to its own
//! hook, and shortens the original to the first piece. The clone loses its first piece, and so on.

use proxy_common::{
    address::Macs,
    next_hop::Hop,
    reason::Reason::{self, Malformed},
};

use super::{
    Packet,
    headers::{Ethernet, ethertype},
    parse,
    send::send,
};
use crate::{
    kernel::Skb,
    work::{Step, Work},
};

/// The mark of a clone on its way round. Marks do not cross into a network namespace.
pub const CLONE: u32 = 0x0fa1_1f7a;
/// The most that the kernel cuts from a packet at once.
const MAX_PIECE: u32 = 4088;

/// What a clone carries in its control block.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Note {
    interface: u32,
    macs: Macs,
    piece: u16,
    kind: u16,
}

/// The packet must have `work.envelope` as its header.
#[inline(always)]
pub fn begin(skb: Skb, work: &mut Work) -> Step {
    let piece = work
        .hop
        .mtu
        .saturating_sub(work.envelope.len())
        .min(MAX_PIECE)
        & !7;
    if piece == 0 {
        return Err(Reason::Fragment);
    }
    let Hop {
        interface,
        macs,
        kind,
        ..
    } = work.hop;
    skb.set_note(bytemuck::must_cast(Note {
        interface,
        macs,
        piece: piece as u16,
        kind,
    }));
    first_piece(skb, work)
}

/// Goes on with a clone.
#[inline(never)]
pub fn resume(skb: Skb, work: &mut Work) -> Step {
    parse::network(skb, &mut work.packet)?;
    let note: Note = bytemuck::must_cast(skb.note());
    let (envelope, sent) = (&mut work.envelope, u32::from(note.piece));
    envelope.copy(&work.packet);
    envelope.payload = envelope.payload.checked_sub(sent).ok_or(Malformed)?;
    (envelope.offset, envelope.in_pieces) = (envelope.offset + sent, 1);
    envelope.shape |= Packet::DIVISIBLE;
    skb.adjust_after_header(-(sent as i32))?;
    envelope.write(skb, work.packet.l3)?;
    let kind = if note.kind == Hop::UNRESOLVED || note.kind == Hop::BY_ROUTE {
        Hop::BY_ROUTE
    } else {
        Hop::DIRECT
    };
    (work.hop.interface, work.hop.macs, work.hop.kind) = (note.interface, note.macs, kind);
    first_piece(skb, work)
}

#[inline(never)]
fn first_piece(skb: Skb, work: &mut Work) -> Step {
    let (envelope, l3) = (&mut work.envelope, work.packet.l3);
    let piece = u32::from(bytemuck::must_cast::<_, Note>(skb.note()).piece);
    if envelope.payload > piece {
        if l3 != 0 {
            skb.header::<Ethernet>(0).ok_or(Malformed)?.ethertype = ethertype(envelope.family);
        }
        skb.set_mark(CLONE);
        skb.clone_to_ingress()?;
        (envelope.payload, envelope.shape) = (piece, envelope.shape | Packet::MORE);
        skb.resize(l3 + envelope.len() + piece)?;
        envelope.write(skb, l3)?;
    }
    skb.set_mark(0);
    send(skb, &work.packet, envelope.family, &work.hop)
}
