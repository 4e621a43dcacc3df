//! A packet as etherparse reads it. It shares no code with the proxy or with the packets' maker.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    Icmpv4Slice, Icmpv6Slice, IpNumber, IpSlice, Ipv6ExtensionSlice, TcpSlice, UdpSlice,
    checksum::Sum16BitWords,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksum {
    Good,
    /// Or the transport header cannot be read.
    Bad,
    /// UDP over IPv4 may have none.
    Absent,
}

#[derive(Clone, Debug)]
pub struct Reading {
    pub from: IpAddr,
    pub to: IpAddr,
    pub ttl: u8,
    pub header_is_good: bool,
    /// It has IPv4 options, or an extension header other than a fragment's.
    pub has_extras: bool,
    pub id: u32,
    pub offset: usize,
    pub more: bool,
    pub protocol: IpNumber,
    pub body: Vec<u8>,
}

impl Reading {
    pub fn of(packet: &[u8]) -> Result<Self, String> {
        let ip = IpSlice::from_slice(packet).map_err(|error| error.to_string())?;
        let mut reading = Self {
            from: ip.source_addr(),
            to: ip.destination_addr(),
            ttl: 0,
            header_is_good: true,
            has_extras: false,
            id: 0,
            offset: 0,
            more: false,
            protocol: ip.payload().ip_number,
            body: ip.payload().payload.to_vec(),
        };
        match &ip {
            IpSlice::Ipv4(ip) => {
                let header = ip.header().to_header();
                reading.ttl = header.time_to_live;
                // Over the bytes, since the parsed header forgets the reserved flag.
                let sum = Sum16BitWords::new().add_slice(ip.header().slice());
                reading.header_is_good = sum.ones_complement() == 0;
                reading.has_extras = !header.options.is_empty();
                reading.id = header.identification.into();
                reading.offset = usize::from(header.fragment_offset.value()) * 8;
                reading.more = header.more_fragments;
            }
            IpSlice::Ipv6(ip) => {
                reading.ttl = ip.header().hop_limit();
                for extension in ip.extensions().clone() {
                    if let Ipv6ExtensionSlice::Fragment(header) = extension {
                        reading.id = header.identification();
                        reading.offset = usize::from(header.fragment_offset().value()) * 8;
                        reading.more = header.more_fragments();
                    } else {
                        reading.has_extras = true;
                    }
                }
            }
        }
        Ok(reading)
    }

    /// The datagram that these fragments make, if they fit together.
    pub fn reassembled(mut pieces: Vec<Self>) -> Option<Self> {
        pieces.sort_by_key(|piece| piece.offset);
        let mut pieces = pieces.into_iter();
        let mut whole = pieces.next().filter(|first| first.offset == 0)?;
        for piece in pieces {
            let key = |piece: &Self| (piece.from, piece.to, piece.id, piece.protocol);
            if !whole.more || piece.offset != whole.body.len() || key(&piece) != key(&whole) {
                return None;
            }
            whole.body.extend(piece.body);
            whole.more = piece.more;
        }
        (!whole.more).then_some(whole)
    }

    pub fn is_fragment(&self) -> bool {
        self.more || self.offset != 0
    }

    pub fn is_icmp(&self) -> bool {
        self.protocol
            == if self.to.is_ipv4() {
                IpNumber::ICMP
            } else {
                IpNumber::IPV6_ICMP
            }
    }

    pub fn is_icmp_error(&self) -> bool {
        let errors: &[u8] = if self.to.is_ipv4() {
            &[3, 11, 12]
        } else {
            &[1, 2, 3, 4]
        };
        self.is_icmp()
            && self.offset == 0
            && self.body.first().is_some_and(|kind| errors.contains(kind))
    }

    pub fn tcp(&self) -> Option<TcpSlice<'_>> {
        let is_tcp = self.protocol == IpNumber::TCP && self.offset == 0;
        TcpSlice::from_slice(&self.body).ok().filter(|_| is_tcp)
    }

    /// Source and destination of TCP or UDP.
    pub fn ends(&self) -> (SocketAddr, SocketAddr) {
        let port = |at: usize| u16::from_be_bytes([self.body[at], self.body[at + 1]]);
        ((self.from, port(0)).into(), (self.to, port(2)).into())
    }

    /// What follows the TCP or UDP header.
    pub fn payload(&self) -> &[u8] {
        match self.tcp() {
            Some(tcp) => &self.body[tcp.header_len()..],
            None if self.offset == 0 => self.body.get(8..).unwrap_or_default(),
            None => &self.body,
        }
    }

    pub fn checksum(&self) -> Checksum {
        match self.found_and_due() {
            Some((0, _)) if self.protocol == IpNumber::UDP && self.to.is_ipv4() => Checksum::Absent,
            Some((0, _)) if self.protocol == IpNumber::UDP => Checksum::Bad,
            // Zero has two forms in ones' complement.
            Some((found, due)) if found % 0xffff == due % 0xffff => Checksum::Good,
            _ => Checksum::Bad,
        }
    }

    fn found_and_due(&self) -> Option<(u16, u16)> {
        use IpAddr::{V4, V6};
        let udp = || UdpSlice::from_slice(&self.body).ok();
        Some(match (self.protocol, self.from, self.to) {
            (IpNumber::TCP, V4(from), V4(to)) => {
                let tcp = self.tcp()?;
                (
                    tcp.checksum(),
                    tcp.calc_checksum_ipv4(from.octets(), to.octets()).ok()?,
                )
            }
            (IpNumber::TCP, V6(from), V6(to)) => {
                let tcp = self.tcp()?;
                (
                    tcp.checksum(),
                    tcp.calc_checksum_ipv6(from.octets(), to.octets()).ok()?,
                )
            }
            (IpNumber::UDP, V4(from), V4(to)) => {
                let (header, payload) = (udp()?.to_header(), udp()?.payload());
                (
                    header.checksum,
                    header
                        .calc_checksum_ipv4_raw(from.octets(), to.octets(), payload)
                        .ok()?,
                )
            }
            (IpNumber::UDP, V6(from), V6(to)) => {
                let (header, payload) = (udp()?.to_header(), udp()?.payload());
                (
                    header.checksum,
                    header
                        .calc_checksum_ipv6_raw(from.octets(), to.octets(), payload)
                        .ok()?,
                )
            }
            (IpNumber::ICMP, V4(_), _) => {
                let icmp = Icmpv4Slice::from_slice(&self.body).ok()?;
                (
                    0,
                    Sum16BitWords::new()
                        .add_slice(icmp.slice())
                        .ones_complement(),
                )
            }
            (IpNumber::IPV6_ICMP, V6(from), V6(to)) => {
                let icmp = Icmpv6Slice::from_slice(&self.body).ok()?;
                (
                    0,
                    (!icmp.is_checksum_valid(from.octets(), to.octets())).into(),
                )
            }
            _ => return None,
        })
    }
}
