//! Turns a packet that cannot go on into the RST or ICMP error that tells its sender so.

use proxy_common::{
    address::Protocol,
    flow::tcp::{ACK, RST},
    reason::{Reason, Step},
};

use super::{
    builder::IpBuilder,
    headers::{Ports, Tcp},
    icmp::{Kind, Message, QUOTE},
    parsed::Packet,
};
use crate::kernel::{self, Skb};

/// Makes it an error of `error.kind`, or for TCP a RST in place of "port unreachable".
#[inline(never)]
pub fn reject(skb: Skb, packet: &Packet, error: &mut Message, header: &mut IpBuilder) -> Step {
    let tuple = &packet.tuple;
    if packet.is(Packet::LATER) || packet.is_reset() {
        return Err(Reason::NotOurs);
    }
    header.address(tuple.family, &tuple.destination, &tuple.source);
    if packet.is_tcp() && error.kind == Kind::PORT_UNREACHABLE {
        return reset(skb, packet, header);
    }
    let quoted = packet.len.min(QUOTE);
    error.quote_from(skb, packet.l3, quoted)?;
    error.write(skb, packet, header, quoted)
}

/// The RST of RFC 9293, section 3.10.7.1, which the sender always accepts.
#[inline(always)]
fn reset(skb: Skb, packet: &Packet, header: &mut IpBuilder) -> Step {
    let (segment, len) = (&packet.segment, size_of::<Tcp>() as u32);
    let (seq, ack, flags) = if segment.has(ACK) {
        (segment.ack, 0, RST)
    } else {
        (0, segment.end(), RST | ACK)
    };
    let mut tcp = Tcp {
        ports: Ports {
            source: packet.tuple.destination_port,
            destination: packet.tuple.source_port,
        },
        seq: seq.to_be(),
        ack: ack.to_be(),
        header_len: 5 << 4,
        flags,
        window: 0,
        checksum: 0,
        urgent: 0,
    };
    header.carry(Protocol::TCP, len);
    tcp.checksum = header
        .pseudo_header()
        .plus(kernel::sum(&tcp).word())
        .field();
    header.replace_packet(skb, packet)?;
    skb.overwrite(packet.l3 + header.len(), &tcp, len)
}
