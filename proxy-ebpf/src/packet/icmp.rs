//! ICMP errors: reading one that came, and writing one of our own.

use proxy_common::{
    address::{Address, Family, Protocol},
    checksum::Sum,
    reason::{
        Reason::{self, NotOurs},
        Step,
    },
};

use super::{
    builder::IpBuilder,
    checksum::Checksummer,
    headers::{Extension, Icmp, Ipv4, Ipv6, Ports},
    parsed::Packet,
};
use crate::kernel::{self, Skb};

/// How much of the offending packet an error quotes, at most.
pub const QUOTE: u32 = 128;
const HEADER: u32 = size_of::<Icmp>() as u32;
/// What a quote must hold after its IP header.
const LEAST: u32 = 8;

/// What an error says, as a type and code for each family.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub struct Kind(u32);

impl Kind {
    /// Every stack reports it at once.
    pub const PORT_UNREACHABLE: Self = Self::new((3, 3), (1, 4));
    pub const PROHIBITED: Self = Self::new((3, 13), (1, 1));
    pub const NO_NETWORK: Self = Self::new((3, 0), (1, 0));
    pub const NO_HOST: Self = Self::new((3, 1), (1, 3));
    pub const TOO_BIG: Self = Self::new((3, 4), (2, 0));
    pub const TIME_EXCEEDED: Self = Self::new((11, 0), (3, 0));
    pub const REASSEMBLY_FAILED: Self = Self::new((11, 1), (3, 1));

    const fn new(v4: (u8, u8), v6: (u8, u8)) -> Self {
        Self(u32::from_le_bytes([v4.0, v4.1, v6.0, v6.1]))
    }

    #[inline(always)]
    fn of(family: Family, icmp: &Icmp) -> Option<Self> {
        Some(match (family == Family::V4, icmp.kind, icmp.code) {
            (true, 3, 3) | (false, 1, 4) => Self::PORT_UNREACHABLE,
            (true, 3, 9 | 10 | 13) | (false, 1, 1 | 5 | 6) => Self::PROHIBITED,
            (true, 3, 0) | (false, 1, 0) => Self::NO_NETWORK,
            (true, 3, 4) | (false, 2, _) => Self::TOO_BIG,
            (true, 3, _) | (false, 1, _) => Self::NO_HOST,
            (true, 11, 1) | (false, 3, 1) => Self::REASSEMBLY_FAILED,
            (true, 11, _) | (false, 3, _) => Self::TIME_EXCEEDED,
            _ => return None,
        })
    }

    #[inline(always)]
    pub fn is_unreachable(self) -> bool {
        self != Self::TOO_BIG && self.0 as u8 == 3
    }
}

/// An error, read or to be written.
#[repr(C)]
pub struct Message {
    header: Icmp,
    quote: [u32; QUOTE as usize / 4],
    pub kind: Kind,
    pub mtu: u32,
    /// What the checksum of one that was read covers besides the message.
    pseudo_header: u32,
    pub quoted: Quoted,
}

/// The packet that an arriving error quotes.
#[repr(C)]
pub struct Quoted {
    pub ports: Ports,
    /// For UDP, its length and checksum.
    pub seq: u32,
    rest: [u32; 20],
    /// How much of the fields above was quoted.
    pub present: u32,
    /// Its whole length after the IP headers.
    pub len: u32,
    /// The offset of its ports in the error.
    pub start: u32,
    v4: Ipv4,
    v6: Ipv6,
    fragment: Extension,
}

impl Message {
    /// Reads an error about a packet from this host, and gives `packet` the tuple of an answer to
    /// that packet.
    #[inline(never)]
    pub fn read(&mut self, skb: Skb, packet: &mut Packet) -> Step {
        let family = packet.tuple.family;
        if packet.tuple.protocol != family.icmp() || packet.is(Packet::FRAGMENT) {
            return Err(NotOurs);
        }
        load(skb, packet.l4, &mut self.header)?;
        self.kind = Kind::of(family, &self.header).ok_or(NotOurs)?;
        let detail = u32::from_be(self.header.detail);
        self.mtu = if family == Family::V4 {
            detail & 0xffff
        } else {
            detail
        };
        packet.data = packet.l4 + HEADER;
        let (from, len) = (&packet.tuple, packet.transport_len());
        self.pseudo_header = match family {
            Family::V4 => 0,
            _ => Sum::pseudo_header(&from.source, &from.destination, Protocol::ICMP6, len).word(),
        };
        self.quoted.read(skb, packet)
    }

