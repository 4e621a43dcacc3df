//! Patches addresses, ports and sequence numbers, and the checksums over them.

use core::{hint::cold_path, mem};

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use proxy_common::{
    address::{Address, Family},
    checksum::Sum,
    flow::Tuple,
    nat::Rewrite,
    reason::{
        Reason::{self, Malformed},
        Step,
    },
};

use super::options;
use crate::{
    kernel::{self, Skb},
    packet::{
        Packet,
        headers::{Echo, Ipv4, Ipv6, Ports, Tcp},
    },
};

/// Also takes one off the TTL. Returns the change to the pseudo-header.
#[inline(always)]
pub fn network(skb: Skb, packet: &Packet, to: &Tuple) -> Result<Sum, Reason> {
    if packet.tuple.family == Family::V4 {
        let ip = skb.header::<Ipv4>(packet.l3).ok_or(Malformed)?;
        let change = Sum::ZERO
            .write(&mut ip.source, to.source.v4())
            .write(&mut ip.destination, to.destination.v4())
            .folded();
        ip.ttl -= 1;
        ip.checksum = change.plus((!0x0100_u16.to_be()).into()).apply(ip.checksum);
        return Ok(change);
    }
    let ip = skb.header::<Ipv6>(packet.l3).ok_or(Malformed)?;
    let change = write_address(&mut ip.source, &to.source, Sum::ZERO);
    let change = write_address(&mut ip.destination, &to.destination, change).folded();
    ip.hop_limit -= 1;
    // No header checksum offsets these changes.
    skb.note_change(change.minus(1_u16.to_be().into()));
    Ok(change)
}

/// Word by word. Left to itself the compiler keeps all of them for one long sum, on a stack that has no room.
#[inline(always)]
fn write_address(field: &mut Address, new: &Address, mut change: Sum) -> Sum {
    for (word, new) in field.0.iter_mut().zip(&new.0) {
        change = kernel::settled(change.write(word, *new));
    }
    change
}

/// The change to the pseudo-header, in either family.
#[inline(always)]
pub fn address_change(from: &Tuple, to: &Tuple) -> Sum {
    Sum::ZERO
        .minus_address(&from.source)
        .minus_address(&from.destination)
        .plus_address(&to.source)
        .plus_address(&to.destination)
}

/// `addresses` is the change to the pseudo-header.
#[inline(always)]
pub fn transport(skb: Skb, packet: &Packet, rewrite: &Rewrite, addresses: Sum) -> Step {
    let mut fields = Sum::ZERO;
    if packet.options.are_read != 0 {
        cold_path();
        fields = Sum::ZERO.plus(options::edit(skb, packet, rewrite));
        let tcp = skb.header::<Tcp>(packet.l4).ok_or(Malformed)?;
        fields = fields
            .add_to(&mut tcp.seq, rewrite.own.seq)
            .add_to(&mut tcp.ack, rewrite.echoed.seq);
    }
    let ports = Ports {
        source: rewrite.tuple.source_port,
        destination: rewrite.tuple.destination_port,
    };
    fields = fields.write(skb.header(packet.l4).ok_or(Malformed)?, ports.word());
    checksum(skb, packet, addresses, fields)
}

/// Gives a ping or its answer the id that `to` has for its one port. Only ICMPv6 has a pseudo-header.
#[inline(always)]
pub fn echo(skb: Skb, packet: &Packet, to: &Tuple, addresses: Sum) -> Step {
    let field = &mut skb.header::<Echo>(packet.l4).ok_or(Malformed)?.id.0;
    let id = to.source_port.0 | to.destination_port.0;
    let change = Sum::ZERO.replace(mem::replace(field, id).into(), id.into());
    skb.patch_checksum(packet.checksum(), change, 0)?;
    if to.family == Family::V4 {
        return Ok(());
    }
    skb.patch_checksum(packet.checksum(), addresses, BPF_F_PSEUDO_HDR)
}

/// Patches the transport checksum for changes to the pseudo-header and to the `fields` that it covers.
#[inline(always)]
fn checksum(skb: Skb, packet: &Packet, addresses: Sum, fields: Sum) -> Step {
    let (offset, is_tcp) = (packet.checksum(), packet.is_tcp());
    let flags = if is_tcp { 0 } else { BPF_F_MARK_MANGLED_0 };
    let before = *skb.header::<u16>(offset).ok_or(Malformed)?;
    skb.patch_checksum(offset, addresses, flags | BPF_F_PSEUDO_HDR)?;
    // A finished checksum moves against the change, and one left to the device moves with it and
    // needs no more. So the first call tells what a second would do, but for the two zeros.
    let after = skb.header::<u16>(offset).ok_or(Malformed)?;
    let if_finished = addresses.apply(before);
    if *after == before || matches!(if_finished, 0 | u16::MAX) || matches!(before, 0 | u16::MAX) {
        cold_path();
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
