//! From bytes to a [`Packet`]. What cannot be read is left to the stack, which has its own checks.

use proxy_common::{
    address::{Address, Family, Macs, Protocol},
    reason::Reason::NotOurs,
    tcp::Segment,
};

use super::{
    Packet,
    headers::{ETHERTYPE_V4, ETHERTYPE_V6, Ethernet, Ipv4, Ipv6, Ports, Tcp, Udp},
};
use crate::{kernel::Skb, work::Step};

const PACKET_HOST: u32 = 0;

/// `packet.l3` must be set.
#[inline(always)]
pub fn parse(skb: Skb, packet: &mut Packet) -> Step {
    // A tagged frame comes by again on its VLAN's own device.
    if skb.kind() != PACKET_HOST || skb.has_vlan_tag() != 0 {
        return Err(NotOurs);
    }
    packet.return_macs = if packet.l3 == 0 {
        Macs::default()
    } else {
        skb.header::<Ethernet>(0).ok_or(NotOurs)?.macs.reversed()
    };
    match skb.ethertype() as u16 {
        ETHERTYPE_V4 => ipv4(skb, packet)?,
        ETHERTYPE_V6 => ipv6(skb, packet)?,
        _ => return Err(NotOurs),
    }
    match packet.key.protocol {
        Protocol::TCP => tcp(skb, packet)?,
        Protocol::UDP => udp(skb, packet)?,
        _ => return Err(NotOurs),
    }
    let end = packet.l3 + packet.len;
    if packet.data > end || end > skb.len() {
        return Err(NotOurs);
    }
    packet.segment.payload = end - packet.data;
    Ok(())
}

#[inline(always)]
fn ipv4(skb: Skb, packet: &mut Packet) -> Step {
    let ip = skb.pulled::<Ipv4>(packet.l3).ok_or(NotOurs)?;
    if !(0x45..=0x4f).contains(&ip.version_and_len) || ip.fragment & Ipv4::OFFSET != 0 {
        return Err(NotOurs);
    }
    packet.key.family = Family::V4;
    packet.key.protocol = ip.protocol;
    packet.key.remote = Address::from_v4(ip.source);
    packet.destination = Address::from_v4(ip.destination);
    packet.key.local = packet.destination.digest();
    packet.ttl = ip.ttl;
    packet.is_fragment = (ip.fragment & Ipv4::MORE_FRAGMENTS != 0).into();
    packet.l4 = packet.l3 + u32::from(ip.version_and_len & 15) * 4;
    packet.len = length(skb, packet, ip.total_len, 0);
    Ok(())
}

#[inline(always)]
fn ipv6(skb: Skb, packet: &mut Packet) -> Step {
    let ip = skb.pulled::<Ipv6>(packet.l3).ok_or(NotOurs)?;
    if u32::from_be(ip.version_and_flow) >> 28 != 6 || ip.source.is_v4() || ip.destination.is_v4() {
        return Err(NotOurs);
    }
    packet.key.family = Family::V6;
    packet.key.protocol = ip.next;
    packet.key.remote = ip.source;
    packet.destination = ip.destination;
    packet.key.local = packet.destination.digest();
    packet.ttl = ip.hop_limit;
    packet.is_fragment = 0;
    packet.l4 = packet.l3 + 40;
    packet.len = length(skb, packet, ip.payload_len, 40);
    Ok(())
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
    ports(&tcp.ports, packet);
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
    ports(&skb.pulled::<Udp>(packet.l4).ok_or(NotOurs)?.ports, packet);
    packet.data = packet.l4 + 8;
    Ok(())
}

#[inline(always)]
fn ports(ports: &Ports, packet: &mut Packet) {
    packet.key.remote_port = ports.source;
    packet.key.local_port = ports.destination;
}
