//! The cost of a SYN that is refused, beside that of one that is accepted.
//!
//! Each timed SYN crosses two veth pairs and ends at a host's firewall: the target's if it was
//! accepted, and as a RST at the client's if it was refused.

use std::{
    net::{IpAddr, SocketAddr, TcpListener},
    path::PathBuf,
};

use socket2::{Domain, Protocol, Socket, Type};

use super::{Arena, Rounds, Row, Shortage, by_round, lone_service};
use crate::{
    Conversation, PATIENCE,
    bench::{
        Spread,
        lane::{Family::V4, Lane},
        workloads::{Slice, each},
    },
    net::dial,
    raw::{Packet, SYN, Segment},
};

const SOURCE_PORTS: u32 = 16_384;
/// The Service's ports. Between them they have source ports for the whole table.
const PORTS: u16 = 4;
const SLOTS: u32 = SOURCE_PORTS * PORTS as u32;
const SYNS: u32 = 100;
/// The timed SYNs come from here up, and real connections from below.
const FIRST_TIMED_PORT: u16 = 20_000;
/// By this the target's firewall tells a timed SYN.
const WINDOW: u16 = 4321;
/// As Linux sends them: the MSS, SACK, timestamps and the window's scale.
const OPTIONS: [u8; 20] = [
    2, 4, 5, 180, 4, 2, 8, 10, 0, 0, 0, 1, 0, 0, 0, 0, 1, 3, 3, 7,
];

pub fn ratio(shortage: Shortage) -> String {
    format!("refused SYN, {}: cost ÷ an accepted one's", shortage.name())
}

pub fn rows(arena: &Arena) -> Vec<Row> {
    arena.progress.set_message("using up ports and slots");
    let wire = arena.wire();
    let of_build = |build: &PathBuf| {
        let roomy = arena.lane(build, |lane| {
            lone_service(lane, PORTS).set("timeouts.tcpHandshake", "1h")
        });
        let [ports, slots] = Shortage::BOTH.map(|shortage| {
            let (ports, room) = match shortage {
                Shortage::Ports => (1, SOURCE_PORTS),
                Shortage::Slots => (PORTS, SLOTS),
            };
            let lane = arena.lane(build, |lane| {
                shortage.limit(lone_service(lane, ports), room)
            });
            Ends::new(arena, &lane, ports).hold(arena, room);
            (lane, ports)
        });
        [(roomy, PORTS), ports, slots]
    };
    let lanes: Vec<_> = arena.builds.iter().map(of_build).collect();
    for (host, timed) in [
        (
            &arena.lab.client,
            format!("tcp dport >= {FIRST_TIMED_PORT}"),
        ),
        (
            &arena.lab.target,
            format!("tcp flags == syn tcp window {WINDOW}"),
        ),
    ] {
        host.nft(&format!(
            "table ip timed {{ chain early {{ type filter hook prerouting priority raw; {timed} drop; }}; }}"
        ));
    }

    let mut slices = vec![syns(arena, &wire, PORTS, None)];
    for [(roomy, ports), full @ ..] in &lanes {
        slices.push(syns(
            arena,
            roomy,
            *ports,
            Some(Ends::new(arena, roomy, *ports)),
        ));
        slices.extend(
            full.iter()
                .map(|(lane, ports)| syns(arena, lane, *ports, None)),
        );
    }
    let samples = arena.race("refusals", slices, arena.effort.rounds / 3);
    for [(roomy, _), full @ ..] in &lanes {
        assert_eq!(drops(roomy, &[]), 0, "a SYN that had room was refused");
        for ((lane, _), shortage) in full.iter().zip(Shortage::BOTH) {
            let refused = drops(lane, &[("reason", shortage.reason())]);
            assert!(refused >= samples[0].len() as u64 * u64::from(SYNS));
            assert_eq!(
                lane.middle
                    .metrics()
                    .count("outfall_connections_total", &[]),
                lane.middle.active("busy")
            );
        }
    }
    summarize(&samples[0], &samples[1..])
}

