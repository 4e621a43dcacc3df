//! A packet that leaves the node and is not the proxy's.

use proxy_common::{
    address::Protocol,
    flow::{Key, Side},
    guest::Ends,
    reason::Reason,
    tables::ListenKey,
    tcp::RST,
};

use super::{Field, OUTBOUND, RESTORED, seat};
use crate::{
    kernel::{self, Skb},
    maps,
    packet::{Packet, parse},
    work::{Step, Work},
};

/// Any reason but `NotOurs` means that the packet would be taken for a flow's, and must not leave.
#[inline(always)]
pub fn depart(skb: Skb, work: &mut Work) -> Step {
    let marks = skb.tc_index();
    skb.set_tc_index(marks & !RESTORED);
    // A tagged frame has been by on its VLAN's own device.
    if marks & OUTBOUND != 0 || skb.has_vlan_tag() != 0 {
        return Ok(());
    }
    parse::network(skb, &mut work.packet)?;
    work.now = work.recent.now();
    if work.packet.is(Packet::LATER) {
        return Ok(());
    }
    if matches!(work.packet.key.protocol, Protocol::ICMP | Protocol::ICMP6) {
        return error(skb, work);
    }
    parse::transport(skb, &mut work.packet)?;
    let is_reset = work.packet.is_tcp() && work.packet.segment.has(RST);
    // The gateway ends flows through a raw socket.
    if is_reset && kernel::is_from_raw_socket(skb) {
        return Ok(());
    }
    let was_moved = turn_round(work);
    if !seat::is_seated(work) {
        if is_reset {
            return stray_reset(work);
        }
        if !was_moved && !is_of_concern(work) {
            return Ok(());
        }
        // A successor would miss the new entry.
        if maps::settings().is_some_and(|settings| settings.is_paused(work.now)) {
            return Err(Reason::Contention);
        }
        seat::find(skb, work)?;
    }
    if let Some(guest) = maps::guest(&work.search.key) {
        guest.last_seen = work.now;
        if work.packet.is_tcp() {
            guest.send(work.packet.segment.flags);
        }
    }
    translate(skb, work, &Field::in_header(&work.packet, Field::SOURCE))
}

/// Gives the packet the key of an answer to it, and leaves that key as it is on the wire in
/// `work.search`. True if the two differ.
#[inline(always)]
fn turn_round(work: &mut Work) -> bool {
    let packet = &mut work.packet;
    let source = packet.key.remote;
    packet.key = Key {
        remote: packet.destination,
        local: source.digest(),
        remote_port: packet.key.local_port,
        local_port: packet.key.remote_port,
        ..packet.key
    };
    packet.destination = source;
    work.search.key = packet.key;
    let Some(moved) = maps::moved(&packet.key) else {
        return false;
    };
    work.search.key.local_port = moved.port;
    true
}

/// Whether a flow could have its tuple, or its answers could be taken for a client's packets.
#[inline(never)]
fn is_of_concern(work: &mut Work) -> bool {
    let key = &work.packet.key;
    let ends = Ends::new(key.remote, work.packet.destination);
    let port = ListenKey {
        port: key.local_port,
        protocol: key.protocol,
        zero: 0,
    };
    let could_clash = maps::WATCHED.get_ptr(ends).is_some()
        || (maps::listener(&port).is_some() && work.recent.is_local(&work.packet.destination));
    // An answer to a client on the node goes through the stack, which may not keep its mark.
    could_clash && seat::live_holder(key) != Some(Side::CLIENT)
}

/// A RST opens nothing, so it is given no tuple.
#[inline(always)]
fn stray_reset(work: &Work) -> Step {
    match seat::live_holder(&work.packet.key) {
        Some(Side::TARGET) => Err(Reason::NoFlow),
        _ => Ok(()),
    }
}

/// An ICMP error about a packet that a moved guest was sent.
#[inline(never)]
fn error(skb: Skb, work: &mut Work) -> Step {
    work.message.read(skb, &mut work.packet, &mut work.quoted)?;
    if turn_round(work) && seat::is_seated(work) {
        return translate(skb, work, &Field::in_quote(work, Field::DESTINATION));
    }
    Ok(())
}

#[inline(always)]
fn translate(skb: Skb, work: &Work, field: &Field) -> Step {
    let (inner, wire) = (work.packet.key.local_port, work.search.key.local_port);
    skb.set_tc_index(skb.tc_index() | OUTBOUND);
    field.replace(skb, inner, wire)
}
