//! A packet that leaves the node and is not the proxy's. Its connection is recorded, and remapped
//! if a flow has its port.

use proxy_common::{
    flow::{Direction, Phase, Tuple},
    host::AddressPair,
    reason::{Reason, Step},
};

use super::{
    filter,
    marks::{OUTBOUND, RESTORED},
    port_field::PortField,
    remap::Mapping,
};
use crate::{
    kernel::{self, Skb},
    maps::{self, HOST_CONNS, Lookup, WATCHED},
    packet::{Packet, icmp::Message, parse},
    table::index,
};

/// Any reason but `NotOurs` means that the packet would be taken for a flow's, and must not leave.
#[inline(always)]
pub fn handle(skb: Skb, packet: &mut Packet, mapping: &mut Mapping, error: &mut Message) -> Step {
    let marks = skb.tc_index();
    skb.set_tc_index(marks & !RESTORED);
    // A tagged frame has been by on its VLAN's own device.
    if marks & OUTBOUND != 0 || skb.has_vlan_tag() != 0 {
        return Ok(());
    }
    parse::network(skb, packet)?;
    if packet.is(Packet::LATER) {
        return Ok(());
    }
    if packet.is_icmp() {
        return icmp_error(skb, packet, mapping, error);
    }
    parse::transport(skb, packet)?;
    if filter::lets_out(&packet.tuple) {
        return Ok(());
    }
    // The gateway ends flows through a raw socket.
    if packet.is_reset() && kernel::is_from_raw_socket(skb) {
        return Ok(());
    }
    let was_remapped = mapping.recall(packet);
    if !mapping.is_recorded() {
        // A RST opens nothing, so it is given no tuple.
        if packet.is_reset() {
            return match live_flow(&mapping.inner) {
                Some(Direction::REPLY) => Err(Reason::NoFlow),
                _ => Ok(()),
            };
        }
        if !was_remapped && !could_clash(&mapping.inner) {
            return Ok(());
        }
        // A migration would miss the new entry.
        if maps::settings().is_some_and(|settings| settings.is_paused(packet.now)) {
            return Err(Reason::Contention);
        }
        mapping.record(skb)?;
    }
    if let Some(connection) = HOST_CONNS.lookup(&mapping.wire) {
        connection.last_seen = packet.now;
        if packet.is_tcp() {
            connection.send(packet.segment.flags);
        }
    }
    translate(
        skb,
        mapping,
        &PortField::in_header(packet, PortField::SOURCE),
    )
}

/// Whether a flow could have this reply tuple, or packets with it could be taken for a client's.
#[inline(never)]
fn could_clash(reply: &Tuple) -> bool {
    let is_in_reach = WATCHED.lookup(&AddressPair::of(reply)).is_some() || maps::is_served(reply);
    // An answer to a client on the node goes through the stack, which may not keep its mark.
    is_in_reach && live_flow(reply) != Some(Direction::ORIGINAL)
}

/// The direction in which a flow has this tuple, unless that flow has closed.
#[inline(always)]
fn live_flow(tuple: &Tuple) -> Option<Direction> {
    let (slot, handle) = index::find(tuple)?;
    (kernel::load(&slot.flow.state).phase() != Phase::CLOSED).then_some(handle.direction)
}

/// An ICMP error about a packet that a remapped connection was sent.
#[inline(never)]
fn icmp_error(skb: Skb, packet: &mut Packet, mapping: &mut Mapping, error: &mut Message) -> Step {
    error.read(skb, packet)?;
    if mapping.recall(packet) && mapping.is_recorded() {
        let field = PortField::in_quote(packet, error, PortField::DESTINATION);
        return translate(skb, mapping, &field);
    }
    Ok(())
}

#[inline(always)]
fn translate(skb: Skb, mapping: &Mapping, field: &PortField) -> Step {
    skb.set_tc_index(skb.tc_index() | OUTBOUND);
    field.replace(
        skb,
        mapping.inner.destination_port,
        mapping.wire.destination_port,
    )
}
