//! IP packets made by hand. Lengths and checksums are right; options may be any bytes.

use std::net::{IpAddr, SocketAddr};

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const FRAGMENT: u8 = 44;
const ICMP6: u8 = 58;

/// A TCP header, less its ports.
#[derive(Clone, Debug)]
pub struct Segment {
    pub flags: u8,
    pub seq: u32,
    pub ack: u32,
    pub window: u16,
    /// Cut to 40 bytes, and padded.
    pub options: Vec<u8>,
}

impl Segment {
    pub fn new(flags: u8, seq: u32, ack: u32) -> Self {
        Self {
            flags,
            seq,
            ack,
            window: 8192,
            options: Vec::new(),
        }
    }
}

/// What the IP layer adds. Each family takes the fields that it has.
#[derive(Clone, Debug)]
pub struct Envelope {
    pub ttl: u8,
    pub id: u16,
    pub dont_fragment: bool,
    /// Cut to 40 bytes, and padded.
    pub options: Vec<u8>,
    /// The type of each extension header, and its length in units of 8 bytes after the first 8.
    pub extensions: Vec<(u8, u8)>,
}

#[derive(Clone, Debug)]
pub struct Packet {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: u8,
    pub envelope: Envelope,
    /// From the transport header on.
    pub body: Vec<u8>,
}

impl Packet {
    pub fn tcp(from: SocketAddr, to: SocketAddr, segment: &Segment, payload: &[u8]) -> Self {
        let options = padded(&segment.options);
        let body = [
            &from.port().to_be_bytes()[..],
            &to.port().to_be_bytes(),
            &segment.seq.to_be_bytes(),
            &segment.ack.to_be_bytes(),
            &[(5 + options.len() as u8 / 4) << 4, segment.flags],
            &segment.window.to_be_bytes(),
            &[0; 4],
            &options,
            payload,
        ];
        Self::summed(from.ip(), to.ip(), TCP, body.concat())
    }

    pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Self {
        let header = [from.port(), to.port(), payload.len() as u16 + 8, 0].map(u16::to_be_bytes);
        let body = [header.as_flattened(), payload];
        Self::summed(from.ip(), to.ip(), UDP, body.concat())
    }

    /// ICMP or ICMPv6, by the addresses. `detail` is the header's second word.
    pub fn icmp(
        from: IpAddr,
        to: IpAddr,
        [kind, code]: [u8; 2],
        detail: u32,
        quote: &[u8],
    ) -> Self {
        let body = [&[kind, code, 0, 0], &detail.to_be_bytes(), quote];
        let protocol = if from.is_ipv4() { ICMP } else { ICMP6 };
        Self::summed(from, to, protocol, body.concat())
    }

    fn summed(from: IpAddr, to: IpAddr, protocol: u8, body: Vec<u8>) -> Self {
        let mut covered = Vec::new();
        if protocol != ICMP {
            let [high, low] = (body.len() as u16).to_be_bytes();
            covered = [octets(from), octets(to), vec![0, protocol, high, low]].concat();
        }
        covered.extend(&body);
        let mut packet = Self {
            from,
            to,
            protocol,
            envelope: Envelope {
                ttl: 64,
                id: 0,
                dont_fragment: true,
                options: Vec::new(),
                extensions: Vec::new(),
            },
            body,
        };
        *packet.checksum() = match checksum(&covered) {
            [0, 0] if protocol == UDP => [0xff; 2],
            sum => sum,
        };
        packet
    }

    /// The transport header's checksum field.
    pub fn checksum(&mut self) -> &mut [u8; 2] {
        let at = match self.protocol {
            TCP => 16,
            UDP => 6,
            _ => 2,
        };
        self.body[at..].first_chunk_mut().expect("a whole header")
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.wrap(&self.body, None)
    }

    /// As fragments that carry `8 * units` bytes each.
    pub fn fragments(&self, units: usize) -> Vec<Vec<u8>> {
        let count = self.body.len().div_ceil(8 * units);
        let pieces = self.body.chunks(8 * units).enumerate();
        pieces
            .map(|(n, piece)| self.wrap(piece, Some(((n * units) as u16, n + 1 < count))))
            .collect()
    }

    /// `fragment` is the offset in units of 8 bytes, and whether more follow.
    fn wrap(&self, body: &[u8], fragment: Option<(u16, bool)>) -> Vec<u8> {
        let (envelope, addresses) = (
            &self.envelope,
            [octets(self.from), octets(self.to)].concat(),
        );
        if self.from.is_ipv4() {
            let options = padded(&envelope.options);
            let place = match fragment {
                Some((offset, more)) => offset | u16::from(more) << 13,
                None => u16::from(envelope.dont_fragment) << 14,
            };
            let length = (20 + options.len() + body.len()) as u16;
            let mut packet = [
                &[0x45 + options.len() as u8 / 4, 0],
                [length, envelope.id, place]
                    .map(u16::to_be_bytes)
                    .as_flattened(),
                &[envelope.ttl, self.protocol, 0, 0],
                &addresses,
                &options,
                body,
            ]
            .concat();
            repair_header(&mut packet);
            return packet;
        }
        let (mut next, mut rest) = (self.protocol, body.to_vec());
        if let Some((offset, more)) = fragment {
            let [high, low] = (offset << 3 | u16::from(more)).to_be_bytes();
            let [id_high, id_low] = envelope.id.to_be_bytes();
            rest.splice(..0, [next, 0, high, low, 0, 0, id_high, id_low]);
            next = FRAGMENT;
        }
        for &(kind, units) in envelope.extensions.iter().rev() {
            let mut header = vec![0; 8 + 8 * usize::from(units)];
            header[..2].copy_from_slice(&[next, units]);
            rest.splice(..0, header);
            next = kind;
        }
        let [high, low] = (rest.len() as u16).to_be_bytes();
        let start = [0x60, 0, 0, 0, high, low, next, envelope.ttl];
        [&start[..], &addresses, &rest].concat()
    }
}

/// Makes an IPv4 header's checksum fit whatever the header now says.
pub fn repair_header(packet: &mut [u8]) {
    let length = (usize::from(packet[0] & 15) * 4).clamp(20, packet.len());
    packet[10..12].fill(0);
    let sum = checksum(&packet[..length]);
    packet[10..12].copy_from_slice(&sum);
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn padded(options: &[u8]) -> Vec<u8> {
    let mut options = options.to_vec();
    options.resize(options.len().next_multiple_of(4).min(40), 0);
    options
}

/// The Internet checksum. It is zero over bytes that hold their own.
pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let sum: u32 = bytes.chunks(2).map(word).sum();
    let fold = |sum: u32| (sum >> 16) + (sum & 0xffff);
    (!(fold(fold(sum)) as u16)).to_be_bytes()
}
