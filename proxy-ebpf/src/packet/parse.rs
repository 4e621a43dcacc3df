//! From bytes to a [`Packet`]. What cannot be read is left to the stack, which has its own checks.

use core::hint::cold_path;

use proxy_common::{
    address::{Family, Macs, Port, Protocol},
    flow::tcp::Segment,
    reason::{Reason::NotOurs, Step},
};

use super::{
    headers::{ETHERTYPE_V4, ETHERTYPE_V6, Echo, Extension, Ipv4, Ipv6, Tcp, Udp},
    parsed::Packet,
};
use crate::kernel::{self, Round, Skb};

const PACKET_HOST: u32 = 0;
const PACKET_OTHERHOST: u32 = 3;
const VLAN_ID: u32 = 0xfff;
const MAX_EXTENSIONS: u32 = 6;
/// Keeps every header within the reach of [`Skb::header`].
const MAX_L4: u32 = 896;

/// A tagged frame comes by again on its VLAN's own device, unless its tag only gives a priority.
#[inline(always)]
pub fn is_for_this_device(skb: Skb) -> bool {
    skb.kind() == PACKET_HOST && (skb.has_vlan_tag() == 0 || skb.vlan_tag() & VLAN_ID == 0)
}

#[inline(always)]
pub fn is_for_another_host(skb: Skb) -> bool {
    skb.kind() == PACKET_OTHERHOST
}

/// Whether the packet came from the neighbour that a frame with `macs` goes to.
#[inline(always)]
pub fn is_from(skb: Skb, packet: &Packet, macs: &Macs) -> bool {
    packet.l3 != 0 && (skb.header(0)).is_some_and(|frame| macs.answers(frame))
}

/// Reads the IP headers. `packet.l3` must be set.
#[inline(always)]
pub fn network(skb: Skb, packet: &mut Packet) -> Step {
    match skb.ethertype() as u16 {
        ETHERTYPE_V4 => ipv4(skb, packet)?,
        ETHERTYPE_V6 => ipv6(skb, packet)?,
        _ => return Err(NotOurs),
    }
    let end = packet.l3 + packet.len;
    if packet.l4 > end || end > skb.len() {
        return Err(NotOurs);
    }
    Ok(())
}

/// Reads the TCP or UDP header, which a later fragment lacks.
#[inline(always)]
pub fn transport(skb: Skb, packet: &mut Packet) -> Step {
    packet.options.are_read = 0;
    match packet.tuple.protocol {
        Protocol::TCP | Protocol::UDP if packet.is(Packet::LATER) => packet.data = packet.l4,
        Protocol::TCP => tcp(skb, packet)?,
        Protocol::UDP => udp(skb, packet)?,
        _ if packet.is(Packet::ECHO) => {}
        _ => return Err(NotOurs),
    }
    packet.segment.payload = (packet.l3 + packet.len)
        .checked_sub(packet.data)
        .ok_or(NotOurs)?;
    Ok(())
}

/// Lets [`transport`] take an ICMP packet that is a ping, the answer to one, or a later fragment.
#[inline(never)]
pub fn echo(skb: Skb, packet: &mut Packet) -> Step {
    let tuple = &mut packet.tuple;
    if tuple.protocol != tuple.family.icmp() {
        return Err(NotOurs);
    }
    packet.data = packet.l4;
    if packet.shape & Packet::LATER == 0 {
        let echo = skb.pulled::<Echo>(packet.l4).ok_or(NotOurs)?;
        let (request, reply) = Echo::kinds(tuple.family);
        (tuple.source_port, tuple.destination_port) = match echo.kind {
            kind if kind == request => (echo.id, Port(0)),
            kind if kind == reply => (Port(0), echo.id),
            _ => return Err(NotOurs),
        };
        packet.segment.flags = echo.kind;
        packet.data += size_of::<Echo>() as u32;
    }
    packet.shape |= Packet::ECHO;
    Ok(())
}

#[inline(always)]
fn ipv4(skb: Skb, packet: &mut Packet) -> Step {
    let ip = skb.pulled::<Ipv4>(packet.l3).ok_or(NotOurs)?;
    packet.tuple.set_kind(ip.protocol, Family::V4);
    packet.tuple.set_v4(ip.source, ip.destination);
    (packet.ttl, packet.class, packet.id) = (ip.ttl, ip.tos, u16::from_be(ip.id).into());
    packet.l4 = packet.l3 + Family::V4.header_len();
    packet.len = length(skb, packet, ip.total_len, 0);
    let fragment = u16::from_be(ip.fragment);
    packet.shape = flag(fragment & Ipv4::DONT_FRAGMENT == 0, Packet::DIVISIBLE);
    (packet.offset, packet.flow_label) = (0, 0);
    if ip.version_and_len != 0x45 || fragment & (Ipv4::OFFSET | Ipv4::MORE_FRAGMENTS) != 0 {
        cold_path();
        return ipv4_extras(packet, ip.version_and_len.wrapping_sub(0x40), fragment);
    }
    Ok(())
}

