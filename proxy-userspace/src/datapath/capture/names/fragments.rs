//! Puts fragmented packets together again.
//!
//! etherparse's own pool has no bound, so this one keeps its buffers.

use std::{
    collections::VecDeque,
    net::IpAddr,
    time::{Duration, Instant},
};

use etherparse::{IpFragOffset, IpHeaders, IpNumber, IpPayloadSlice, defrag::IpDefragBuf};

/// The unfinished packets of one Pod. Beyond that the oldest is given up.
const MAX_PACKETS: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(2);

/// Source, destination, protocol and identification.
type Key = (IpAddr, IpAddr, IpNumber, u32);

#[derive(Default)]
pub struct Fragments(VecDeque<(Key, Instant, IpDefragBuf)>);

impl Fragments {
    /// Gives the whole payload once this was the last piece that it lacked.
    pub fn add(
        &mut self,
        (from, to): (IpAddr, IpAddr),
        headers: &IpHeaders,
        piece: &IpPayloadSlice<'_>,
        now: Instant,
    ) -> Option<Vec<u8>> {
        self.expire(now);
        let (id, offset, has_more) = position(headers)?;
        let key = (from, to, piece.ip_number, id);
        let known = self.0.iter().position(|(other, ..)| *other == key);
        let (since, mut buffer) = match known.and_then(|index| self.0.remove(index)) {
            Some((_, since, buffer)) => (since, buffer),
            None => (now, IpDefragBuf::new(piece.ip_number, vec![], vec![])),
        };
        buffer.add(offset, has_more, piece.payload).ok()?;
        if buffer.is_complete() {
            return Some(buffer.take_bufs().0);
        }
        if self.0.len() == MAX_PACKETS {
            self.0.pop_front();
        }
        self.0.push_back((key, since, buffer));
        None
    }

    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|(_, since, _)| now < *since + TIMEOUT);
    }
}

/// The packet's identification, the piece's offset, and whether more follow it.
fn position(headers: &IpHeaders) -> Option<(u32, IpFragOffset, bool)> {
    Some(match headers {
        IpHeaders::Ipv4(ip, _) => (
            ip.identification.into(),
            ip.fragment_offset,
            ip.more_fragments,
        ),
        IpHeaders::Ipv6(_, extensions) => {
            let piece = extensions.fragment.as_ref()?;
            (
                piece.identification,
                piece.fragment_offset,
                piece.more_fragments,
            )
        }
    })
}
