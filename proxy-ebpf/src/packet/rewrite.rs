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
    if packet.key.family == Family::V4 {
        let ip = skb.header::<Ipv4>(packet.l3).ok_or(Malformed)?;
        let (source, destination) = (to.source.v4(), to.destination.v4());
        let change = Sum::ZERO
            .replace(ip.source, source)
            .replace(ip.destination, destination);
        (ip.source, ip.destination) = (source, destination);
        ip.ttl -= 1;
        ip.checksum = change.minus(0x0100_u16.to_be().into()).apply(ip.checksum);
        return Ok(change);
    }
    let ip = skb.header::<Ipv6>(packet.l3).ok_or(Malformed)?;
    let change = address_change(packet, to);
    (ip.source, ip.destination) = (to.source, to.destination);
    ip.hop_limit -= 1;
    // No header checksum offsets these changes.
    skb.note_change(change.minus(1_u16.to_be().into()));
    Ok(change)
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
    let mut fields = Sum::ZERO
        .plus(to.edits)
        .replace(ports.source.0.into(), to.source_port.0.into())
        .replace(ports.destination.0.into(), to.destination_port.0.into());
    (ports.source, ports.destination) = (to.source_port, to.destination_port);
    // Only TCP is ever shifted.
    if to.seq_shift | to.ack_shift != 0 {
        let tcp = skb.header::<Tcp>(packet.l4).ok_or(Malformed)?;
        fields = shift(&mut tcp.seq, to.seq_shift, fields);
        fields = shift(&mut tcp.ack, to.ack_shift, fields);
    }
    let flags = if packet.is_tcp() {
        0
    } else {
        BPF_F_MARK_MANGLED_0
    };
    let field = || skb.header::<u16>(packet.checksum()).ok_or(Malformed);
    let before = *field()?;
    skb.patch_checksum(packet.checksum(), addresses, flags | BPF_F_PSEUDO_HDR)?;
    // A finished checksum moves against the change, and one left to the device moves with it and
    // needs no more. So the first call tells what a second would do, but for the two zeros.
    let after = field()?;
    let if_finished = addresses.apply(before);
    if *after == before || matches!(if_finished, 0 | u16::MAX) || matches!(before, 0 | u16::MAX) {
        return skb.patch_checksum(packet.checksum(), fields, flags);
    }
    if *after == if_finished {
        *after = match fields.apply(if_finished) {
            0 if !packet.is_tcp() => u16::MAX,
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
