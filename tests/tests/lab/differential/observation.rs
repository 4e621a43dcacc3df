//! What an end sees of a packet, as named fields that can be compared.

use std::{collections::BTreeMap, net::IpAddr};

use outfall_tests::raw::checksum;

const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const FRAGMENT: u8 = 44;
const ICMP6: u8 = 58;
/// Hop-by-hop, routing and destination options.
const EXTENSIONS: [u8; 3] = [0, 43, 60];

pub type Observation = BTreeMap<&'static str, String>;

/// An IP packet, taken apart. It may be a fragment, or a quote that is cut short.
#[derive(Clone, Debug)]
pub struct Ip {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: u8,
    pub body: Vec<u8>,
    /// The length of the packet, or of its longest fragment.
    pub longest: usize,
    header: Observation,
    id: Option<u32>,
    offset: usize,
    more_fragments: bool,
}

fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

fn long(bytes: &[u8], at: usize) -> u32 {
    u32::from(word(bytes, at)) << 16 | u32::from(word(bytes, at + 2))
}

fn address<const N: usize>(bytes: &[u8], at: usize) -> IpAddr
where
    IpAddr: From<[u8; N]>,
{
    IpAddr::from(*bytes[at..].first_chunk::<N>().expect("a whole header"))
}

fn verdict(covered: &[u8]) -> String {
    let valid = checksum(covered) == [0; 2];
    if valid { "good" } else { "bad" }.into()
}

impl Ip {
    pub fn parse(bytes: &[u8]) -> Self {
        match bytes[0] >> 4 {
            4 => Self::parse_v4(bytes),
            _ => Self::parse_v6(bytes),
        }
    }

    fn parse_v4(bytes: &[u8]) -> Self {
        let (header, body) = bytes.split_at(usize::from(bytes[0] & 15) * 4);
        let place = word(bytes, 6);
        Self {
            from: address::<4>(bytes, 12),
            to: address::<4>(bytes, 16),
            protocol: bytes[9],
            body: body.to_vec(),
            longest: word(bytes, 2).into(),
            header: Observation::from([
                ("traffic class", bytes[1].to_string()),
                ("DF", (place & 0x4000 != 0).to_string()),
                ("TTL", bytes[8].to_string()),
                ("header checksum", verdict(header)),
                ("IP options", format!("{:?}", &header[20..])),
            ]),
            id: Some(word(bytes, 4).into()),
            offset: usize::from(place & 0x1fff) * 8,
            more_fragments: place & 0x2000 != 0,
        }
    }

    fn parse_v6(bytes: &[u8]) -> Self {
        let (mut protocol, mut rest) = (bytes[6], &bytes[40..]);
        let (mut extensions, mut id, mut place) = (Vec::new(), None, 0);
        while EXTENSIONS.contains(&protocol) {
            extensions.push(protocol);
            (protocol, rest) = (rest[0], &rest[8 + 8 * usize::from(rest[1])..]);
        }
        if protocol == FRAGMENT {
            (id, place) = (Some(long(rest, 4)), word(rest, 2));
            (protocol, rest) = (rest[0], &rest[8..]);
        }
        Self {
            from: address::<16>(bytes, 8),
            to: address::<16>(bytes, 24),
            protocol,
            body: rest.to_vec(),
            longest: 40 + usize::from(word(bytes, 4)),
            header: Observation::from([
                ("traffic class", (word(bytes, 0) >> 4 & 0xff).to_string()),
                ("flow label", (long(bytes, 0) & 0xf_ffff).to_string()),
                ("TTL", bytes[7].to_string()),
                ("IP options", format!("{extensions:?}")),
            ]),
            id,
            offset: usize::from(place & !7),
            more_fragments: place & 1 != 0,
        }
    }

    /// Joins fragments as a host does, which keeps to itself a datagram that lacks a piece.
    pub fn reassemble(mut packets: Vec<Self>) -> Vec<Self> {
        packets.sort_by_key(|packet| packet.offset);
        let mut datagrams: Vec<Self> = Vec::new();
        for packet in packets {
            let continued = |start: &&mut Self| {
                (start.from, start.to, start.id) == (packet.from, packet.to, packet.id)
                    && start.more_fragments
                    && start.body.len() == packet.offset
            };
            if packet.offset == 0 {
                datagrams.push(packet);
            } else if let Some(start) = datagrams.iter_mut().find(continued) {
                start.body.extend(packet.body);
                start.more_fragments = packet.more_fragments;
                start.longest = start.longest.max(packet.longest);
                start.header.insert("fragmented", "true".into());
            }
        }
        datagrams.retain(|datagram| !datagram.more_fragments);
        datagrams
    }

