//! The clients of all lanes. Each is a thread that compares every byte that it gets back.

use std::{
    io,
    net::{SocketAddr, TcpStream, UdpSocket},
    os::fd::AsRawFd,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::{
    counts::{BYTES, Counts, IN_USE, PACKETS, TCP_FLOWS, UDP_FLOWS},
    lanes::{Lane, Shape},
    outage::{Attempt, Gate},
};
use crate::{
    Conversation, Lab, Load, PATIENCE,
    net::{anywhere, be_patient, dial},
    traffic::echo_datagram,
};

/// Outlasts TCP's back-off over several outages in a row.
const TCP_PATIENCE: Duration = Duration::from_secs(60);
/// The wait for a datagram that may well be lost.
const OUTAGE_PATIENCE: Duration = Duration::from_millis(200);

/// Dropping it stops the clients.
pub struct Clients {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    gate: Gate,
    lane_counts: Vec<Mutex<Counts>>,
    udp_flows: AtomicU32,
    stopping: AtomicBool,
}

impl Clients {
    pub fn start(lab: &Lab, lanes: &[Lane], random: &mut Rng) -> Self {
        let shared = Arc::new(Shared {
            gate: Gate::default(),
            lane_counts: lanes.iter().map(|_| Mutex::default()).collect(),
            udp_flows: AtomicU32::new(0),
            stopping: AtomicBool::new(false),
        });
        let mut threads = Vec::new();
        for (index, lane) in lanes.iter().enumerate() {
            let fronts = [lab.balancer.at(lane.port), lab.balancer.at6(lane.port)];
            for front in fronts.into_iter().cycle().take(lane.clients as usize) {
                let (shared, lane, random) = (shared.clone(), *lane, random.fork());
                threads.push(lab.client.spawn(move || {
                    let client = Client {
                        shared: &shared,
                        counts: &shared.lane_counts[index],
                        lane,
                        front,
                        random,
                    };
                    client.run();
                }));
            }
        }
        Self { shared, threads }
    }

    pub fn gate(&self) -> &Gate {
        &self.shared.gate
    }

    /// In the order of the lanes.
    pub fn lane_counts(&self) -> Vec<Counts> {
        let lane_counts = self.shared.lane_counts.iter();
        lane_counts
            .map(|lane| lane.lock().unwrap().clone())
            .collect()
    }

    /// Brings every connection to an orderly end.
    pub fn stop(&mut self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        for thread in self.threads.drain(..) {
            thread.join().expect("a client");
        }
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
    }
}

struct Client<'a> {
    shared: &'a Shared,
    counts: &'a Mutex<Counts>,
    lane: Lane,
    front: SocketAddr,
    random: Rng,
}

impl<'a> Client<'a> {
    fn run(mut self) {
        while self.rest() {
            match self.lane.shape {
                Shape::Datagrams => self.udp_flow(),
                _ => self.connection(),
            }
        }
    }

    /// False once the run is over.
    fn rest(&mut self) -> bool {
        thread::sleep(self.lane.rest.mul_f64(0.5 + self.random.f64()));
        !self.shared.stopping.load(Ordering::Relaxed)
    }

