//! Both ends of a lane, below the sockets: frames made by hand go in, and are checked as they come
//! out. Real sockets could not hold this many flows, and their cache misses would drown a gateway's.

use std::{
    io::Read,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, AsRawFd},
    time::{Duration, Instant},
};

use nix::{
    net::if_::if_nametoindex,
    poll::{PollFd, PollFlags, poll},
};
use socket2::{SockFilter, Socket};

use crate::{
    Lab, PATIENCE,
    bench::lane::{Family, LISTEN_PORT, Lane, MACS, TARGET_PORT},
    raw::{ACK, FIN, Packet, Program, SYN, Segment},
};

const ETHERNET_LEN: usize = 14;
const DROP: u8 = 2;
/// As Linux sends them: the MSS, SACK, timestamps and the window's scale, and later only timestamps.
const SYN_OPTIONS: [u8; 20] = [
    2, 4, 5, 160, 4, 2, 8, 10, 0, 0, 0, 1, 0, 0, 0, 0, 1, 3, 3, 7,
];
const OPTIONS: [u8; 12] = [1, 1, 8, 10, 0, 0, 0, 1, 0, 0, 0, 1];
/// A veth delivers within the sender's system call, so what takes this long is lost.
const LOSS: Duration = Duration::from_millis(3);

/// Who sends a packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Client,
    Target,
}

/// What the two ends know of a flow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flow {
    pub is_tcp: bool,
    pub service: u16,
    pub client_port: u16,
    /// As the target sees it. It is zero until the first packet has arrived.
    pub source_port: u16,
    /// Each side's next sequence number.
    pub next: [u32; 2],
    /// What the gateway adds to the client's numbers.
    pub shift: u32,
}

pub struct Ends {
    /// By [`Side`].
    sockets: [Socket; 2],
    family: Family,
    client: IpAddr,
    target: IpAddr,
    /// What the client dials for the first Service.
    front: SocketAddr,
    /// Where the target must see packets come from.
    source: IpAddr,
    ttl: u8,
    /// The time in the system calls that send, and so in the whole path.
    pub spent: Duration,
    /// Whether the gateway may drop a SYN, which is then sent again.
    pub may_lose_syns: bool,
    pub lost_syns: u64,
}

/// Keeps the hosts' own stacks from answering what comes by this lane. Packet sockets still hear it.
pub fn silence_hosts(lab: &Lab, lane: &Lane) {
    let program = Program::returning(DROP);
    for host in [&lab.client, &lab.target] {
        host.run(|| program.attach_first(if_nametoindex(lane.outer_name().as_str())?))
            .expect("attach by TCX, which needs Linux 6.6");
    }
}

impl Ends {
    /// Ends with different `number`s, from 0 to 9, share a lane and hear only their own packets.
    pub fn new(lab: &Lab, lane: &Lane, family: Family, is_translated: bool, number: u8) -> Self {
        let (client, target) = (lane.client(family), lane.target(family).ip());
        let (front, source) = match is_translated {
            true => ((lane.proxy(family), LISTEN_PORT), lane.source(family)),
            false => ((target, TARGET_PORT), client),
        };
        let ttl = 0x5f + 0x10 * number;
        let sockets = [&lab.client, &lab.target].map(|host| {
            let socket = host.tap(&lane.outer_name()).into_socket();
            hear_only(&socket, family, ttl);
            socket
        });
        Self {
            sockets,
            family,
            client,
            target,
            front: front.into(),
            source,
            ttl,
            spent: Duration::ZERO,
            may_lose_syns: false,
            lost_syns: 0,
        }
    }

    /// Sends a flow's next packet, and checks that it comes out at the other end, translated.
    pub fn pass(&mut self, flow: &mut Flow, from: Side, flags: u8, payload: &[u8]) {
        let frame = self.frame(flow, from, flags, payload);
        let is_syn = flow.is_tcp && flags == SYN;
        let may_be_lost = is_syn && self.may_lose_syns;
        let (patience, attempts) = if may_be_lost {
            (LOSS, 100)
        } else {
            (PATIENCE, 1)
        };
        let mut buffer = [0; 256];
        let length = (0..attempts).find_map(|attempt| {
            self.lost_syns += u64::from(attempt > 0);
            let start = Instant::now();
            self.sockets[from as usize].send(&frame).expect("send");
            self.spent += start.elapsed();
            receive(&self.sockets[1 - from as usize], &mut buffer, patience)
        });
        let Some(length) = length else {
            panic!(
                "the {from:?}'s packet to or from {} with the flags {flags:#x} is lost: {flow:?}",
                self.front
            )
        };
        assert_eq!(length, frame.len(), "a packet has changed its length");

        let (ends, seq) = parse(self.family, &buffer[ETHERNET_LEN..]);
        if flow.source_port == 0 {
            flow.source_port = ends[0].port();
            flow.shift = seq.wrapping_sub(flow.next[0]);
        }
        let expected = match from {
            Side::Client => self.at_target(flow),
            Side::Target => reversed(self.at_client(flow)),
        };
        assert_eq!(ends, expected, "a packet is translated wrongly");
        let advance = payload.len() as u32 + u32::from(flags & (SYN | FIN) != 0);
        flow.next[from as usize] = flow.next[from as usize].wrapping_add(advance);
    }

