//! Turns a packet that cannot go on into the RST or ICMP error that tells its sender so.

use proxy_common::{
    address::{Family, Protocol},
    checksum::Sum,
    reason::Reason::{self, Malformed},
    tables::Hop,
    tcp::{ACK, RST},
};

use super::{
    Packet,
    headers::{Icmp, Ipv4, Ipv6, Ports, Tcp},
    send::send,
};
use crate::{
    kernel::Skb,
    work::{Step, Work},
};

const TTL: u8 = 64;
/// How much of the offending packet an ICMP error quotes.
const QUOTE: usize = 128;

/// An ICMP type and code for each family.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub struct Answer(u32);

impl Answer {
    /// Port unreachable, which every stack reports at once. TCP gets a RST in its place.
    pub const REFUSAL: Self = Self::new((3, 3), (1, 4));
    pub const TIME_EXCEEDED: Self = Self::new((11, 0), (3, 0));
    pub const TOO_BIG: Self = Self::new((3, 4), (2, 0));

    const fn new(v4: (u8, u8), v6: (u8, u8)) -> Self {
        Self(u32::from_le_bytes([v4.0, v4.1, v6.0, v6.1]))
    }

    #[inline(always)]
    fn kind_and_code(self, family: Family) -> [u8; 2] {
        ((self.0 >> (16 * family.index())) as u16).to_le_bytes()
    }
}

/// Room to compose a reply.
#[repr(C)]
pub struct Draft {
    v4: Ipv4,
    v6: Ipv6,
    tcp: Tcp,
    error: Error,
}

#[repr(C)]
struct Error {
    header: Icmp,
    quote: [u32; QUOTE / 4],
}

#[inline(never)]
pub fn answer(skb: Skb, work: &mut Work) -> Step {
    let (packet, draft) = (&work.packet, &mut work.draft);
    if !packet.is_tcp() || work.answer != Answer::REFUSAL {
        let mtu = if work.answer == Answer::TOO_BIG {
            work.hop.mtu
        } else {
            0
        };
        error(skb, packet, draft, work.answer, mtu)?;
    } else if packet.segment.has(RST) {
        return Err(Reason::NoFlow);
    } else {
        reset(skb, packet, draft)?;
    }
    (work.hop.interface, work.hop.kind) = (skb.interface(), Hop::DIRECT);
    work.hop.macs = packet.return_macs;
    send(skb, packet, packet.key.family, &work.hop)
}

/// The RST of RFC 9293, section 3.10.7.1, which the sender always accepts.
#[inline(never)]
fn reset(skb: Skb, packet: &Packet, draft: &mut Draft) -> Step {
    let (segment, len) = (&packet.segment, size_of::<Tcp>() as u32);
    let (seq, ack, flags) = if segment.has(ACK) {
        (segment.ack, 0, RST)
    } else {
        (0, segment.end(), RST | ACK)
    };
    draft.tcp = Tcp {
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
    draft.tcp.checksum = plus(pseudo_header(packet, Protocol::TCP, len), &draft.tcp).field();
    envelope(skb, packet, draft, Protocol::TCP, len)?;
    skb.overwrite(packet.l3 + packet.key.family.header_len(), &draft.tcp, len)
}

#[inline(never)]
fn error(skb: Skb, packet: &Packet, draft: &mut Draft, answer: Answer, mtu: u32) -> Step {
    let family = packet.key.family;
    let quoted = packet.len.min(QUOTE as u32);
    let len = quoted + size_of::<Icmp>() as u32;
    let [kind, code] = answer.kind_and_code(family);
    draft.error.header = Icmp {
        kind,
        code,
        checksum: 0,
        detail: mtu.to_be(),
    };
    draft.error.quote = [0; QUOTE / 4];
    skb.load(packet.l3, &mut draft.error.quote, quoted)?;
    let (protocol, covered) = if family == Family::V4 {
        (Protocol::ICMP, Sum::ZERO)
    } else {
        (Protocol::ICMP6, pseudo_header(packet, Protocol::ICMP6, len))
    };
    draft.error.header.checksum = plus(covered, &draft.error).field();
    envelope(skb, packet, draft, protocol, len)?;
    skb.overwrite(packet.l3 + family.header_len(), &draft.error, len)
}

/// Makes the buffer an IP packet to the sender, with room for `len` bytes.
#[inline(never)]
fn envelope(skb: Skb, packet: &Packet, draft: &mut Draft, protocol: Protocol, len: u32) -> Step {
    // The sender may have left its checksum for a device to finish, which would now scribble on
    // the reply. The kernel forgets that request once the header that it names is cut away.
    let old_headers = packet.data;
    let total = packet.key.family.header_len() + len;
    skb.resize(packet.l3 + old_headers + total)?;
    skb.cut_front(old_headers)?;

    let (source, destination) = (packet.destination, packet.key.remote);
    if packet.key.family == Family::V4 {
        draft.v4 = Ipv4 {
            version_and_len: 0x45,
            tos: 0,
            total_len: u16::try_from(total).map_err(|_| Malformed)?.to_be(),
            id: 0,
            fragment: Ipv4::DONT_FRAGMENT,
            ttl: TTL,
            protocol,
            checksum: 0,
            source: source.v4(),
            destination: destination.v4(),
        };
        draft.v4.checksum = plus(Sum::ZERO, &draft.v4).field();
        skb.overwrite(packet.l3, &draft.v4, size_of::<Ipv4>() as u32)
    } else {
        draft.v6 = Ipv6 {
            version_and_flow: (6_u32 << 28).to_be(),
            payload_len: (len as u16).to_be(),
            next: protocol,
            hop_limit: TTL,
            source,
            destination,
        };
        skb.overwrite(packet.l3, &draft.v6, size_of::<Ipv6>() as u32)
    }
}

#[inline(always)]
fn pseudo_header(packet: &Packet, protocol: Protocol, len: u32) -> Sum {
    Sum::ZERO
        .plus_address(&packet.key.remote)
        .plus_address(&packet.destination)
        .plus((u32::from(protocol.0) + len).to_be())
}

#[inline(always)]
fn plus<T>(sum: Sum, header: &T) -> Sum {
    sum.plus(crate::kernel::sum(header))
}
