//! What is sent: sound packets of every kind, and ways to damage them.

use std::net::SocketAddr;

use outfall_tests::{raw::*, traffic::seeded_bytes};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
};

/// The first sequence numbers of client and target. The client's wrap at once.
pub const FIRST_SEQ: [u32; 2] = [u32::MAX - 20, 7_000_000];
/// The options of most of Linux's segments, and those of its SYN.
pub const USUAL_OPTIONS: [&[u8]; 2] = [
    &[1, 1, 8, 10, 0, 0, 7, 7, 0, 0, 9, 9],
    &[2, 4, 35, 0, 4, 2, 8, 10, 0, 0, 7, 7, 0, 0, 9, 9, 1, 3, 3, 7],
];
/// A payload that fits no link of the lab.
const OVERSIZE: usize = 1600;

/// A few packets between one client port and one Service.
#[derive(Clone, Debug)]
pub struct Case {
    pub tcp: bool,
    /// How many packets of a sound handshake come first: with none there is no flow.
    pub handshake: usize,
    pub probes: Vec<Probe>,
}

#[derive(Clone, Debug)]
pub struct Probe {
    /// 0 for the client, 1 for the target.
    pub side: usize,
    pub envelope: Envelope,
    /// Its numbers count from the next ones expected.
    pub segment: Segment,
    pub payload: usize,
    pub shape: Shape,
    pub damage: Damage,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    Whole,
    Fragments {
        units: usize,
        reversed: bool,
    },
    /// About a packet that the proxy sent to this side. The kinds are for IPv4 and IPv6.
    Icmp {
        kinds: [[u8; 2]; 2],
        detail: u32,
        quoted: usize,
    },
}

#[derive(Clone, Debug)]
pub enum Damage {
    None,
    WrongChecksum(u8),
    ZeroChecksum,
    /// Link padding after the packet.
    Padded(usize),
    Truncated(Index),
    /// Bytes changed among the headers, with the IPv4 header's checksum made to fit or not.
    Changed(Vec<(Index, u8)>, bool),
    /// All is noise from some byte on.
    Noise(Index, u64),
}

pub fn case() -> impl Strategy<Value = Case> {
    (
        any::<bool>(),
        select(&[0, 1, 3, 3][..]),
        vec(probe(), 1..16),
    )
        .prop_map(|(tcp, handshake, probes)| Case {
            tcp,
            handshake,
            probes,
        })
}

fn probe() -> impl Strategy<Value = Probe> {
    let payload =
        prop_oneof![2 => Just(0), 8 => 0..100_usize, 4 => 100..1100_usize, 1 => Just(OVERSIZE)];
    (
        0..2_usize,
        envelope(),
        segment(),
        payload,
        shape(),
        damage(),
    )
        .prop_map(
            |(side, mut envelope, segment, payload, shape, mut damage)| {
                // What the proxy splits leaves as several packets, and a run by hand shows only one.
                if payload == OVERSIZE && shape == Shape::Whole {
                    (envelope.dont_fragment, damage) = (true, Damage::None);
                }
                Probe {
                    side,
                    envelope,
                    segment,
                    payload,
                    shape,
                    damage,
                }
            },
        )
}

fn envelope() -> impl Strategy<Value = Envelope> {
    let ttl = prop_oneof![12 => 3..=255_u8, 1 => 0..3_u8];
    let options = prop_oneof![
        6 => Just(vec![]),
        1 => vec(Just(1), 1..=40),
        1 => Just(vec![7, 7, 4, 0, 0, 0, 0]),
        1 => vec(any::<u8>(), 1..=40),
    ];
    let extensions = prop_oneof![
        6 => Just(vec![]),
        2 => (0..4_u8, 0..4_u8).prop_map(|(first, second)| vec![(0, first), (60, second)]),
        1 => vec((select(&[0, 43, 60, 60, 51, 135][..]), 0..3_u8), 1..10),
    ];
    (ttl, any::<u16>(), any::<bool>(), options, extensions).prop_map(
        |(ttl, id, dont_fragment, options, extensions)| Envelope {
            ttl,
            id,
            dont_fragment,
            options,
            extensions,
        },
    )
}

fn segment() -> impl Strategy<Value = Segment> {
    let usual = select(&[ACK, ACK, ACK, SYN, SYN, SYN | ACK, FIN | ACK, RST][..]);
    let flags = prop_oneof![5 => usual, 1 => any::<u8>()];
    let distance = || prop_oneof![3 => Just(0), 1 => 0..2000_u32, 1 => any::<u32>()];
    let sized = |kind: u8, length: u8| {
        vec(any::<u8>(), usize::from(length) - 2)
            .prop_map(move |value| [vec![kind, length], value].concat())
    };
    // No-ops put the others at odd offsets.
    let option = prop_oneof![
        Just(vec![1]),
        sized(2, 4),
        sized(3, 3),
        sized(8, 10),
        (1..=4_u8).prop_flat_map(move |blocks| sized(5, 2 + 8 * blocks)),
        vec(0..12_u8, 1..6),
    ];
    let options = prop_oneof![
        2 => vec(option, 0..5).prop_map(|options| options.concat()),
        1 => select(&USUAL_OPTIONS[..]).prop_map(<[u8]>::to_vec),
    ];
    (flags, distance(), distance(), any::<u16>(), options).prop_map(
        |(flags, seq, ack, window, options)| Segment {
            flags,
            seq,
            ack,
            window,
            options,
        },
    )
}

