//! One connection or UDP flow of a crowd. It never blocks, so that a thread can drive thousands.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr},
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use mio::{Interest, Registry, Token, unix::SourceFd};
use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::{End, Fate, Kind};
use crate::traffic::seeded_bytes;

/// The bytes in one exchange: its number, and then bytes that no other exchange has.
const MESSAGE: usize = 64;

pub(super) struct Connection {
    socket: Socket,
    serial: u64,
    /// Between an answer and the next request. With none, it waits until it is told to finish.
    pause: Option<Duration>,
    stage: Stage,
    /// Since when it has waited for the far end.
    waiting_since: Option<Instant>,
    next_request: Option<Instant>,
    requests: u64,
    /// From this request on, an answer ends it.
    last_request: Option<u64>,
    received: Vec<u8>,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Connecting,
    Open,
    Closing,
    Ended,
}

impl Connection {
    /// Opens it in the calling thread's namespace. Its events have `serial` as their token.
    pub fn open(
        kind: Kind,
        to: SocketAddr,
        pause: Option<Duration>,
        serial: usize,
        registry: &Registry,
    ) -> io::Result<Self> {
        let is_udp = kind == Kind::Udp;
        let transport = if is_udp { Type::DGRAM } else { Type::STREAM };
        let socket = Socket::new(Domain::for_address(to), transport.nonblocking(), None)?;
        if kind == Kind::Short {
            // One that a crash has cost is reset when it next sends, and it may only be waiting.
            let second = Duration::from_secs(1);
            let keepalive = TcpKeepalive::new().with_time(second).with_interval(second);
            socket.set_tcp_keepalive(&keepalive.with_retries(100))?;
        }
        match socket.connect(&to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let both = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&socket.as_raw_fd()), Token(serial), both)?;
        let (now, from) = (Instant::now(), socket.local_addr()?.as_socket());
        let from = from.expect("an IP address");
        Ok(Self {
            socket,
            serial: serial as u64,
            pause,
            stage: Stage::Connecting,
            waiting_since: Some(now),
            next_request: None,
            requests: 0,
            last_request: (kind == Kind::Short).then_some(2),
            received: Vec::new(),
            fate: Fate {
                kind,
                from,
                to,
                established: None,
                ended: now,
                end: End::Completed,
                longest_stall: Duration::ZERO,
                exchanges: 0,
                unanswered: 0,
            },
        })
    }

    /// Whether it lasts as long as the crowd, and has yet to get its first answer.
    pub fn is_opening(&self) -> bool {
        self.fate.kind != Kind::Short && self.fate.exchanges == 0
    }

    /// The start of its present or next exchange. An idle connection has none.
    pub fn progress(&self) -> Option<Instant> {
        self.waiting_since.or(self.next_request)
    }

    pub fn has_ended(&self) -> bool {
        self.stage == Stage::Ended
    }

    pub fn into_fate(mut self) -> Fate {
        if self.fate.kind == Kind::Udp {
            self.fate.unanswered = self.requests.saturating_sub(self.fate.exchanges);
        }
        self.fate
    }

    /// Has it make one more exchange, and close.
    pub fn finish(&mut self) {
        self.last_request.get_or_insert(self.requests + 1);
        self.pause.get_or_insert_default();
        if self.stage == Stage::Open && self.waiting_since.is_none() {
            self.next_request = Some(Instant::now());
        }
    }

    pub fn on_event(&mut self) {
        let outcome = self.receive();
        self.end_on_error(outcome);
    }

    pub fn on_tick(&mut self, now: Instant, patience: Duration) {
        if (self.waiting_since).is_some_and(|since| now > since + patience) {
            self.end(End::TimedOut);
        } else if self.next_request.is_some_and(|due| now >= due) {
            let outcome = self.request();
            self.end_on_error(outcome);
        }
    }

    fn message(&self, number: u64) -> Vec<u8> {
        let seed = (u64::from(self.fate.from.port()) << 48) ^ (self.serial << 24) ^ number;
        let mut message = seeded_bytes(seed, MESSAGE);
        message[..8].copy_from_slice(&number.to_be_bytes());
        message
    }

    fn request(&mut self) -> io::Result<()> {
        let now = Instant::now();
        self.requests += 1;
        self.waiting_since.get_or_insert(now);
        // Nothing repeats a lost datagram, so UDP cannot wait for the answer.
        let repeat = self.pause.filter(|_| self.fate.kind == Kind::Udp);
        self.next_request = repeat.map(|pause| now + pause);
        (&self.socket).write_all(&self.message(self.requests))
    }

    /// Reads until the socket would block.
    fn receive(&mut self) -> io::Result<()> {
        if self.stage == Stage::Connecting {
            // A socket's first event is the end of its handshake. The write tells how that went.
            (self.stage, self.waiting_since) = (Stage::Open, None);
            let now = Instant::now();
            self.request()?;
            self.fate.established = (self.fate.kind != Kind::Udp).then_some(now);
        }
        let mut buffer = [0; 2 * MESSAGE];
        while !self.has_ended() {
            let length = (&self.socket).read(&mut buffer)?;
            self.received.extend_from_slice(&buffer[..length]);
            match (length, self.stage) {
                (0, Stage::Closing) => self.end(End::Completed),
                (0, _) => return Err(ErrorKind::UnexpectedEof.into()),
                _ if self.fate.kind == Kind::Udp || self.received.len() >= MESSAGE => {
                    self.take_answer()?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn take_answer(&mut self) -> io::Result<()> {
        let is_udp = self.fate.kind == Kind::Udp;
        let number = match self.received.first_chunk() {
            Some(number) if is_udp => u64::from_be_bytes(*number),
            _ => self.fate.exchanges + 1,
        };
        if number > self.requests || self.received != self.message(number) {
            return Err(ErrorKind::InvalidData.into());
        }
        self.received.clear();
        let now = Instant::now();
        if let (Some(since), Some(_)) = (self.waiting_since.take(), self.fate.established) {
            self.fate.longest_stall = self.fate.longest_stall.max(now - since);
        }
        self.fate.established.get_or_insert(now);
        self.fate.exchanges += 1;

        let is_last = self.last_request.is_some_and(|last| number >= last);
        match (is_udp, is_last) {
            (true, true) if number == self.requests => self.end(End::Completed),
            (true, _) => {}
            (false, true) => {
                (self.stage, self.waiting_since) = (Stage::Closing, Some(now));
                self.socket.shutdown(Shutdown::Write)?;
            }
            (false, false) => self.next_request = self.pause.map(|pause| now + pause),
        }
        Ok(())
    }

    fn end_on_error(&mut self, outcome: io::Result<()>) {
        match outcome.map_err(|error| error.kind()) {
            Ok(()) | Err(ErrorKind::WouldBlock) => {}
            // Which of these a RST gives depends on the call that meets it.
            Err(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::NotConnected) => {
                self.end(End::Reset);
            }
            Err(ErrorKind::InvalidData) => self.end(End::WrongBytes),
            Err(other) => self.end(End::Failed(other)),
        }
    }

    fn end(&mut self, end: End) {
        (self.fate.end, self.fate.ended) = (end, Instant::now());
        (self.stage, self.waiting_since, self.next_request) = (Stage::Ended, None, None);
    }
}
