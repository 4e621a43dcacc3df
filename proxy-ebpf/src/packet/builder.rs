//! Builds an IP header, for a packet whose old one cannot be patched in place.

use proxy_common::{
    address::{Address, Family, Protocol},
    checksum::Sum,
    reason::Step,
};

use super::{
    headers::{Extension, Ipv4, Ipv6},
    parsed::Packet,
};
use crate::kernel::{self, Round, Skb};

#[repr(C)]
pub struct IpBuilder {
    pub source: Address,
    pub destination: Address,
    /// The length after this header.
    pub payload: u32,
    pub id: u32,
    pub offset: u32,
    flow_label: u32,
    pub family: Family,
    pub protocol: Protocol,
    pub ttl: u8,
    pub class: u8,
    /// Of [`Packet::DIVISIBLE`] and [`Packet::MORE`].
    pub shape: u8,
    /// Non-zero if IPv6 needs a fragment header.
    pub is_fragment: u8,
    v4: Ipv4,
    v6: Long,
}

#[repr(C)]
struct Long(Ipv6, Extension);

impl IpBuilder {
    /// Says all that the packet's own header says.
    #[inline(always)]
    pub fn copy(&mut self, packet: &Packet) {
        self.address(
            packet.tuple.family,
            &packet.tuple.source,
            &packet.tuple.destination,
        );
        (self.protocol, self.payload) = (packet.tuple.protocol, packet.transport_len());
        self.flow_label = packet.flow_label;
        (self.ttl, self.class, self.shape) = (packet.ttl, packet.class, packet.shape);
        (self.id, self.offset, self.is_fragment) =
            (packet.id, packet.offset, packet.shape & Packet::FRAGMENT);
    }

    #[inline(always)]
    pub fn address(&mut self, family: Family, source: &Address, destination: &Address) {
        (self.family, self.source, self.destination) = (family, *source, *destination);
    }

    /// For a whole packet of the proxy's own making.
    #[inline(always)]
    pub fn carry(&mut self, protocol: Protocol, payload: u32) {
        (self.protocol, self.payload, self.ttl, self.class) = (protocol, payload, 64, 0);
        (self.id, self.offset, self.shape, self.is_fragment) = (0, 0, 0, 0);
        self.flow_label = 0;
    }

    #[inline(always)]
    pub fn len(&self) -> u32 {
        header_len(self.family, self.is_fragment != 0)
    }

    #[inline(always)]
    pub fn pseudo_header(&self) -> Sum {
        Sum::pseudo_header(&self.source, &self.destination, self.protocol, self.payload)
    }

    /// Takes the place of the packet's IP headers, whatever their family and length.
    #[inline(never)]
    pub fn replace_headers(&mut self, skb: Skb, packet: &Packet) -> Step {
        let extras = packet.l4 - packet.l3 - packet.tuple.family.header_len();
        self.convert(skb, packet)?;
        skb.adjust_after_header(
            (self.len() - self.family.header_len()).wrapping_sub(extras) as i32
        )?;
        self.write(skb, packet.l3)
    }

    /// Takes the place of the whole packet, and leaves room for the payload.
    #[inline(never)]
    pub fn replace_packet(&mut self, skb: Skb, packet: &Packet) -> Step {
        self.convert(skb, packet)?;
        // The sender may have left its checksum for a device to finish, which would now scribble
        // on the reply. The kernel forgets that request once the header that it names is cut away.
        let len = self.len() + self.payload;
        match skb.resize(packet.l3 + packet.data + len) {
            Ok(()) => skb.adjust_front(-(packet.data as i32))?,
            Err(_) => resize_at_front(skb, packet.l3, self.family.header_len(), len)?,
        }
        self.write(skb, packet.l3)
    }

    #[inline(always)]
    fn convert(&self, skb: Skb, packet: &Packet) -> Step {
        if self.family == packet.tuple.family {
            Ok(())
        } else {
            skb.change_family(self.family.ethertype())
        }
    }

    #[inline(never)]
    pub fn write(&mut self, skb: Skb, offset: u32) -> Step {
        let more = self.shape & Packet::MORE != 0;
        if self.family == Family::V4 {
            let whole = if self.shape & Packet::DIVISIBLE == 0 {
                Ipv4::DONT_FRAGMENT
            } else {
                0
            };
            self.v4 = Ipv4 {
                version_and_len: 0x45,
                tos: self.class,
                total_len: length_field(self.payload + 20),
                id: (self.id as u16).to_be(),
                fragment: ((self.offset / 8) as u16
                    | whole
                    | (u16::from(more) * Ipv4::MORE_FRAGMENTS))
                    .to_be(),
                ttl: self.ttl,
                protocol: self.protocol,
                checksum: 0,
                source: self.source.v4(),
                destination: self.destination.v4(),
            };
            self.v4.checksum = kernel::sum(&self.v4).field();
            return skb.overwrite(offset, &self.v4, 20);
        }
        self.v6.0 = Ipv6 {
            version_and_flow: (6 << 28 | u32::from(self.class) << 20 | self.flow_label).to_be(),
            payload_len: length_field(self.payload + self.len() - 40),
            next: if self.is_fragment == 0 {
                self.protocol
            } else {
                Extension::FRAGMENT
            },
            hop_limit: self.ttl,
            source: self.source,
            destination: self.destination,
        };
        let detail = (self.offset as u16 | u16::from(more)).to_be();
        self.v6.1 = Extension {
            next: self.protocol,
            len: 0,
            detail,
            id: self.id.to_be(),
        };
        skb.overwrite(offset, &self.v6, self.len())
    }
}

/// Makes room for `len` bytes in a packet that is marked as a tunnel's, whose tail the kernel does not
/// move. It cuts all but the `least` bytes that the kernel insists on. A short packet keeps its
/// request for a checksum then, but it has come by veths, which never act on one.
#[inline(never)]
fn resize_at_front(skb: Skb, l3: u32, least: u32, len: u32) -> Step {
    const LONGEST_CUT: u32 = 4095;
    extern "C" fn cut(_: u32, (skb, kept): &mut (Skb, u32)) -> Round {
        let excess = skb.len().saturating_sub(*kept).min(LONGEST_CUT);
        match excess != 0 && skb.adjust_keeping_segments(-(excess as i32), 0).is_ok() {
            true => Round::Again,
            false => Round::Done,
        }
    }
    kernel::repeat((1 << 16) / LONGEST_CUT + 1, (skb, l3 + least), cut);
    skb.adjust_keeping_segments((l3 + len).wrapping_sub(skb.len()) as i32, 0)
}

#[inline(always)]
pub fn header_len(family: Family, is_fragment: bool) -> u32 {
    family.header_len() + 8 * (family.index() as u32 & u32::from(is_fragment))
}

/// A GSO packet over 64 kB has zero here.
#[inline(always)]
fn length_field(len: u32) -> u16 {
    u16::try_from(len).unwrap_or(0).to_be()
}