    fn counts(&self) -> MutexGuard<'a, Counts> {
        self.counts.lock().unwrap()
    }

    fn connection(&mut self) {
        let promise = self.shared.gate.promise(Attempt::Opening);
        if self.lane.sheltered && promise.is_none() {
            return;
        }
        self.counts().attempts += 1;
        let began = Instant::now();
        let dialled = dial(anywhere(self.front), self.front, TCP_PATIENCE);
        self.counts().expect(TCP_FLOWS, 1, dialled.is_ok());
        if let (Shape::Answers, Ok(stream)) = (self.lane.shape, &dialled) {
            // A target in TIME_WAIT may reject a SYN, and its repetition is then another flow.
            let repeated = retransmissions(stream);
            self.counts().expect(TCP_FLOWS, repeated.into(), false);
        }
        let stream = match dialled.and_then(|stream| self.exchange(&stream).map(|()| stream)) {
            Ok(stream) => stream,
            Err(error) => return self.counts().fail("opening", &error, promise.is_none()),
        };
        if promise.is_some() {
            let (mut counts, took) = (self.counts(), began.elapsed().as_millis() as u64);
            counts.slowest_opening_ms = counts.slowest_opening_ms.max(took);
        }
        // A RST is sent only once, so only a sheltered client can be sure that it ends the flow.
        if self.lane.sheltered && self.random.bool() {
            return stream.reset();
        }
        drop(promise);
        self.counts().open += 1;
        let outcome = self.carry_on(&stream);
        let mut counts = self.counts();
        counts.open -= 1;
        if let Err(error) = outcome {
            counts.fail(IN_USE, &error, false);
        }
    }

    fn carry_on(&mut self, stream: &TcpStream) -> io::Result<()> {
        if let Shape::Streams(longest) = self.lane.shape {
            let end = longest.map(|longest| Instant::now() + longest.mul_f64(self.random.f64()));
            while self.rest() && end.is_none_or(|end| Instant::now() < end) {
                self.exchange(stream)?;
            }
        }
        match self.lane.shape {
            Shape::Answers => stream.expect_end(),
            _ => stream.finish(),
        }
    }

    fn exchange(&mut self, stream: &TcpStream) -> io::Result<()> {
        let length = match (self.lane.shape, self.random.u8(..100)) {
            (Shape::Answers, _) => Load::MESSAGE,
            (_, 0) => self.random.usize(1..=60_000),
            _ => self.random.usize(1..=2_000),
        };
        stream.echo(self.random.u64(..), length)?;
        self.counts().streamed(length as u64);
        Ok(())
    }

    fn udp_flow(&mut self) {
        // Ports go in turn: one drawn at random could belong to a flow that has not expired yet.
        let turn = self.shared.udp_flows.fetch_add(1, Ordering::Relaxed);
        let from = (anywhere(self.front).ip(), 10_000 + (turn % 20_000) as u16);
        let socket = crate::when_free(|| UdpSocket::bind(from)).expect("bind a client's port");
        socket.connect(self.front).expect("a route to the front");
        let (gate, sheltered) = (&self.shared.gate, self.lane.sheltered);
        for serial in 0..self.random.u32(1..=if sheltered { 3 } else { 50 }) {
            let promise = gate.promise(Attempt::Datagram);
            if sheltered && promise.is_none() {
                return;
            }
            let answered = self.datagram(&socket, promise.is_none());
            drop(promise);
            if serial == 0 {
                self.counts().expect(UDP_FLOWS, 1, answered);
            }
            // A late answer must not be taken for the next one's.
            if !answered || !self.rest() {
                return;
            }
        }
    }

    fn datagram(&mut self, socket: &UdpSocket, in_outage: bool) -> bool {
        let patience = if in_outage { OUTAGE_PATIENCE } else { PATIENCE };
        be_patient(socket, patience).expect("set time-outs");
        let length = self.random.usize(1..=1_200);
        let outcome = echo_datagram(socket, self.random.u64(..), length);
        let mut counts = self.counts();
        counts.attempts += 1;
        // A packet is counted as it reaches the proxy, with its UDP and IP headers.
        let over_ipv6 = [self.front.is_ipv6(), self.lane.ipv6_target];
        for (way, ipv6) in over_ipv6.into_iter().enumerate() {
            let size = length as u64 + if ipv6 { 48 } else { 28 };
            counts.expect(PACKETS[way], 1, outcome.is_ok());
            counts.expect(BYTES[way], size, outcome.is_ok());
        }
        match &outcome {
            Ok(()) => counts.verified_bytes += length as u64,
            Err(error) => counts.fail("datagram", error, in_outage),
        }
        outcome.is_ok()
    }
}

fn retransmissions(stream: &TcpStream) -> u32 {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the struct is all integers, and the kernel writes at most `length` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (socket, place) = (stream.as_raw_fd(), (&raw mut info).cast());
        let result = libc::getsockopt(socket, libc::SOL_TCP, libc::TCP_INFO, place, &mut length);
        assert_eq!(result, 0, "read TCP_INFO");
        info.tcpi_total_retrans
    }
}