/// For a header of this many `words` that has options, or is a fragment's.
#[inline(never)]
fn ipv4_extras(packet: &mut Packet, words: u8, fragment: u16) -> Step {
    if !(5..=15).contains(&words) {
        return Err(NotOurs);
    }
    packet.l4 = packet.l3 + u32::from(words) * 4;
    packet.shape |= flag(words > 5, Packet::EXTRAS);
    place(
        packet,
        (fragment & Ipv4::OFFSET) * 8,
        fragment & Ipv4::MORE_FRAGMENTS != 0,
    );
    Ok(())
}

#[inline(always)]
fn ipv6(skb: Skb, packet: &mut Packet) -> Step {
    let ip = skb.pulled::<Ipv6>(packet.l3).ok_or(NotOurs)?;
    let first = u32::from_be(ip.version_and_flow);
    if first >> 28 != 6 || ip.source.is_v4() || ip.destination.is_v4() {
        return Err(NotOurs);
    }
    packet.tuple.set_kind(ip.next, Family::V6);
    packet.tuple.source = ip.source;
    packet.tuple.destination = ip.destination;
    (packet.ttl, packet.class, packet.offset) = (ip.hop_limit, (first >> 20) as u8, 0);
    packet.flow_label = first & 0xf_ffff;
    packet.l4 = packet.l3 + Family::V6.header_len();
    packet.len = length(skb, packet, ip.payload_len, Family::V6.header_len());
    // No IPv6 sender can be told to go below this size.
    packet.shape = flag(packet.len <= Ipv6::MIN_MTU, Packet::DIVISIBLE);
    if !matches!(packet.tuple.protocol, Protocol::TCP | Protocol::UDP) {
        cold_path();
        kernel::repeat(MAX_EXTENSIONS, (skb, packet), extension);
    }
    Ok(())
}

/// Steps over one extension header. It stops at any that asks for more than that.
extern "C" fn extension(_: u32, (skb, packet): &mut (Skb, &mut Packet)) -> Round {
    let mut header = Extension::default();
    if packet.is(Packet::FRAGMENT) || skb.load(packet.l4, &mut header, 8).is_err() {
        return Round::Done;
    }
    let mut end = packet.l4 + (u32::from(header.len) + 1) * 8;
    let detail = u16::from_be(header.detail);
    match packet.tuple.protocol {
        Extension::HOP_BY_HOP | Extension::DESTINATION => {}
        // Only with no segment left is this its last stop.
        Extension::ROUTING if detail & 0xff == 0 => {}
        Extension::FRAGMENT => {
            (end, packet.id) = (packet.l4 + 8, u32::from_be(header.id));
            place(packet, detail & !7, detail & 1 != 0);
        }
        _ => return Round::Done,
    }
    if end > MAX_L4 {
        return Round::Done;
    }
    (packet.l4, packet.tuple.protocol) = (end, header.next);
    packet.shape |= Packet::EXTRAS;
    Round::Again
}

#[inline(always)]
fn place(packet: &mut Packet, offset: u16, more: bool) {
    packet.offset = offset.into();
    packet.shape |= flag(more, Packet::MORE | Packet::DIVISIBLE)
        | flag(offset != 0, Packet::LATER | Packet::DIVISIBLE);
}

#[inline(always)]
fn flag(set: bool, bits: u8) -> u8 {
    u8::from(set) * bits
}

/// A GSO packet over 64 kB has zero in its length field.
#[inline(always)]
fn length(skb: Skb, packet: &Packet, field: u16, uncounted: u32) -> u32 {
    if field == 0 && skb.segment_size() != 0 {
        skb.len() - packet.l3
    } else {
        u32::from(u16::from_be(field)) + uncounted
    }
}

#[inline(always)]
fn tcp(skb: Skb, packet: &mut Packet) -> Step {
    let tcp = skb.pulled::<Tcp>(packet.l4).ok_or(NotOurs)?;
    let header_len = u32::from(tcp.header_len >> 4) * 4;
    if header_len < 20 {
        return Err(NotOurs);
    }
    packet.tuple.set_ports(tcp.ports.word());
    packet.data = packet.l4 + header_len;
    packet.segment = Segment {
        seq: u32::from_be(tcp.seq),
        ack: u32::from_be(tcp.ack),
        payload: 0,
        window: u16::from_be(tcp.window),
        flags: tcp.flags,
        scale: 0,
    };
    Ok(())
}

#[inline(always)]
fn udp(skb: Skb, packet: &mut Packet) -> Step {
    let udp = skb.pulled::<Udp>(packet.l4).ok_or(NotOurs)?;
    packet.tuple.set_ports(udp.ports.word());
    packet.data = packet.l4 + 8;
    Ok(())
}
