//! Times the stall of a move.
//!
//! TCP waits 200 ms before it sends again, and then twice as long, so its stall says little of when
//! the path came back. A UDP flow that asks every 0.1 ms does. One thread plays both ends, and
//! a veth delivers within the sender's system call, so a path that works answers within the tick.
//! A stall runs from the first tick with no answer to the next with one. A pause of this thread
//! therefore starts none.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream, UdpSocket},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use super::PROBE_PORT;
use crate::{
    bench::workloads::{exchange, listen_at},
    floating::Group,
};

pub const TICK: Duration = Duration::from_micros(100);
/// There are as many idle ones. The busy ones take turns, one in each tick.
const BUSY_CONNECTIONS: usize = 20;
/// The UDP flow is one more.
pub const CONNECTIONS: usize = 2 * BUSY_CONNECTIONS;
/// A connection that cannot make its last exchange in this time is lost.
const LAST_EXCHANGE: Duration = Duration::from_secs(3);

pub struct Outcome {
    pub udp_stall: Duration,
    /// The longest of those that ended.
    pub tcp_stall: Duration,
    pub lost: usize,
}

#[derive(Default)]
struct Stall {
    since: Option<Instant>,
    longest: Duration,
}

impl Stall {
    fn note(&mut self, tick: Instant, is_answered: bool) {
        if !is_answered {
            self.since.get_or_insert(tick);
        } else if let Some(since) = self.since.take() {
            self.longest = self.longest.max(tick - since);
        }
    }
}

/// Both ends of a connection. One that has failed waits for good, so errors need no handling.
struct Connection {
    asker: TcpStream,
    answerer: TcpStream,
    is_waiting: bool,
    stall: Stall,
}

impl Connection {
    fn ask(&mut self) {
        if !self.is_waiting {
            self.is_waiting = true;
            let _ = self.asker.write(&[0]);
        }
    }

    fn advance(&mut self, tick: Instant) {
        if self.is_waiting {
            if let Ok(1) = self.answerer.read(&mut [0]) {
                let _ = self.answerer.write(&[0]);
            }
            self.is_waiting = !matches!(self.asker.read(&mut [0]), Ok(1));
            self.stall.note(tick, !self.is_waiting);
        }
    }
}

pub struct Probe {
    client: UdpSocket,
    /// It is connected, so a flow that comes back with another source port gets no answer.
    target: UdpSocket,
    stall: Stall,
    /// The busy ones, and then the idle ones.
    connections: Vec<Connection>,
}

impl Probe {
    /// Opens the flow and the connections through the floating address.
    pub fn open(group: &Group) -> Self {
        let lab = &group.lab;
        let front = SocketAddr::from((group.addresses[0], PROBE_PORT));
        let at = lab.target.at(PROBE_PORT);
        let listener = listen_at(lab, at);
        let connection = |number| {
            let client = lab.client.connect(front);
            let (target, source) = listener.accept().expect("accept");
            assert_eq!(source.ip(), front.ip(), "the source that the target sees");
            exchange(&client, &target);
            for end in [&client, &target] {
                end.set_nonblocking(true).expect("set a flag");
            }
            // On an idle one the target speaks first, which only a copied flow lets through.
            let (asker, answerer) = match number < BUSY_CONNECTIONS {
                true => (client, target),
                false => (target, client),
            };
            Connection {
                asker,
                answerer,
                is_waiting: false,
                stall: Stall::default(),
            }
        };
        let connections = (0..CONNECTIONS).map(connection).collect();

        let (client, target) = (lab.client.udp(front), lab.target.bind_udp(at));
        client.send(&[0]).expect("send");
        let (_, source) = target.recv_from(&mut [0]).expect("the first datagram");
        target.connect(source).expect("connect");
        for end in [&client, &target] {
            end.set_nonblocking(true).expect("set a flag");
        }
        Self {
            client,
            target,
            stall: Stall::default(),
            connections,
        }
    }

    /// Probes while `event` runs, and then tries every connection once more.
    pub fn during(mut self, event: impl FnOnce()) -> Outcome {
        let (running, ended) = mpsc::channel::<()>();
        let prober = thread::spawn(move || {
            let mut turn = 0;
            while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                turn = (turn + 1) % BUSY_CONNECTIONS;
                self.connections[turn].ask();
                self.tick();
            }
            self.finish()
        });
        event();
        drop(running);
        prober.join().expect("the probe's thread")
    }

    fn tick(&mut self) {
        let (tick, mut is_answered) = (Instant::now(), false);
        let _ = self.client.send(&[0]);
        while self.target.recv(&mut [0]).is_ok() {
            let _ = self.target.send(&[0]);
        }
        while self.client.recv(&mut [0]).is_ok() {
            is_answered = true;
        }
        self.stall.note(tick, is_answered);
        for connection in &mut self.connections {
            connection.advance(tick);
        }
    }

    fn waiting(&self) -> usize {
        let connections = self.connections.iter();
        let waiting = connections.filter(|connection| connection.is_waiting);
        waiting.count() + usize::from(self.stall.since.is_some())
    }

    fn finish(mut self) -> Outcome {
        self.connections.iter_mut().for_each(Connection::ask);
        let start = Instant::now();
        while self.waiting() > 0 && start.elapsed() < LAST_EXCHANGE {
            self.tick();
            thread::sleep(TICK);
        }
        let lost = self.waiting();
        // A UDP flow that never came back has stalled until now.
        self.stall.note(Instant::now(), true);
        let stalls = self.connections.iter();
        let stalls = stalls.map(|connection| connection.stall.longest);
        Outcome {
            udp_stall: self.stall.longest,
            tcp_stall: stalls.max().unwrap_or_default(),
            lost,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn longest(ticks: &[(u64, bool)]) -> u128 {
        let (start, mut stall) = (Instant::now(), Stall::default());
        for &(millisecond, is_answered) in ticks {
            stall.note(start + Duration::from_millis(millisecond), is_answered);
        }
        stall.longest.as_millis()
    }

    #[test]
    fn a_stall_runs_from_the_first_unanswered_tick_to_the_next_answer() {
        let twice = [(1, false), (2, false), (4, true), (5, false), (6, true)];
        assert_eq!(longest(&twice), 3);
    }

    #[test]
    fn a_pause_between_answered_ticks_is_no_stall() {
        assert_eq!(longest(&[(0, true), (500, true)]), 0);
    }
}
