//! Puts new addresses, ports and sequence numbers into a packet.

use core::mem::offset_of;

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use proxy_common::{
    address::{Address, Family, Port},
    checksum::Sum,
    reason::Reason::Malformed,
};

use super::{
    Packet,
    headers::{Ipv4, Ipv6, Ports, Tcp, Udp},
};
use crate::{kernel::Skb, work::Step};

/// What a packet becomes.
#[repr(C)]
pub struct Translation {
    pub source: Address,
    pub destination: Address,
    pub source_port: Port,
    pub destination_port: Port,
    /// Added to a TCP segment's numbers.
    pub seq_shift: u32,
    pub ack_shift: u32,
    pub family: Family,
}

#[inline(always)]
pub fn rewrite(skb: Skb, packet: &Packet, to: &Translation) -> Step {
    let addresses = network(skb, packet, to)?;
    let ports = skb.header::<Ports>(packet.l4).ok_or(Malformed)?;
    let mut fields = Sum::ZERO
        .replace(ports.source.0.into(), to.source_port.0.into())
        .replace(ports.destination.0.into(), to.destination_port.0.into());
    (ports.source, ports.destination) = (to.source_port, to.destination_port);

    let (checksum, flags) = if packet.is_tcp() {
        if to.seq_shift | to.ack_shift != 0 {
            let tcp = skb.header::<Tcp>(packet.l4).ok_or(Malformed)?;
            fields = shift(&mut tcp.seq, to.seq_shift, fields);
            fields = shift(&mut tcp.ack, to.ack_shift, fields);
        }
        (offset_of!(Tcp, checksum), 0)
    } else {
        (offset_of!(Udp, checksum), BPF_F_MARK_MANGLED_0)
    };
    let checksum = packet.l4 + checksum as u32;
    skb.patch_checksum(checksum, addresses, flags | BPF_F_PSEUDO_HDR)?;
    skb.patch_checksum(checksum, fields, flags)
}

/// Rewrites the IP header, and returns the change to the pseudo-header.
#[inline(always)]
fn network(
    skb: Skb,
    packet: &Packet,
    to: &Translation,
) -> Result<Sum, proxy_common::reason::Reason> {
    if packet.key.family == Family::V4 {
        let ip = skb.header::<Ipv4>(packet.l3).ok_or(Malformed)?;
        let (source, destination) = (to.source.v4(), to.destination.v4());
        let change = Sum::ZERO
            .replace(ip.source, source)
            .replace(ip.destination, destination);
        (ip.source, ip.destination) = (source, destination);
        ip.ttl -= 1;
        ip.checksum = change.minus(0x0100_u16.to_be().into()).apply(ip.checksum);
        Ok(change)
    } else {
        let ip = skb.header::<Ipv6>(packet.l3).ok_or(Malformed)?;
        let change = Sum::ZERO
            .minus_address(&ip.source)
            .minus_address(&ip.destination)
            .plus_address(&to.source)
            .plus_address(&to.destination);
        (ip.source, ip.destination) = (to.source, to.destination);
        ip.hop_limit -= 1;
        Ok(change)
    }
}

#[inline(always)]
fn shift(field: &mut u32, by: u32, change: Sum) -> Sum {
    let old = *field;
    *field = u32::from_be(old).wrapping_add(by).to_be();
    change.replace(old, *field)
}
