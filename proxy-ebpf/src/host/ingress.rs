//! A packet that arrives for a host connection gets that connection's inner port back.

use proxy_common::address::Port;

use super::{connections, marks::RESTORED, port_field::PortField};
use crate::{
    kernel::Skb,
    maps::{HOST_CONNS, Lookup},
    packet::{Packet, icmp::Message},
};

/// For a TCP or UDP packet of no flow. True if it is a host connection's.
#[inline(always)]
pub fn claim(skb: Skb, packet: &Packet) -> bool {
    connections::is_enabled() && deliver(skb, packet)
}

#[inline(never)]
fn deliver(skb: Skb, packet: &Packet) -> bool {
    let Some(connection) = HOST_CONNS.lookup(&packet.tuple) else {
        return false;
    };
    // A bare SYN begins another connection: a client's, or one that a server here will answer.
    if connection.has_expired(packet.tuple.protocol, packet.now) || packet.is_syn() {
        return false;
    }
    connection.last_seen = packet.now;
    if packet.is_tcp() {
        connection.receive(packet.segment.flags);
    }
    let field = PortField::in_header(packet, PortField::DESTINATION);
    restore(skb, &field, packet.tuple.destination_port, connection.port);
    true
}

/// For an ICMP error about a packet of no flow.
#[inline(never)]
pub fn claim_icmp_error(skb: Skb, packet: &Packet, error: &Message) {
    if connections::is_enabled()
        && let Some(connection) = HOST_CONNS.lookup(&packet.tuple)
    {
        let field = PortField::in_quote(packet, error, PortField::SOURCE);
        restore(skb, &field, packet.tuple.destination_port, connection.port);
    }
}

#[inline(always)]
fn restore(skb: Skb, field: &PortField, wire: Port, inner: Port) {
    // This fails only for lack of memory, and the packet then finds no socket.
    let _ = field.replace(skb, wire, inner);
    skb.set_tc_index(skb.tc_index() | RESTORED);
}
