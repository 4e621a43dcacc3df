//! Puts new addresses, ports and sequence numbers into a packet.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use proxy_common::{
    address::{Address, Family, Port},
    checksum::Sum,
    reason::Reason::{self, Malformed},
};

use super::{
    Packet,
    headers::{Ipv4, Ipv6, Ports, Tcp},
    ip::Ip,
};
use crate::{kernel::Skb, work::Step};

/// What a packet becomes.
#[repr(C, align(8))]
pub struct Translation {
    pub source: Address,
    pub destination: Address,
    pub source_port: Port,
    pub destination_port: Port,
    /// Added to a TCP segment's numbers.
    pub seq_shift: u32,
    pub ack_shift: u32,
    /// The change to the checksum from options that were edited in place.
    pub edits: u32,
    pub family: Family,
}

/// Patches an IP header that keeps its form, and returns the change to the pseudo-header.
#[inline(always)]
pub fn network(skb: Skb, packet: &Packet, to: &Translation) -> Result<Sum, Reason> {
    Ok(if packet.key.family == Family::V4 {
        let ip = skb.header::<Ipv4>(packet.l3).ok_or(Malformed)?;
        ip.readdress(skb, &to.source, &to.destination)
    } else {
        let ip = skb.header::<Ipv6>(packet.l3).ok_or(Malformed)?;
        ip.readdress(skb, &to.source, &to.destination)
    })
}

#[inline(always)]
pub fn address_change(packet: &Packet, to: &Translation) -> Sum {
    Sum::ZERO
        .minus_address(&packet.key.remote)
        .minus_address(&packet.destination)
        .plus_address(&to.source)
        .plus_address(&to.destination)
}

/// Patches the TCP or UDP header. `addresses` is the change to the pseudo-header.
#[inline(always)]
pub fn transport(skb: Skb, packet: &Packet, to: &Translation, addresses: Sum) -> Step {
    let ports = skb.header::<Ports>(packet.l4).ok_or(Malformed)?;
    let mut fields = renumber(
        ports,
        [to.source_port, to.destination_port],
        Sum::ZERO.plus(to.edits),
    );
    // Only TCP is ever shifted.
    if to.seq_shift | to.ack_shift != 0 {
        let tcp = skb.header::<Tcp>(packet.l4).ok_or(Malformed)?;
        fields = shift(&mut tcp.seq, to.seq_shift, fields);
        fields = shift(&mut tcp.ack, to.ack_shift, fields);
    }
    let before = *skb.header::<u16>(packet.checksum()).ok_or(Malformed)?;
    checksum(
        skb,
        (packet.checksum(), before),
        packet.is_tcp(),
        addresses,
        fields,
    )
}

/// Writes a source and a destination port, and adds the change to `change`.
#[inline(always)]
pub fn renumber(ports: &mut Ports, new: [Port; 2], change: Sum) -> Sum {
    let (old, [source, destination]) = (ports.word(), new);
    *ports = Ports {
        source,
        destination,
    };
    change.replace(old, ports.word())
}

/// Patches the transport checksum at `offset`, which reads `before`, for changes to the
/// pseudo-header and to the `fields` that it covers.
#[inline(always)]
pub fn checksum(
    skb: Skb,
    (offset, before): (u32, u16),
    is_tcp: bool,
    addresses: Sum,
    fields: Sum,
) -> Step {
    let flags = if is_tcp { 0 } else { BPF_F_MARK_MANGLED_0 };
    skb.patch_checksum(offset, addresses, flags | BPF_F_PSEUDO_HDR)?;
    // A finished checksum moves against the change, and one left to the device moves with it and
    // needs no more. So the first call tells what a second would do, but for the two zeros.
    let after = skb.header::<u16>(offset).ok_or(Malformed)?;
    let if_finished = addresses.apply(before);
    if *after == before || matches!(if_finished, 0 | u16::MAX) || matches!(before, 0 | u16::MAX) {
        return skb.patch_checksum(offset, fields, flags);
    }
    if *after == if_finished {
        *after = match fields.apply(if_finished) {
            0 if !is_tcp => u16::MAX,
            sum => sum,
        };
    }
    Ok(())
}

/// Adds to a big-endian field, and the change to `change`.
#[inline(always)]
pub fn shift(field: &mut u32, by: u32, change: Sum) -> Sum {
    let old = *field;
    *field = u32::from_be(old).wrapping_add(by).to_be();
    change.replace(old, *field)
}
