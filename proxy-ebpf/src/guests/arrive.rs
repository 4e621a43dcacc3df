//! A packet that comes for a guest.

use proxy_common::address::Port;

use super::{Field, OUTBOUND, RESTORED};
use crate::{kernel::Skb, maps, work::Work};

/// Whether an earlier hook has given the packet to a guest. Clears a mark from another namespace.
#[inline(always)]
pub fn is_settled(skb: Skb) -> bool {
    let marks = skb.tc_index();
    if marks & (OUTBOUND | RESTORED) == 0 || !super::are_expected() {
        return false;
    }
    skb.set_tc_index(marks & !OUTBOUND);
    marks & RESTORED != 0
}

/// Notes a TCP or UDP packet of no flow, and readies it for the stack. True if it is a guest's.
#[inline(never)]
pub fn packet(skb: Skb, work: &Work) -> bool {
    let packet = &work.packet;
    let Some(guest) = maps::guest(&packet.key) else {
        return false;
    };
    // A bare SYN begins another connection: a client's, or one that a server here will answer.
    if guest.has_expired(packet.key.protocol, work.now)
        || (packet.is_tcp() && packet.segment.is_request())
    {
        return false;
    }
    guest.last_seen = work.now;
    if packet.is_tcp() {
        guest.receive(packet.segment.flags);
    }
    let field = Field::in_header(packet, Field::DESTINATION);
    restore(skb, &field, packet.key.local_port, guest.port);
    true
}

/// An ICMP error about a packet of no flow.
#[inline(never)]
pub fn error(skb: Skb, work: &Work) {
    let key = &work.packet.key;
    if let Some(guest) = maps::guest(key) {
        let field = Field::in_quote(work, Field::SOURCE);
        restore(skb, &field, key.local_port, guest.port);
    }
}

#[inline(always)]
fn restore(skb: Skb, field: &Field, wire: Port, inner: Port) {
    // This fails only for lack of memory, and the packet then finds no socket.
    let _ = field.replace(skb, wire, inner);
    skb.set_tc_index(skb.tc_index() | RESTORED);
}
