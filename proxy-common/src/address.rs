//! Addresses and ports, in the byte order of the wire.

use core::{
    hash::{Hash, Hasher},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use bytemuck::{Pod, Zeroable};

/// Sixteen bytes for either family. IPv4 is held as `::ffff:a.b.c.d`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Pod, Zeroable)]
pub struct Address(pub [u32; 4]);

impl Address {
    const MAPPED: u32 = 0xffff_u32.to_be();

    #[inline(always)]
    pub const fn from_v4(word: u32) -> Self {
        Self([0, 0, Self::MAPPED, word])
    }

    #[inline(always)]
    pub const fn v4(&self) -> u32 {
        self.0[3]
    }

    #[inline(always)]
    pub const fn is_v4(&self) -> bool {
        self.0[0] | self.0[1] == 0 && self.0[2] == Self::MAPPED
    }

    #[inline(always)]
    pub const fn is_loopback(&self) -> bool {
        if self.is_v4() {
            u32::from_be(self.v4()) >> 24 == 127
        } else {
            self.0[0] | self.0[1] | self.0[2] == 0 && u32::from_be(self.0[3]) == 1
        }
    }

    #[inline(always)]
    pub const fn is_unspecified(&self) -> bool {
        self.0[0] | self.0[1] | self.0[3] == 0 && (self.0[2] == 0 || self.0[2] == Self::MAPPED)
    }

    pub fn with_port(self, port: Port) -> SocketAddr {
        SocketAddr::new(self.into(), port.get())
    }

    /// A hash that is exact for IPv4 and within a /64.
    #[inline(always)]
    pub const fn digest(&self) -> u64 {
        let prefix = self.0[0] as u64 | (self.0[1] as u64) << 32;
        let host = self.0[2] as u64 | (self.0[3] as u64) << 32;
        prefix.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ host
    }
}

impl Hash for Address {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

// Word by word: the derived form calls `memcmp`, which BPF lacks.
impl PartialEq for Address {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (&self.0, &other.0);
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let long = match address {
            IpAddr::V4(short) => short.to_ipv6_mapped(),
            IpAddr::V6(long) => long,
        };
        bytemuck::cast(long.octets())
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        if address.is_v4() {
            Ipv4Addr::from(address.v4().to_ne_bytes()).into()
        } else {
            Ipv6Addr::from(bytemuck::cast::<Address, [u8; 16]>(address)).into()
        }
    }
}

/// A port in network byte order.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Port(pub u16);

impl Port {
    #[inline(always)]
    pub const fn new(number: u16) -> Self {
        Self(number.to_be())
    }

    #[inline(always)]
    pub const fn get(self) -> u16 {
        u16::from_be(self.0)
    }
}

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Family(u8);

impl Family {
    pub const V4: Self = Self(4);
    pub const V6: Self = Self(6);

    pub const fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }

    /// 0 for IPv4 and 1 for IPv6.
    #[inline(always)]
    pub const fn index(self) -> usize {
        (self.0 as usize >> 1) & 1
    }

    #[inline(always)]
    pub const fn icmp(self) -> Protocol {
        if self.index() == 0 {
            Protocol::ICMP
        } else {
            Protocol::ICMP6
        }
    }

    /// In network byte order.
    #[inline(always)]
    pub const fn ethertype(self) -> u16 {
        if self.index() == 0 {
            0x0800_u16
        } else {
            0x86dd
        }
        .to_be()
    }

    /// The length of an IP header with no options.
    #[inline(always)]
    pub const fn header_len(self) -> u32 {
        20 << self.index()
    }
}

/// An IP protocol number.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Protocol(pub u8);

impl Protocol {
    pub const ICMP: Self = Self(1);
    pub const TCP: Self = Self(6);
    pub const UDP: Self = Self(17);
    pub const ICMP6: Self = Self(58);

    /// 0 for TCP, and 1 for UDP and ping.
    #[inline(always)]
    pub const fn index(self) -> usize {
        // Bits 0 and 3 are clear only in TCP's number. The verifier can follow a mask.
        (self.0 as usize | self.0 as usize >> 3) & 1
    }
}

/// The addresses of an Ethernet header.
#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, Default, Eq, Pod, Zeroable)]
pub struct Macs {
    pub destination: [u16; 3],
    pub source: [u16; 3],
}

impl Macs {
    pub fn new(destination: [u8; 6], source: [u8; 6]) -> Self {
        Self {
            destination: bytemuck::cast(destination),
            source: bytemuck::cast(source),
        }
    }

    /// Whether a frame with these addresses goes to the sender of the other.
    #[inline(always)]
    pub const fn answers(&self, other: &Self) -> bool {
        let ([a, b, c], [x, y, z]) = (self.destination, other.source);
        (a ^ x) | (b ^ y) | (c ^ z) == 0
    }
}

impl PartialEq for Macs {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let differ = |a: &[u16; 3], b: &[u16; 3]| (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]);
        differ(&self.destination, &other.destination) | differ(&self.source, &other.source) == 0
    }
}