fn drops(lane: &Lane, labels: &[(&str, &str)]) -> u64 {
    lane.middle.metrics().count("outfall_drops_total", labels)
}

/// Each build has three slices: with room, and then one for each shortage.
fn summarize(wire: &[Vec<f64>], builds: &[Rounds]) -> Vec<Row> {
    let row = |measure: String, figure: &dyn Fn(&[Rounds]) -> Spread| Row {
        measure,
        figures: builds.chunks(3).map(figure).collect(),
    };
    let added = |own: &[Vec<f64>]| by_round(own, wire, |own, wire| own - wire);
    let mut rows = vec![row("accepted SYN, ns over the wire".into(), &|build| {
        added(&build[0])
    })];
    for (slice, shortage) in (1..).zip(Shortage::BOTH) {
        let cost = format!("refused SYN, {}, ns over the wire", shortage.name());
        rows.push(row(cost, &|build| added(&build[slice])));
        rows.push(row(ratio(shortage), &|build| {
            let cost = |slice: usize, round: usize| build[slice][round][0] - wire[round][0];
            Spread::of((0..wire.len()).map(|round| cost(slice, round) / cost(0, round)))
        }));
    }
    rows
}

/// Makes real connections through a lane, each with a tuple of its own.
struct Ends {
    client: IpAddr,
    front: SocketAddr,
    listeners: Vec<TcpListener>,
    made: usize,
}

impl Ends {
    fn new(arena: &Arena, lane: &Lane, ports: u16) -> Self {
        let target = lane.target(V4);
        let listen = |n| TcpListener::bind((target.ip(), target.port() + n)).expect("listen");
        Self {
            client: lane.client(V4),
            front: lane.front(V4),
            listeners: arena.lab.target.run(|| (0..ports).map(listen).collect()),
            made: 0,
        }
    }

    /// Leaves an established flow, whose ends need no descriptors.
    fn connect(&mut self) {
        let (turn, port) = (
            self.made / self.listeners.len(),
            self.made % self.listeners.len(),
        );
        let from = (self.client, 1024 + turn as u16).into();
        let to = (self.front.ip(), self.front.port() + port as u16).into();
        let near = dial(from, to, PATIENCE).expect("a connection that has room");
        self.listeners[port].accept().expect("accept").0.vanish();
        near.vanish();
        self.made += 1;
    }

    fn hold(mut self, arena: &Arena, count: u32) {
        arena
            .lab
            .client
            .run(|| (0..count).for_each(|_| self.connect()));
    }
}

/// Nanoseconds for a SYN with a new tuple. `ends` shows the proxy that its target still answers.
fn syns(arena: &Arena, lane: &Lane, ports: u16, mut ends: Option<Ends>) -> Slice {
    let raw = Some(Protocol::from(libc::IPPROTO_RAW));
    let socket = arena
        .lab
        .client
        .run(|| Socket::new(Domain::IPV4, Type::RAW, raw));
    let socket = socket.expect("open a raw socket");
    let (client, front, mut sent) = (lane.client(V4), lane.front(V4), 0);
    socket.connect(&front.into()).expect("choose a route");
    let segment = Segment {
        window: WINDOW,
        options: OPTIONS.into(),
        ..Segment::new(SYN, 1, 0)
    };
    Box::new(move || {
        if let Some(ends) = &mut ends {
            (0..ports).for_each(|_| ends.connect());
        }
        let syn = |_| {
            sent += 1;
            let from = (client, FIRST_TIMED_PORT + sent).into();
            let to = (front.ip(), front.port() + sent % ports).into();
            Packet::tcp(from, to, &segment, &[]).bytes()
        };
        let packets: Vec<_> = (0..SYNS + SYNS / 10).map(syn).collect();
        let mut packets = packets.iter();
        vec![each(SYNS, || {
            socket.send(packets.next().expect("a SYN")).expect("send");
        })]
    })
}