    pub fn is_first(&self) -> bool {
        self.offset == 0
    }

    pub fn source_port(&self) -> Option<u16> {
        matches!(self.protocol, TCP | UDP).then(|| word(&self.body, 0))
    }

    /// `name` gives an address and port as text that is the same behind any NAT.
    pub fn observe(&self, name: impl Fn(IpAddr, u16) -> String) -> Observation {
        let (mut observation, body) = (self.header.clone(), &self.body[..]);
        let ends = |ip: &Self| {
            let [from, to] = [0, 2].map(|at| word(&ip.body, at));
            format!("{} > {}", name(ip.from, from), name(ip.to, to))
        };
        let digest = |bytes: &[u8]| {
            let sum = (bytes.iter()).fold(0_u32, |sum, byte| sum.rotate_left(5) ^ u32::from(*byte));
            format!("{} bytes, {sum:08x}", bytes.len())
        };
        // The kernel draws a random id for its own errors, and for IPv6 that it has reassembled.
        if self.from.is_ipv4() && self.protocol != ICMP {
            observation.extend(self.id.map(|id| ("id", id.to_string())));
        }
        observation.insert("checksum", self.checksum());
        match self.protocol {
            UDP => observation.extend([
                ("protocol", "UDP".into()),
                ("ends", ends(self)),
                ("length", word(body, 4).to_string()),
                ("payload", digest(&body[8..])),
            ]),
            TCP => {
                let (header, payload) = body.split_at(usize::from(body[12] >> 4) * 4);
                let (mss, others) = split_mss(&header[20..]);
                observation.extend(mss.map(|mss| ("MSS", mss.to_string())));
                observation.extend([
                    ("protocol", "TCP".into()),
                    ("ends", ends(self)),
                    ("seq", long(body, 4).to_string()),
                    ("ack", long(body, 8).to_string()),
                    ("flags", body[13].to_string()),
                    ("window", word(body, 14).to_string()),
                    ("TCP options", format!("{others:?}")),
                    ("payload", digest(payload)),
                ]);
            }
            ICMP | ICMP6 => {
                let quote = Self::parse(&body[8..]);
                observation.extend([
                    ("protocol", "ICMP".into()),
                    ("reporter", self.from.to_string()),
                    ("error", format!("{}/{}", body[0], body[1])),
                    ("detail", long(body, 4).to_string()),
                    ("quoted protocol", quote.protocol.to_string()),
                    ("quoted ends", ends(&quote)),
                    ("quoted bytes", (body.len() - 8).to_string()),
                ]);
                if quote.protocol == TCP {
                    observation.insert("quoted seq", long(&quote.body, 4).to_string());
                }
            }
            other => observation.extend([("protocol", other.to_string())]),
        }
        observation
    }

    fn checksum(&self) -> String {
        let octets = |address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let [high, low] = (self.body.len() as u16).to_be_bytes();
        let rest = [&[0, self.protocol, high, low], &self.body[..]].concat();
        match self.protocol {
            ICMP => verdict(&self.body),
            UDP if word(&self.body, 6) == 0 => "none".into(),
            _ => verdict(&[octets(self.from), octets(self.to), rest].concat()),
        }
    }
}

/// The MSS among TCP options, and the options with zeros in its place.
fn split_mss(options: &[u8]) -> (Option<u16>, Vec<u8>) {
    let (mut others, mut at) = (options.to_vec(), 0);
    loop {
        match options.get(at..).unwrap_or_default() {
            [1, ..] => at += 1,
            [2, 4, _, _, ..] => {
                others[at + 2..at + 4].fill(0);
                return (Some(word(options, at + 2)), others);
            }
            [2..=255, length @ 2..=255, ..] => at += usize::from(*length),
            _ => return (None, others),
        }
    }
}