    /// The source and the destination of the client's packets, as they leave.
    fn at_client(&self, flow: &Flow) -> [SocketAddr; 2] {
        let front = (self.front.ip(), self.front.port() + flow.service);
        [(self.client, flow.client_port).into(), front.into()]
    }

    /// The same, as they arrive.
    fn at_target(&self, flow: &Flow) -> [SocketAddr; 2] {
        let target = (self.target, TARGET_PORT + flow.service);
        [(self.source, flow.source_port).into(), target.into()]
    }

    fn frame(&self, flow: &Flow, from: Side, flags: u8, payload: &[u8]) -> Vec<u8> {
        let ([source, destination], ack) = match from {
            Side::Client => (self.at_client(flow), flow.next[1]),
            Side::Target => (
                reversed(self.at_target(flow)),
                flow.next[0].wrapping_add(flow.shift),
            ),
        };
        let mut packet = if flow.is_tcp {
            let (window, options) = match flags & SYN {
                0 => (502, &OPTIONS[..]),
                _ => (64_240, &SYN_OPTIONS[..]),
            };
            let ack = if flags & ACK == 0 { 0 } else { ack };
            let segment = Segment {
                window,
                options: options.into(),
                ..Segment::new(flags, flow.next[from as usize], ack)
            };
            Packet::tcp(source, destination, &segment, payload)
        } else {
            Packet::udp(source, destination, payload)
        };
        packet.envelope.ttl = self.ttl;
        let (near, far) = (&MACS[from as usize], &MACS[1 - from as usize]);
        let ethertype = self.family.ethertype().to_be_bytes();
        [&near[..], far, &ethertype, &packet.bytes()].concat()
    }
}

fn reversed([source, destination]: [SocketAddr; 2]) -> [SocketAddr; 2] {
    [destination, source]
}

/// Has a packet socket hear only what was sent with this TTL, a few hops ago.
fn hear_only(mut socket: &Socket, family: Family, ttl: u8) {
    const LOAD_HALF: u16 = 0x28;
    const LOAD_BYTE: u16 = 0x30;
    const AND: u16 = 0x54;
    const IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    let ttl_offset = ETHERNET_LEN as u32 + [8, 7][family as usize];
    let filter = [
        SockFilter::new(LOAD_HALF, 0, 0, 12),
        SockFilter::new(IF_EQUAL, 0, 4, family.ethertype().into()),
        SockFilter::new(LOAD_BYTE, 0, 0, ttl_offset),
        SockFilter::new(AND, 0, 0, 0xf0),
        SockFilter::new(IF_EQUAL, 0, 1, (ttl & 0xf0).into()),
        SockFilter::new(RETURN, 0, 0, u32::MAX),
        SockFilter::new(RETURN, 0, 0, 0),
    ];
    socket.attach_filter(&filter).expect("attach a filter");
    // Otherwise each frame that is sent would be copied for the lane's other sockets.
    let on = 1_i32;
    // SAFETY: the kernel reads the four bytes of `on`.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_PACKET,
            libc::PACKET_QDISC_BYPASS,
            (&raw const on).cast(),
            4,
        )
    };
    assert_eq!(status, 0, "set PACKET_QDISC_BYPASS");
    while socket.read(&mut [0]).is_ok() {}
}

fn receive(mut socket: &Socket, buffer: &mut [u8], patience: Duration) -> Option<usize> {
    socket.read(buffer).ok().or_else(|| {
        let mut readable = [PollFd::new(socket.as_fd(), PollFlags::POLLIN)];
        poll(&mut readable, patience.as_millis() as u16).expect("wait for a frame");
        socket.read(buffer).ok()
    })
}

/// A packet's source and destination, and for TCP its sequence number.
fn parse(family: Family, packet: &[u8]) -> ([SocketAddr; 2], u32) {
    fn field<const N: usize>(packet: &[u8], at: usize) -> [u8; N] {
        *packet[at..].first_chunk().expect("a whole header")
    }
    let (addresses, transport) = match family {
        Family::V4 => ([12, 16].map(|at| IpAddr::from(field::<4>(packet, at))), 20),
        Family::V6 => ([8, 24].map(|at| IpAddr::from(field::<16>(packet, at))), 40),
    };
    let port = |end: usize| u16::from_be_bytes(field(packet, transport + 2 * end));
    (
        [0, 1].map(|end| (addresses[end], port(end)).into()),
        u32::from_be_bytes(field(packet, transport + 4)),
    )
}
