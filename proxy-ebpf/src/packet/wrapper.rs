//! Puts the tunnel's headers on a packet, and takes them off: see `proxy_common::tunnel`.

use proxy_common::{
    address::{Address, Family, Port, Protocol},
    reason::{Reason::Malformed, Step},
    tunnel::{self, Header},
};

use super::{
    builder::IpBuilder,
    headers::{Ports, Udp},
    parse,
    parsed::Packet,
};
use crate::kernel::Skb;

/// The bits of the traffic class that are not ECN. Nobody would carry a mark of congestion inward.
const DSCP: u8 = 0xfc;

/// The outer headers of a packet that is about to be wrapped.
#[repr(C)]
pub struct Wrapper {
    ip: IpBuilder,
    datagram: Datagram,
}

#[repr(C)]
struct Datagram {
    udp: Udp,
    header: Header,
}

impl Datagram {
    const LEN: u32 = (size_of::<Udp>() + size_of::<Header>()) as u32;
}

impl Wrapper {
    #[inline(always)]
    pub fn address(&mut self, family: Family, from: (&Address, Port), to: (&Address, Port)) {
        self.ip.address(family, from.0, to.0);
        self.datagram.udp.ports = Ports {
            source: from.1,
            destination: to.1,
        };
    }

    #[inline(always)]
    pub fn header(&mut self) -> &mut Header {
        &mut self.datagram.header
    }

    /// The outer checksum is zero in both families (RFC 6935), since the inner ones cover the payload.
    #[inline(never)]
    pub fn put_on(&mut self, skb: Skb, packet: &Packet) -> Step {
        let len = skb.len() - packet.l3 + Datagram::LEN;
        skb.encapsulate(self.ip.family, tunnel::overhead(self.ip.family))?;
        self.ip.carry(Protocol::UDP, len);
        self.ip.class = packet.class & DSCP;
        self.ip.write(skb, packet.l3)?;
        (self.datagram.udp.len, self.datagram.udp.checksum) = ((len as u16).to_be(), 0);
        self.write_datagram(skb, packet)
    }

    /// Writes what follows the outer IP header, for which [`Self::put_on`] has made room.
    #[inline(always)]
    pub fn write_datagram(&self, skb: Skb, packet: &Packet) -> Step {
        skb.overwrite(packet.l3 + self.ip.len(), &self.datagram, Datagram::LEN)
    }
}

/// The ports of a packet that could be a wrapped one. Only its IP header need have been read.
#[inline(always)]
pub fn outer_ports(skb: Skb, packet: &Packet) -> Option<(Port, Port)> {
    if packet.tuple.protocol != Protocol::UDP || packet.is(Packet::FRAGMENT | Packet::EXTRAS) {
        return None;
    }
    let ports = &skb.pulled::<Udp>(packet.l4)?.ports;
    Some((ports.source, ports.destination))
}

/// Makes `packet` the inner one, with its IP headers read. From here on it must not go to a stack
/// unchecked, so it counts as unwrapped also if this fails.
#[inline(never)]
pub fn take_off(skb: Skb, packet: &mut Packet) -> Step {
    let step = unwrap(skb, packet);
    packet.shape |= Packet::UNWRAPPED;
    step.map_err(|_| Malformed)
}

#[inline(always)]
fn unwrap(skb: Skb, packet: &mut Packet) -> Step {
    let family = packet.tuple.family;
    let Datagram { udp, header } = skb.pulled::<Datagram>(packet.l4).ok_or(Malformed)?;
    packet.wrapper = *header;
    (packet.peer.address, packet.peer.port) = (packet.tuple.source, udp.ports.source);
    (packet.peer.stamp, packet.peer.pod) = (header.stamp(), header.pod());
    if !header.is_sound(family) {
        return Err(Malformed);
    }
    skb.decapsulate(tunnel::overhead(family))?;
    parse::network(skb, packet)?;
    // A device may have merged several datagrams, and not the segments inside them.
    if skb.segment_size() != 0 && packet.l3 + packet.len != skb.len() {
        return Err(Malformed);
    }
    Ok(())
}
