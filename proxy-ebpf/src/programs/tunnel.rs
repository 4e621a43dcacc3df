//! A packet for the tunnel's address and port. Once unwrapped, it takes [the usual way](super::forward).

use proxy_common::{
    flow::Direction,
    maps::ServiceId,
    reason::{Reason, Step},
    tunnel::Header,
};

use super::scratch::Scratch;
use crate::{
    classify::tunnel::check_seal,
    kernel::Skb,
    maps,
    packet::{Packet, parse, wrapper},
    track,
};

/// It leaves only a later fragment's seal unchecked, since that has no ports to check it against.
#[inline(never)]
pub fn unwrap(skb: Skb, scratch: &mut Scratch) -> Step {
    let packet = &mut scratch.packet;
    (scratch.service, scratch.handle.direction) = (ServiceId::KNOWN, Direction::ORIGINAL);
    wrapper::take_off(skb, packet)?;
    if packet.wrapper.has(Header::PRIMER) {
        return Err(Reason::Primer);
    }
    packet.tuple.zone = packet.wrapper.mtu();
    if packet.is_icmp() {
        parse::echo(skb, packet)?;
    }
    parse::transport(skb, packet)?;
    if packet.is(Packet::LATER) {
        return Ok(());
    }
    if let Err(reason) = check_seal(&packet.wrapper, &packet.tuple) {
        if let Some(frontend) = maps::frontend(packet.frontend()) {
            scratch.service = frontend.service;
        }
        return Err(reason);
    }
    if packet.wrapper.has(Header::CLOSE) {
        track::tunnel::close(packet);
        return Err(Reason::Closed);
    }
    Ok(())
}

/// Whether an ICMP packet may be part of a flow, which only a Pod's ping opens.
#[inline(never)]
pub fn is_answer_to_ping(skb: Skb, packet: &mut Packet) -> bool {
    maps::floating(&packet.tuple.destination).is_some()
        && parse::echo(skb, packet).is_ok()
        && (packet.is(Packet::LATER) || !packet.is_echo_request())
}
