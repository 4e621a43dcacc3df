//! Turns a packet that cannot go on into the RST or ICMP error that tells its sender so.

use proxy_common::{
    address::Protocol,
    reason::Reason,
    tcp::{ACK, RST},
};

use super::{
    Packet,
    envelope::Envelope,
    headers::{Ports, Tcp},
    icmp::{Complaint, QUOTE},
    send::send,
};
use crate::{
    kernel::{self, Skb},
    work::{Step, Work},
};

/// Sends `work.message.complaint` by `work.hop`, or for a refusal of TCP a RST.
#[inline(never)]
pub fn answer(skb: Skb, work: &mut Work) -> Step {
    let (packet, envelope, message) = (&work.packet, &mut work.envelope, &mut work.message);
    let is_reset = packet.is_tcp() && packet.segment.has(RST);
    if packet.is(Packet::LATER) || is_reset || work.hop.interface == 0 {
        return Err(Reason::NotOurs);
    }
    envelope.address(packet.key.family, &packet.destination, &packet.key.remote);
    if packet.is_tcp() && message.complaint == Complaint::REFUSAL {
        reset(skb, packet, envelope)?;
    } else {
        let quoted = packet.len.min(QUOTE);
        message.quote = [0; _];
        skb.load(packet.l3, &mut message.quote, quoted)?;
        message.write(skb, packet, envelope, quoted)?;
    }
    send(skb, packet, packet.key.family, &work.hop)
}

/// The RST of RFC 9293, section 3.10.7.1, which the sender always accepts.
#[inline(always)]
fn reset(skb: Skb, packet: &Packet, envelope: &mut Envelope) -> Step {
    let (segment, len) = (&packet.segment, size_of::<Tcp>() as u32);
    let (seq, ack, flags) = if segment.has(ACK) {
        (segment.ack, 0, RST)
    } else {
        (0, segment.end(), RST | ACK)
    };
    let mut tcp = Tcp {
        ports: Ports {
            source: packet.key.local_port,
            destination: packet.key.remote_port,
        },
        seq: seq.to_be(),
        ack: ack.to_be(),
        header_len: 5 << 4,
        flags,
        window: 0,
        checksum: 0,
        urgent: 0,
    };
    envelope.carry(Protocol::TCP, len);
    tcp.checksum = envelope
        .pseudo_header()
        .plus(kernel::sum(&tcp).word())
        .field();
    envelope.replace_packet(skb, packet)?;
    skb.overwrite(packet.l3 + envelope.len(), &tcp, len)
}