fn shape() -> impl Strategy<Value = Shape> {
    let known = select(
        &[
            [[3, 3], [1, 4]],
            [[3, 1], [1, 3]],
            [[3, 4], [2, 0]],
            [[11, 0], [3, 0]],
            [[12, 0], [4, 0]],
            [[8, 0], [128, 0]],
        ][..],
    );
    let kinds = prop_oneof![6 => known, 1 => any::<[[u8; 2]; 2]>()];
    let detail = prop_oneof![Just(0), 0..2000_u32, any::<u32>()];
    prop_oneof![
        5 => Just(Shape::Whole),
        1 => (prop_oneof![1..5_usize, 5..100_usize], prop::bool::weighted(0.2))
            .prop_map(|(units, reversed)| Shape::Fragments { units, reversed }),
        2 => (kinds, detail, prop_oneof![0..80_usize, 80..500_usize])
            .prop_map(|(kinds, detail, quoted)| Shape::Icmp { kinds, detail, quoted }),
    ]
}

fn damage() -> impl Strategy<Value = Damage> {
    prop_oneof![
        8 => Just(Damage::None),
        2 => (1..=254_u8).prop_map(Damage::WrongChecksum),
        1 => Just(Damage::ZeroChecksum),
        1 => (1..30_usize).prop_map(Damage::Padded),
        2 => any::<Index>().prop_map(Damage::Truncated),
        5 => (vec((any::<Index>(), 1..=255_u8), 1..3), prop::bool::weighted(0.8))
            .prop_map(|(changes, repair)| Damage::Changed(changes, repair)),
        1 => any::<(Index, u64)>().prop_map(|(from, seed)| Damage::Noise(from, seed)),
    ]
}

impl Probe {
    /// The packets that it stands for.
    pub fn packets(&self, tcp: bool, from: SocketAddr, to: SocketAddr) -> Vec<Vec<u8>> {
        let make = |side: usize, from, to, length| {
            let payload = seeded_bytes(self.envelope.id.into(), length);
            let segment = Segment {
                seq: self.segment.seq.wrapping_add(FIRST_SEQ[side] + 1),
                ack: self.segment.ack.wrapping_add(FIRST_SEQ[1 - side] + 1),
                ..self.segment.clone()
            };
            if tcp {
                Packet::tcp(from, to, &segment, &payload)
            } else {
                Packet::udp(from, to, &payload)
            }
        };
        let mut packet = match self.shape {
            Shape::Icmp {
                kinds,
                detail,
                quoted,
            } => {
                let mut quote = make(1 - self.side, to, from, self.payload).bytes();
                quote.truncate(quoted);
                Packet::icmp(
                    from.ip(),
                    to.ip(),
                    kinds[usize::from(to.is_ipv6())],
                    detail,
                    &quote,
                )
            }
            Shape::Fragments { units, .. } => {
                make(self.side, from, to, self.payload.min(32 * units))
            }
            Shape::Whole => make(self.side, from, to, self.payload),
        };
        packet.envelope = self.envelope.clone();
        match self.damage {
            Damage::WrongChecksum(by) => packet.checksum()[1] ^= by,
            Damage::ZeroChecksum => *packet.checksum() = [0; 2],
            _ => {}
        }
        let mut packets = match self.shape {
            Shape::Fragments { units, .. } => packet.fragments(units),
            _ => vec![packet.bytes()],
        };
        let victim = usize::from(self.envelope.id) % packets.len();
        self.damage.apply(&mut packets[victim], to.is_ipv6());
        if let Shape::Fragments { reversed: true, .. } = self.shape {
            packets.reverse();
        }
        packets
    }
}

impl Damage {
    fn apply(&self, packet: &mut Vec<u8>, ipv6: bool) {
        // The kernel runs no program by hand on less than this.
        let least = if ipv6 { 40 } else { 20 };
        let headers = packet.len().min(least + 60);
        match self {
            Self::None | Self::WrongChecksum(_) | Self::ZeroChecksum => {}
            Self::Padded(by) => packet.resize(packet.len() + by, 0xa5),
            Self::Truncated(at) => packet.truncate(least + at.index(headers - least)),
            Self::Changed(changes, repair) => {
                for (at, by) in changes {
                    packet[at.index(headers)] ^= by;
                }
                if *repair && !ipv6 {
                    repair_header(packet);
                }
            }
            Self::Noise(from, seed) => {
                fastrand::Rng::with_seed(*seed).fill(&mut packet[from.index(headers)..])
            }
        }
    }

    /// Whether all that the IP layer says is still true.
    pub fn spares_ip(&self) -> bool {
        matches!(
            self,
            Self::None | Self::WrongChecksum(_) | Self::ZeroChecksum | Self::Padded(_)
        )
    }
}
