//! The traffic of one lane: busy flows that stay, and connections that come and go. It is seeded,
//! so every lane gets the same packets in the same order.

use std::{
    collections::{HashSet, VecDeque},
    ops::Range,
    thread,
    time::Duration,
};

use fastrand::Rng;

use super::ends::{
    Ends, Flow,
    Side::{self, Client, Target},
};
use crate::raw::{ACK, FIN, RST, SYN};

/// The busy flows of every row but one.
pub const BUSY: usize = 1000;
/// The connections that are open at once, unless a row wants more.
pub const OPEN: usize = 128;

const MESSAGE: [u8; 64] = [0; 64];
const TIMED_PACKETS: u32 = 4000;
const TIMED_CONNECTIONS: u32 = 400;
/// Among packets, a connection closes and another opens after this many.
const PACKETS_FOR_A_CONNECTION: u32 = 64;
/// Among connections, the busy flows have this many packets between two.
const PACKETS_BETWEEN_CONNECTIONS: u32 = 4;

/// The tuples that one lane's traffic may use.
pub struct Tuples {
    /// The busy flows go to these Services in turn, from client ports that count up.
    pub busy_services: Range<u16>,
    pub first_busy_port: u16,
    /// Connections go to one Service, so that its source ports come round soon.
    pub service: u16,
    pub client_ports: Range<u16>,
    /// The gateway's source ports that the connections may use.
    pub source_ports: usize,
    /// How long the gateway keeps a closed connection's source port and slot, if it does.
    pub port_hold: Option<Duration>,
}

pub struct Traffic {
    pub ends: Ends,
    tuples: Tuples,
    rng: Rng,
    busy: Vec<Flow>,
    /// How many tuples of the busy Services have been used.
    made: usize,
    open: Vec<Flow>,
    /// The one longest out of use is first.
    free_ports: VecDeque<u16>,
    /// The connections that have closed since the hold was last waited out.
    closed: usize,
}

impl Traffic {
    pub fn new(ends: Ends, tuples: Tuples) -> Self {
        Self {
            ends,
            rng: Rng::with_seed(tuples.first_busy_port.into()),
            busy: Vec::new(),
            made: 0,
            open: Vec::new(),
            free_ports: tuples.client_ports.clone().collect(),
            closed: 0,
            tuples,
        }
    }

    /// Leaves a table as days of traffic would. It fills with `held` flows, of which the busy ones
    /// stay, and the others end in a random order. Then `connections` come and go, until the
    /// client's ports and the gateway's have come round.
    pub fn age(&mut self, held: usize, connections: usize) {
        let mut stays = Vec::from_iter((0..held).map(|number| number < BUSY));
        self.rng.shuffle(&mut stays);
        let mut passing = Vec::new();
        for stays in stays {
            if stays {
                self.add_busy_flow();
            } else {
                let mut flow = self.next_of_busy_services(true);
                self.ends.pass(&mut flow, Client, SYN, &[]);
                passing.push(flow);
            }
        }
        self.rng.shuffle(&mut passing);
        for mut flow in passing {
            self.ends.pass(&mut flow, Client, RST, &[]);
        }
        self.wait_out_hold();
        self.keep_open(OPEN);
        let connections = connections.max(self.tuples.client_ports.len());
        let ports: HashSet<u16> = (0..connections).map(|_| self.replace()).collect();
        assert!(ports.len() < connections, "no source port came round");
    }

    /// Opens flows until so many are busy, TCP and UDP in turn.
    pub fn keep_busy(&mut self, flows: usize) {
        (self.busy.len()..flows).for_each(|_| self.add_busy_flow());
    }

    pub fn keep_open(&mut self, connections: usize) {
        (self.open.len()..connections).for_each(|_| _ = self.connect());
    }

    /// Closes the connections, and has the gateway forget those that it keeps in TIME_WAIT: a SYN
    /// replaces each, and a RST before any answer leaves nothing.
    pub fn forget_connections(&mut self) {
        while !self.open.is_empty() {
            self.close_one();
        }
        for port in self.free_ports.clone() {
            self.await_source_ports(1);
            let mut flow = self.flow(true, self.tuples.service, port);
            self.ends.pass(&mut flow, Client, SYN, &[]);
            self.ends.pass(&mut flow, Client, RST, &[]);
            self.closed += 1;
        }
        self.wait_out_hold();
    }

    /// Those of the open connections, as the target sees them.
    pub fn source_ports(&self) -> HashSet<u16> {
        self.open.iter().map(|flow| flow.source_port).collect()
    }

