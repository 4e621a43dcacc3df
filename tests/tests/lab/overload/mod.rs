//! At a limit and past it: what fits is served, the rest is refused at once, and a reply reaches
//! only its sender.

mod datagrams;
mod handshakes;
mod isolation;
mod many_services;
mod seeded;
mod vanished;

use std::{
    io::{self, ErrorKind},
    net::{SocketAddr, TcpStream, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use outfall_tests::*;

/// What a scenario runs out of.
#[derive(Clone, Copy, Debug)]
enum Shortage {
    Slots,
    Ports,
}

impl Shortage {
    fn limit(self, config: Config, room: usize) -> Config {
        match self {
            Self::Slots => config.set("limits.flows", room),
            Self::Ports => config.set("limits.sourcePorts", format!("20000-{}", 19_999 + room)),
        }
    }

    /// The refusals that the proxy has counted for it, over all Services.
    fn refusals(self, proxy: &Proxy) -> usize {
        let reason = match self {
            Self::Slots => "table_full",
            Self::Ports => "ports_exhausted",
        };
        let labels = [("reason", reason)];
        proxy.metrics().count("outfall_drops_total", &labels) as usize
    }
}

/// Services of these names on one port of the lab's target, with consecutive listen ports.
fn sharing_a_target(lab: &Lab, names: &[&str]) -> Config {
    let service = |(port, name): (u16, &&str)| {
        Service::new(name, lab.target.address())
            .tcp(port, TARGET_PORT)
            .udp(port, TARGET_PORT)
    };
    let services = (LISTEN_PORT..).zip(names).map(service);
    services.fold(Config::default(), Config::service)
}

/// Counts to `count` by a timetable, which makes up for a stall of the machine.
fn paced(count: usize, per_second: u32) -> impl Iterator<Item = usize> {
    let start = Instant::now();
    (0..count).inspect(move |&n| {
        let due = Duration::from_secs(n as u64) / per_second;
        thread::sleep(due.saturating_sub(start.elapsed()));
    })
}

/// A request, and what the target sends back.
type Tag = [u8; 8];

fn tag(number: usize) -> Tag {
    (number as u64).to_be_bytes()
}

/// What a client got for its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    Served,
    Refused,
    /// The reply to another's request.
    Misdelivered,
    Unanswered,
    Failed(ErrorKind),
}

impl Outcome {
    /// Classifies one `read` or `recv` by the client that sent `own`.
    fn of(own: Tag, read: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> Self {
        let mut reply = [0; 2 * size_of::<Tag>()];
        match read(&mut reply).map_err(|error| error.kind()) {
            Ok(0) => Self::Failed(ErrorKind::UnexpectedEof),
            Ok(length) if reply[..length] == own => Self::Served,
            Ok(_) => Self::Misdelivered,
            Err(ErrorKind::ConnectionRefused) => Self::Refused,
            Err(ErrorKind::WouldBlock) => Self::Unanswered,
            Err(other) => Self::Failed(other),
        }
    }

    fn count(self, among: &[Self]) -> usize {
        among.iter().filter(|outcome| **outcome == self).count()
    }
}

/// A UDP client with one request. Its socket stays open, so no other client gets its port.
struct Request {
    socket: UdpSocket,
    tag: Tag,
}

impl Request {
    fn send(client: &Host, to: SocketAddr, number: usize) -> Self {
        let (socket, tag) = (client.udp(to), tag(number));
        socket.send(&tag).unwrap();
        Self { socket, tag }
    }

    fn outcome(&self) -> Outcome {
        let patience = stretched(Duration::from_secs(2));
        self.socket.set_read_timeout(Some(patience)).unwrap();
        Outcome::of(self.tag, |reply| self.socket.recv(reply))
    }
}

/// Echoes the datagrams that wait at a target's socket, until none has come for a moment.
fn answer_all(target: &UdpSocket) {
    let moment = stretched(Duration::from_millis(200));
    target.set_read_timeout(Some(moment)).unwrap();
    let mut tag = Tag::default();
    while let Ok((_, source)) = target.recv_from(&mut tag) {
        target.send_to(&tag, source).unwrap();
    }
}
