//! Applies a flow's [`Rewrite`] to a packet's bytes.

mod headers;
mod options;

use proxy_common::{address::Family, nat::Rewrite, reason::Step};

use crate::{
    kernel::Skb,
    packet::{IpBuilder, Packet, builder::header_len, checksum::Checksummer, icmp::Message},
};

/// Whether the IP header must be made anew: it changes family, is a fragment's, or has options.
/// Those are addressed to the proxy, and go no further. A ping goes that way too, as it is rare.
#[inline(always)]
pub fn needs_new_header(packet: &Packet, rewrite: &Rewrite) -> bool {
    packet.is(Packet::FRAGMENT | Packet::EXTRAS | Packet::ECHO)
        || rewrite.tuple.family != packet.tuple.family
}

/// For a packet whose headers keep their form.
#[inline(always)]
pub fn in_place(skb: Skb, packet: &Packet, rewrite: &Rewrite) -> Step {
    let addresses = headers::network(skb, packet, &rewrite.tuple)?;
    headers::transport(skb, packet, rewrite, addresses)
}

/// The transport header of a packet that gets a new IP header next.
#[inline(never)]
pub fn transport(
    skb: Skb,
    packet: &Packet,
    rewrite: &Rewrite,
    will_fragment: bool,
    sums: &mut Checksummer,
) -> Step {
    if !packet.is_tcp() && rewrite.tuple.family != packet.tuple.family {
        // Segmenting a list of datagrams whose headers have changed size can crash the kernel.
        skb.flatten()?;
        sums.supply(skb, packet)?;
    }
    if will_fragment && !packet.is(Packet::MORE) {
        sums.finish(skb, packet)?;
    }
    let addresses = headers::address_change(&packet.tuple, &rewrite.tuple);
    if packet.is(Packet::ECHO) {
        return headers::echo(skb, packet, &rewrite.tuple, addresses);
    }
    headers::transport(skb, packet, rewrite, addresses)
}

/// Replaces the packet's IP headers by one with this `id`.
#[inline(always)]
pub fn new_header(
    skb: Skb,
    packet: &Packet,
    rewrite: &Rewrite,
    (id, will_fragment): (u32, bool),
    header: &mut IpBuilder,
) -> Step {
    let to = &rewrite.tuple;
    header.copy(packet);
    header.address(to.family, &to.source, &to.destination);
    (header.id, header.ttl) = (id, packet.ttl - 1);
    header.is_fragment |= u8::from(will_fragment);
    header.replace_headers(skb, packet)
}

/// Writes an ICMP error anew, so that it quotes the packet as its first sender made it.
#[inline(never)]
pub fn icmp_error(
    skb: Skb,
    packet: &Packet,
    rewrite: &Rewrite,
    error: &mut Message,
    header: &mut IpBuilder,
) -> Step {
    let to = &rewrite.tuple;
    // A datagram may have gained a fragment header as well.
    let grown = header_len(
        packet.tuple.family,
        !packet.is_tcp() && to.family == Family::V4,
    );
    error.mtu = (error.mtu.saturating_add(to.family.header_len())).saturating_sub(grown);
    let quoted = &mut error.quoted;
    (quoted.ports.source, quoted.ports.destination) = (to.destination_port, to.source_port);
    quoted.seq = u32::from_be(quoted.seq)
        .wrapping_add(rewrite.echoed.seq)
        .to_be();

    // The quote is put together in the packet, which is long enough and about to be replaced.
    header.address(to.family, &to.destination, &to.source);
    header.carry(packet.tuple.protocol, quoted.len);
    let (start, len) = (packet.l3, header.len() + quoted.present);
    header.write(skb, start)?;
    skb.overwrite(start + header.len(), quoted, quoted.present)?;
    error.quote_from(skb, start, len)?;

    header.address(to.family, &to.source, &to.destination);
    error.write(skb, packet, header, len)
}
