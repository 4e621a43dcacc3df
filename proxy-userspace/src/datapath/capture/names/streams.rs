//! Finds the messages in what DNS servers send to a Pod over TCP.
//!
//! A segment is handed on only when all before it has been read, and each message that it
//! completes has been accepted. So the Pod never has a whole message sooner than the agent.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use etherparse::TcpHeader;

/// Of one Pod. Beyond that the one that has been silent longest is forgotten.
const MAX_STREAMS: usize = 1024;
/// The bytes of unfinished messages that one Pod may have.
const MAX_BUFFERED: usize = 512 << 10;
/// How long after its end a stream may still repeat a segment.
const LINGER: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    HandOn,
    /// The server will send it again.
    Drop,
    /// The stream cannot be followed, and the Pod gets a RST with this sequence number.
    Reset(u32),
}

/// By the server's end and the Pod's.
#[derive(Default)]
pub struct Streams(HashMap<(SocketAddr, SocketAddr), Stream>);

struct Stream {
    /// The sequence number of its first byte.
    start: u32,
    /// How many bytes have come in order.
    received: u64,
    /// The last of those, which are no whole message yet.
    unfinished: Vec<u8>,
    last_seen: Instant,
    has_ended: bool,
}

impl Streams {
    pub fn receive(
        &mut self,
        ends: (SocketAddr, SocketAddr),
        header: &TcpHeader,
        payload: &[u8],
        now: Instant,
        accept: &mut dyn FnMut(&[u8]) -> bool,
    ) -> Verdict {
        let first = header.sequence_number.wrapping_add(header.syn.into());
        if header.syn && self.0.get(&ends).is_none_or(|known| known.start != first) {
            self.open(ends, first, now);
        }
        let Some(stream) = self.0.get_mut(&ends) else {
            return if payload.is_empty() {
                Verdict::HandOn
            } else {
                Verdict::Reset(first)
            };
        };
        stream.last_seen = now;
        stream.has_ended |= header.fin || header.rst;
        if payload.is_empty() {
            return Verdict::HandOn;
        }

        let next = stream.start.wrapping_add(stream.received as u32);
        let repeated = next.wrapping_sub(first);
        if repeated.cast_signed() < 0 || u64::from(repeated) > stream.received {
            return Verdict::Drop;
        }
        let fresh = payload.get(repeated as usize..).unwrap_or_default();
        if stream.read(fresh, accept) && self.buffered() <= MAX_BUFFERED {
            return Verdict::HandOn;
        }
        self.0.remove(&ends);
        Verdict::Reset(next)
    }

    pub fn expire(&mut self, now: Instant) {
        (self.0).retain(|_, stream| !stream.has_ended || now < stream.last_seen + LINGER);
    }

    fn open(&mut self, ends: (SocketAddr, SocketAddr), start: u32, now: Instant) {
        if self.0.len() >= MAX_STREAMS {
            let streams = self.0.iter();
            let least = streams.min_by_key(|(_, stream)| (!stream.has_ended, stream.last_seen));
            if let Some(ends) = least.map(|(ends, _)| *ends) {
                self.0.remove(&ends);
            }
        }
        let stream = Stream {
            start,
            received: 0,
            unfinished: Vec::new(),
            last_seen: now,
            has_ended: false,
        };
        self.0.insert(ends, stream);
    }

    fn buffered(&self) -> usize {
        self.0.values().map(|stream| stream.unfinished.len()).sum()
    }
}

impl Stream {
    /// False if a message was not accepted.
    fn read(&mut self, fresh: &[u8], accept: &mut dyn FnMut(&[u8]) -> bool) -> bool {
        self.received += fresh.len() as u64;
        self.unfinished.extend(fresh);
        let mut rest = self.unfinished.as_slice();
        while let Some((len, after)) = rest.split_first_chunk()
            && let Some((message, after)) = after.split_at_checked(u16::from_be_bytes(*len).into())
        {
            if !accept(message) {
                return false;
            }
            rest = after;
        }
        if rest.len() < self.unfinished.len() {
            self.unfinished = rest.to_vec();
        }
        true
    }
}