    /// For one that was read and is to be written anew, which would hide any damage to it.
    #[inline(always)]
    pub fn verify(&self, skb: Skb, packet: &Packet, sums: &mut Checksummer) -> Step {
        match sums.field(skb, packet, Sum::ZERO.plus(self.pseudo_header))? {
            0 => Ok(()),
            _ => Err(Reason::Malformed),
        }
    }

    /// Takes the quote for [`Self::write`] from the packet.
    #[inline(always)]
    pub fn quote_from(&mut self, skb: Skb, offset: u32, len: u32) -> Step {
        self.quote = [0; _];
        skb.load(offset, &mut self.quote, len)
    }

    /// Makes the packet this error, with a quote of `quoted` bytes. `header` must be addressed.
    #[inline(never)]
    pub fn write(
        &mut self,
        skb: Skb,
        packet: &Packet,
        header: &mut IpBuilder,
        quoted: u32,
    ) -> Step {
        let (family, len) = (header.family, HEADER + quoted);
        let [kind, code] = ((self.kind.0 >> (16 * family.index())) as u16).to_le_bytes();
        let mtu = match (self.kind == Kind::TOO_BIG, family) {
            (false, _) => 0,
            (true, Family::V4) => self.mtu.min(0xffff),
            (true, _) => self.mtu.max(Ipv6::MIN_MTU),
        };
        self.header = Icmp {
            kind,
            code,
            checksum: 0,
            detail: mtu.to_be(),
        };
        header.carry(family.icmp(), len);
        let covered = if family == Family::V4 {
            Sum::ZERO
        } else {
            header.pseudo_header()
        };
        let own = kernel::sum(&self.header).plus(kernel::sum(&self.quote).word());
        self.header.checksum = covered.plus(own.word()).field();
        header.replace_packet(skb, packet)?;
        skb.overwrite(packet.l3 + family.header_len(), self, len)
    }
}

impl Quoted {
    /// The most that is kept after the IP headers, so that any quote of it fits.
    const MOST: u32 = QUOTE - 40;

    #[inline(always)]
    fn read(&mut self, skb: Skb, packet: &mut Packet) -> Step {
        let headers = if packet.tuple.family == Family::V4 {
            self.ipv4(skb, packet)?
        } else {
            self.ipv6(skb, packet)?
        };
        let start = packet.data + headers;
        self.start = start;
        self.present = (packet.l3 + packet.len)
            .saturating_sub(start)
            .min(Self::MOST);
        if self.present < LEAST {
            return Err(NotOurs);
        }
        let present = self.present;
        skb.load(start, self, present).map_err(|_| NotOurs)?;
        (packet.tuple.destination_port, packet.tuple.source_port) =
            (self.ports.source, self.ports.destination);
        Ok(())
    }

    #[inline(always)]
    fn ipv4(&mut self, skb: Skb, packet: &mut Packet) -> Result<u32, Reason> {
        load(skb, packet.data, &mut self.v4)?;
        let ip = &self.v4;
        if ip.source != packet.tuple.destination.v4()
            || ip.version_and_len != 0x45
            || u16::from_be(ip.fragment) & Ipv4::OFFSET != 0
        {
            return Err(NotOurs);
        }
        (packet.tuple.source, packet.tuple.protocol) =
            (Address::from_v4(ip.destination), ip.protocol);
        self.len = u16::from_be(ip.total_len).saturating_sub(20).into();
        Ok(20)
    }

    #[inline(always)]
    fn ipv6(&mut self, skb: Skb, packet: &mut Packet) -> Result<u32, Reason> {
        load(skb, packet.data, &mut self.v6)?;
        if self.v6.source != packet.tuple.destination {
            return Err(NotOurs);
        }
        (packet.tuple.source, packet.tuple.protocol) = (self.v6.destination, self.v6.next);
        self.len = u16::from_be(self.v6.payload_len).into();
        if self.v6.next != Extension::FRAGMENT {
            return Ok(40);
        }
        load(skb, packet.data + 40, &mut self.fragment)?;
        if u16::from_be(self.fragment.detail) & !7 != 0 {
            return Err(NotOurs);
        }
        (packet.tuple.protocol, self.len) = (self.fragment.next, self.len.saturating_sub(8));
        Ok(48)
    }
}

#[inline(always)]
fn load<T>(skb: Skb, offset: u32, header: &mut T) -> Step {
    skb.load(offset, header, size_of::<T>() as u32)
        .map_err(|_| NotOurs)
}