    /// The last slice was another lane's, and has left the caches cold.
    pub fn warm_up(&mut self) {
        let untimed = TIMED_CONNECTIONS / 10;
        self.await_source_ports((untimed + TIMED_CONNECTIONS) as usize);
        for flow in self.busy.iter_mut().take(BUSY) {
            self.ends.pass(flow, Client, ACK, &MESSAGE);
            self.ends.pass(flow, Target, ACK, &MESSAGE);
        }
        (0..untimed).for_each(|_| _ = self.replace());
    }

    /// Nanoseconds for a packet of a busy flow. The connections in between are not counted.
    pub fn packets(&mut self) -> f64 {
        let mut total = Duration::ZERO;
        for number in 0..TIMED_PACKETS {
            total += self.timed(Self::packet);
            if number % PACKETS_FOR_A_CONNECTION == 0 {
                self.replace();
            }
        }
        total.as_nanos() as f64 / f64::from(TIMED_PACKETS)
    }

    /// Nanoseconds for a connection's eight packets. The busy flows' in between are not counted.
    pub fn connections(&mut self) -> f64 {
        let mut total = Duration::ZERO;
        for _ in 0..TIMED_CONNECTIONS {
            total += self.timed(|traffic| _ = traffic.replace());
            (0..PACKETS_BETWEEN_CONNECTIONS).for_each(|_| self.packet());
        }
        total.as_nanos() as f64 / f64::from(TIMED_CONNECTIONS)
    }

    /// Closes one of the connections and opens another, whose source port it gives.
    pub fn replace(&mut self) -> u16 {
        self.close_one();
        self.connect()
    }

    fn timed(&mut self, work: impl FnOnce(&mut Self)) -> Duration {
        let before = self.ends.spent;
        work(self);
        self.ends.spent - before
    }

    fn packet(&mut self) {
        let number = self.rng.usize(..self.busy.len());
        let from: Side = if self.rng.bool() { Client } else { Target };
        self.ends.pass(&mut self.busy[number], from, ACK, &MESSAGE);
    }

    fn add_busy_flow(&mut self) {
        let mut flow = self.next_of_busy_services(self.busy.len().is_multiple_of(2));
        if flow.is_tcp {
            self.shake_hands(&mut flow);
        } else {
            self.exchange(&mut flow);
        }
        self.busy.push(flow);
    }

    fn next_of_busy_services(&mut self, is_tcp: bool) -> Flow {
        let services = &self.tuples.busy_services;
        let service = services.start + (self.made % services.len()) as u16;
        let port = self.tuples.first_busy_port + (self.made / services.len()) as u16;
        self.made += 1;
        self.flow(is_tcp, service, port)
    }

    fn flow(&mut self, is_tcp: bool, service: u16, client_port: u16) -> Flow {
        Flow {
            is_tcp,
            service,
            client_port,
            next: [self.rng.u32(..), self.rng.u32(..)],
            ..Flow::default()
        }
    }

    /// Waits out the hold, unless half of the spare source ports would be free after so many more connections.
    fn await_source_ports(&mut self, connections: usize) {
        let spare = self.tuples.source_ports - self.open.len();
        if self.closed + connections > spare / 2 {
            self.wait_out_hold();
        }
    }

    /// Afterwards no closed connection holds a source port or a slot.
    fn wait_out_hold(&mut self) {
        thread::sleep(self.tuples.port_hold.unwrap_or_default());
        self.closed = 0;
    }

    fn connect(&mut self) -> u16 {
        self.await_source_ports(1);
        let port = self.free_ports.pop_front().expect("a free client port");
        let mut flow = self.flow(true, self.tuples.service, port);
        self.shake_hands(&mut flow);
        self.exchange(&mut flow);
        self.open.push(flow);
        flow.source_port
    }

    fn shake_hands(&mut self, flow: &mut Flow) {
        for (from, flags) in [(Client, SYN), (Target, SYN | ACK), (Client, ACK)] {
            self.ends.pass(flow, from, flags, &[]);
        }
    }

    fn exchange(&mut self, flow: &mut Flow) {
        self.ends.pass(flow, Client, ACK, &MESSAGE);
        self.ends.pass(flow, Target, ACK, &MESSAGE);
    }

    fn close_one(&mut self) {
        let mut flow = self.open.swap_remove(self.rng.usize(..self.open.len()));
        for (from, flags) in [(Client, FIN | ACK), (Target, FIN | ACK), (Client, ACK)] {
            self.ends.pass(&mut flow, from, flags, &[]);
        }
        self.free_ports.push_back(flow.client_port);
        self.closed += 1;
    }
}
