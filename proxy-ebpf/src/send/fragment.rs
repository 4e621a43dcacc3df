//! Sends a translated packet that is too long for its link as fragments.
//!
//! A program can shorten a packet, but not copy out its tail. So it sends a clone round to its own
//! hook, and shortens the original to the first piece. The clone loses its first piece, and so on.

use proxy_common::{
    address::Macs,
    next_hop::Hop,
    reason::{
        Reason::{self, Malformed},
        Step,
    },
};

use super::{next_hop::NextHop, transmit::transmit};
use crate::{
    kernel::Skb,
    packet::{IpBuilder, Packet, headers::Ethernet, parse},
};

/// The mark of a clone on its way round. Marks do not cross into a network namespace.
pub const REST: u32 = 0x0fa1_1f7a;
/// The most that the kernel cuts from a packet at once.
const MAX_PIECE: u32 = 4088;

/// What a clone carries in its control block.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct Carried {
    interface: u32,
    macs: Macs,
    piece: u16,
    kind: u16,
}

/// A `kind` for pieces that are wrapped. There is no room for all that takes, so `macs` holds the
/// flow's handle.
const WRAPPED: u16 = u16::MAX;

/// The packet must have `header` as its IP header.
#[inline(always)]
pub fn begin(skb: Skb, packet: &Packet, header: &mut IpBuilder, next: &mut NextHop) -> Step {
    let hop = &next.hop;
    let piece = hop.mtu.saturating_sub(header.len()).min(MAX_PIECE) & !7;
    if piece == 0 {
        return Err(Reason::Fragment);
    }
    let mut carried = Carried {
        interface: hop.interface,
        macs: hop.macs,
        piece: piece as u16,
        kind: hop.kind,
    };
    if next.is_wrapped != 0 {
        let [slot, rest]: [u32; 2] = bytemuck::must_cast(next.wrapped_flow);
        (carried.macs, carried.kind) = (bytemuck::must_cast([slot, rest, 0]), WRAPPED);
    }
    skb.set_control_block(bytemuck::must_cast(carried));
    first_piece(skb, packet, header, next)
}

/// Goes on with a clone.
#[inline(never)]
pub fn resume(skb: Skb, packet: &mut Packet, header: &mut IpBuilder, next: &mut NextHop) -> Step {
    parse::network(skb, packet)?;
    let carried: Carried = bytemuck::must_cast(skb.control_block());
    let sent = u32::from(carried.piece);
    header.copy(packet);
    header.payload = header.payload.checked_sub(sent).ok_or(Malformed)?;
    (header.offset, header.is_fragment) = (header.offset + sent, 1);
    header.shape |= Packet::DIVISIBLE;
    skb.adjust_after_header(-(sent as i32))?;
    header.write(skb, packet.l3)?;
    if carried.kind == WRAPPED {
        let [slot, rest, _]: [u32; 3] = bytemuck::must_cast(carried.macs);
        next.wrapped_flow = bytemuck::must_cast([slot, rest]);
        next.find_again(packet.now)?;
    } else {
        (next.hop.interface, next.hop.macs, next.is_wrapped) = (carried.interface, carried.macs, 0);
        next.hop.kind = match carried.kind {
            Hop::UNRESOLVED | Hop::BY_ROUTE => Hop::BY_ROUTE,
            _ => Hop::DIRECT,
        };
    }
    first_piece(skb, packet, header, next)
}

#[inline(never)]
fn first_piece(skb: Skb, packet: &Packet, header: &mut IpBuilder, next: &mut NextHop) -> Step {
    let piece = u32::from(bytemuck::must_cast::<_, Carried>(skb.control_block()).piece);
    if header.payload > piece {
        if packet.l3 != 0 {
            skb.header::<Ethernet>(0).ok_or(Malformed)?.ethertype = header.family.ethertype();
        }
        skb.set_mark(REST);
        skb.clone_to_ingress()?;
        (header.payload, header.shape) = (piece, header.shape | Packet::MORE);
        skb.resize(packet.l3 + header.len() + piece)?;
        header.write(skb, packet.l3)?;
    }
    skb.set_mark(0);
    transmit(skb, packet, header.family, next)
}
