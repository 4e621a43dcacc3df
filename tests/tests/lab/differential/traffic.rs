//! Traffic that follows from a seed: episodes of packets, each episode on a client port of its own.

use fastrand::Rng;
use outfall_tests::raw::{ACK, FIN, RST, SYN, Segment};

use super::network::Network;
use crate::networks::site::{
    Family, SIDES,
    Side::{self, Client, Target},
};

const PSH: u8 = 0x08;
const ECE_CWR: u8 = 0xc0;

/// One packet, or one datagram's fragments.
#[derive(Clone, Debug)]
pub struct Step {
    pub from: Side,
    pub content: Content,
    pub oddity: Oddity,
    pub ttl: u8,
    /// DSCP and ECN.
    pub traffic_class: u8,
    pub flow_label: u16,
    pub id: u16,
    pub dont_fragment: bool,
}

#[derive(Clone, Debug)]
pub enum Content {
    /// With this many bytes of payload.
    Udp(usize),
    Tcp(Segment, usize),
    /// About the last packet that its sender got.
    Error {
        kind_and_code: [u8; 2],
        detail: u32,
        by_router: bool,
    },
}

/// What sets a step apart from ordinary traffic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Oddity {
    None,
    /// It reaches the proxy with a TTL of 1.
    LastHop,
    /// It is longer than the next link allows.
    TooLong,
    /// In pieces of this many units of 8 bytes, sent in this order.
    Fragments(usize, Vec<usize>),
    /// IPv4 options, or an IPv6 destination-options header.
    IpOptions,
    BadChecksum,
    BadHeaderChecksum,
    /// A header that is rewritten whole must not come out with a good checksum.
    BadHeaderWithOptions,
    NoChecksum,
    OutOfWindow,
    /// It belongs to no flow, and does not ask for one.
    Stray,
    /// It is for a port on which no Service listens.
    OtherPort,
}

struct Author<'a> {
    rng: Rng,
    network: &'a Network,
    steps: Vec<Step>,
}

pub fn episode(network: &Network, seed: u64) -> Vec<Step> {
    let mut author = Author {
        rng: Rng::with_seed(seed),
        network,
        steps: Vec::new(),
    };
    match author.rng.u8(..10) {
        0..4 => author.udp_exchange(),
        4..8 => author.tcp_connection(),
        8 => author.failed_attempt(),
        _ => author.stray(),
    }
    author.steps
}

impl Author<'_> {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    fn push(&mut self, from: Side, content: Content, oddity: Oddity) {
        let ttl = match oddity {
            Oddity::LastHop => 1,
            _ => self.pick(&[2, 3, 64, 128, 255]),
        };
        self.steps.push(Step {
            from,
            content,
            oddity,
            ttl,
            traffic_class: self.rng.u8(..),
            flow_label: self.rng.u16(..),
            id: self.rng.u16(1..),
            dont_fragment: self.rng.bool(),
        });
    }

    /// A payload's length. `headers` is what the transport adds.
    fn length(&mut self, from: Side, headers: usize, oddity: &mut Oddity) -> usize {
        let headers = headers + self.network.family.choose(20, 40);
        let [way_in, way_out] = [
            self.network.mtu_from(from),
            self.network.mtu_to(from.other()),
        ];
        let fitting = way_in.min(way_out) - headers;
        match oddity {
            Oddity::TooLong if way_in > way_out => self.pick(&[way_out + 1, way_in]) - headers,
            Oddity::TooLong => {
                *oddity = Oddity::None;
                fitting
            }
            Oddity::None if self.rng.u8(..4) == 0 => fitting,
            _ => self.rng.usize(1..1_000),
        }
    }

    fn oddity(&mut self) -> Oddity {
        let mut choices = vec![
            Oddity::None,
            Oddity::LastHop,
            Oddity::TooLong,
            Oddity::TooLong,
            Oddity::IpOptions,
            Oddity::BadChecksum,
        ];
        if self.network.family == Family::V4 {
            choices.extend([Oddity::BadHeaderChecksum, Oddity::BadHeaderWithOptions]);
        }
        self.pick(&choices)
    }

    fn datagram(&mut self, from: Side, mut oddity: Oddity) {
        let length = self.length(from, 8, &mut oddity);
        self.push(from, Content::Udp(length), oddity);
    }

    fn odd_datagram(&mut self, from: Side) {
        match self.rng.u8(..10) {
            0 => self.datagram(from, Oddity::NoChecksum),
            1..4 => self.fragments(from),
            _ => {
                let oddity = self.oddity();
                self.datagram(from, oddity);
            }
        }
    }

    fn fragments(&mut self, from: Side) {
        let most = (self.network.mtu_from(from) - 48) / 8;
        let units = self.pick(&[64, 150, most]);
        let length = self.rng.usize(8 * units..8 * units * 4);
        let mut order: Vec<_> = (0..(length + 8).div_ceil(8 * units)).collect();
        match self.rng.u8(..4) {
            0 => {}
            1 => order.reverse(),
            _ => self.rng.shuffle(&mut order),
        }
        self.push(from, Content::Udp(length), Oddity::Fragments(units, order));
    }

    fn error(&mut self, from: Side) {
        let mtu = self.rng.u32(1_280..1_500);
        // No network, no host, no port, prohibited, too big, out of hops, and a bad parameter.
        let (kind_and_code, detail) = self.pick(&self.network.family.choose(
            [
                ([3, 0], 0),
                ([3, 1], 0),
                ([3, 3], 0),
                ([3, 13], 0),
                ([3, 4], mtu),
                ([11, 0], 0),
                ([12, 0], 0),
            ],
            [
                ([1, 0], 0),
                ([1, 3], 0),
                ([1, 4], 0),
                ([1, 1], 0),
                ([2, 0], mtu),
                ([3, 0], 0),
                ([4, 0], 0),
            ],
        ));
        let content = Content::Error {
            kind_and_code,
            detail,
            by_router: self.rng.bool(),
        };
        let oddity = match self.rng.u8(..8) {
            0 => Oddity::BadChecksum,
            // The proxy's own stack would learn an MTU from a stray too-big error.
            1 if detail == 0 => Oddity::Stray,
            _ => Oddity::None,
        };
        self.push(from, content, oddity);
    }

    fn udp_exchange(&mut self) {
        if self.rng.bool() {
            self.odd_datagram(Client);
        }
        for side in SIDES {
            self.datagram(side, Oddity::None);
        }
        for _ in 0..6 {
            let from = self.pick(&SIDES);
            self.odd_datagram(from);
        }
        let from = self.pick(&SIDES);
        self.datagram(from.other(), Oddity::None);
        self.error(from);
        for side in SIDES {
            self.datagram(side, Oddity::None);
        }
    }

    fn syn(&mut self, flags: u8, seq: u32, ack: u32) -> Content {
        let [high, low] = self.pick(&[536_u16, 1_220, 1_460, 8_960]).to_be_bytes();
        let mss = vec![2, 4, high, low];
        let sack_scale_and_time = vec![4, 2, 3, 3, 2, 8, 10, 0, 0, 0, 9, 0, 0, 0, 0];
        let unknown = vec![253, 4, 1, 2];
        let mut options = [mss, sack_scale_and_time, unknown];
        self.rng.shuffle(&mut options);
        let segment = Segment {
            options: options[..self.rng.usize(..=3)].concat(),
            window: u16::MAX,
            ..Segment::new(flags, seq, ack)
        };
        Content::Tcp(segment, 0)
    }

    fn tcp_connection(&mut self) {
        // The next sequence number of each side. Some wrap around.
        let mut next = [(); 2].map(|()| match self.rng.u8(..4) {
            0 => u32::MAX - self.rng.u32(..2_000),
            _ => self.rng.u32(..),
        });
        let ecn = self.pick(&[0, ECE_CWR]);
        let syn = self.syn(SYN | ecn, next[0], 0);
        for _ in 0..self.rng.u8(1..=2) {
            self.push(Client, syn.clone(), Oddity::None);
        }
        let answer = self.syn(SYN | ACK, next[1], next[0].wrapping_add(1));
        self.push(Target, answer, Oddity::None);
        next = next.map(|seq| seq.wrapping_add(1));
        self.segment(&mut next, Client, ACK, Oddity::None);

        for _ in 0..4 {
            let (from, oddity) = (self.pick(&SIDES), self.oddity());
            match self.rng.u8(..6) {
                0 => {
                    let flags = self.pick(&[ACK | PSH, RST, FIN | ACK]);
                    self.segment(&mut next, from, flags, Oddity::OutOfWindow);
                }
                1 => self.error(from),
                _ => self.segment(&mut next, from, ACK | PSH, oddity),
            }
            self.segment(&mut next, from, ACK | PSH, Oddity::None);
            self.segment(&mut next, from.other(), ACK, Oddity::None);
        }

        let closer = self.pick(&SIDES);
        if self.rng.u8(..3) == 0 {
            return self.segment(&mut next, closer, RST | ACK, Oddity::None);
        }
        self.segment(&mut next, closer, FIN | ACK, Oddity::None);
        self.segment(&mut next, closer.other(), ACK | PSH, Oddity::None);
        self.segment(&mut next, closer.other(), FIN | ACK, Oddity::None);
        self.segment(&mut next, closer, ACK, Oddity::None);
    }

    /// It has data if it has PSH. An odd segment counts as lost, and moves no sequence number.
    fn segment(&mut self, next: &mut [u32; 2], from: Side, flags: u8, mut oddity: Oddity) {
        let [mut seq, ack] = [from, from.other()].map(|side| next[side as usize]);
        let length = match flags & PSH {
            0 => 0,
            _ => self.length(from, 20, &mut oddity),
        };
        match oddity {
            Oddity::None => {
                next[from as usize] = seq.wrapping_add(length as u32 + u32::from(flags & FIN));
            }
            Oddity::OutOfWindow => seq = seq.wrapping_add(1 << 30),
            _ => {}
        }
        let segment = Segment {
            window: u16::MAX,
            ..Segment::new(flags, seq, ack)
        };
        self.push(from, Content::Tcp(segment, length), oddity);
    }

    fn failed_attempt(&mut self) {
        let seq = self.rng.u32(..u32::MAX);
        let syn = self.syn(SYN, seq, 0);
        match self.rng.u8(..4) {
            0 => {
                self.push(Client, syn, Oddity::None);
                let refusal = Content::Tcp(Segment::new(RST | ACK, 0, seq + 1), 0);
                self.push(Target, refusal, Oddity::None);
            }
            1 => {
                self.push(Client, syn, Oddity::None);
                self.error(Target);
            }
            2 => {
                self.datagram(Client, Oddity::None);
                self.error(Target);
            }
            _ => {
                let oddity = self.pick(&[Oddity::LastHop, Oddity::BadChecksum]);
                self.push(Client, syn, oddity);
            }
        }
    }

    fn stray(&mut self) {
        let (seq, ack) = (self.rng.u32(..), self.rng.u32(..));
        let segment = |flags| Content::Tcp(Segment::new(flags, seq, ack), 0);
        if self.rng.u8(..4) == 0 {
            let content = self.pick(&[segment(SYN), segment(ACK), Content::Udp(100)]);
            let from = self.pick(&SIDES);
            return self.push(from, content, Oddity::OtherPort);
        }
        let flags = self.pick(&[
            ACK,
            ACK,
            RST,
            RST | ACK,
            FIN | ACK,
            SYN | ACK,
            SYN | FIN,
            SYN | RST,
            0,
        ]);
        self.push(Client, segment(flags), Oddity::Stray);
    }
}
