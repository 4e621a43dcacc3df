//! From the packets that the programs hold back to those that the Pod is handed.
//!
//! Each is built anew, since a veth leaves checksums unfinished. Loopback takes 64 kB at once, so
//! neither a reassembled datagram nor a segment of that size has to be cut up again.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Instant,
};

use etherparse::{IpHeaders, IpNumber, TcpHeader, UdpSlice};

use super::{
    answer::{self, Answer},
    fragments::Fragments,
    streams::{Streams, Verdict},
};
use crate::datapath::resets::{ip_header, segment};

pub const DNS_PORT: u16 = proxy_common::capture::DNS_PORT.get();

/// Puts an answer in force. False if that fails.
pub type Accept<'a> = &'a mut dyn FnMut(&Answer) -> bool;

/// The state of one Pod.
#[derive(Default)]
pub struct Interceptor {
    pub servers: Arc<[IpAddr]>,
    /// The Pod's own. A packet to any other would be routed back out, from the server's address.
    pub addresses: Vec<IpAddr>,
    fragments: Fragments,
    streams: Streams,
}

impl Interceptor {
    /// Takes an IP packet, and gives the one to hand on, with its destination.
    pub fn receive(
        &mut self,
        packet: &[u8],
        now: Instant,
        accept: Accept<'_>,
    ) -> Option<(IpAddr, Vec<u8>)> {
        let (headers, piece) = IpHeaders::from_slice(packet).ok()?;
        let (from, to) = match &headers {
            IpHeaders::Ipv4(ip, _) => (ip.source.into(), ip.destination.into()),
            IpHeaders::Ipv6(ip, _) => (ip.source.into(), ip.destination.into()),
        };
        if !self.servers.contains(&from) || !self.addresses.contains(&to) {
            return None;
        }
        let whole;
        let payload = if piece.fragmented {
            whole = self.fragments.add((from, to), &headers, &piece, now)?;
            &whole
        } else {
            piece.payload
        };
        let packet = match piece.ip_number {
            IpNumber::UDP => datagram((from, to), payload, piece.fragmented, accept),
            IpNumber::TCP => self.segment((from, to), payload, now, accept),
            _ => None,
        };
        Some((to, packet?))
    }

    pub fn expire(&mut self, now: Instant) {
        self.fragments.expire(now);
        self.streams.expire(now);
    }

    fn segment(
        &mut self,
        (from, to): (IpAddr, IpAddr),
        bytes: &[u8],
        now: Instant,
        accept: Accept<'_>,
    ) -> Option<Vec<u8>> {
        let (header, payload) = TcpHeader::from_slice(bytes).ok()?;
        if header.source_port != DNS_PORT {
            return None;
        }
        let server = SocketAddr::new(from, DNS_PORT);
        let pod = SocketAddr::new(to, header.destination_port);
        let accept = &mut |message: &[u8]| accepted_len(message, accept) == Some(message.len());
        match (self.streams).receive((server, pod), &header, payload, now, accept) {
            Verdict::Drop => None,
            Verdict::Reset(seq) => {
                segment(server, pod, seq, header.acknowledgment_number, None).ok()
            }
            Verdict::HandOn => {
                let (tcp, mut packet) = (ip_header(from, to).ok()?.tcp_header(header), Vec::new());
                tcp.write(&mut packet, payload).ok()?;
                Some(packet)
            }
        }
    }
}

fn datagram(
    (from, to): (IpAddr, IpAddr),
    bytes: &[u8],
    was_fragmented: bool,
    accept: Accept<'_>,
) -> Option<Vec<u8>> {
    let udp = UdpSlice::from_slice(bytes).ok()?;
    let payload = match udp.source_port() {
        DNS_PORT => &udp.payload()[..accepted_len(udp.payload(), accept)?],
        // The programs cannot see the port of a later fragment, so they hold them all.
        _ if was_fragmented => udp.payload(),
        _ => return None,
    };
    let (ip, mut packet) = (ip_header(from, to).ok()?, Vec::new());
    let udp = ip.udp(udp.source_port(), udp.destination_port());
    udp.write(&mut packet, payload).ok()?;
    Some(packet)
}

/// How much of the message the Pod may have.
fn accepted_len(message: &[u8], accept: Accept<'_>) -> Option<usize> {
    let answer = answer::read(message)
        .inspect_err(|error| tracing::debug!("withholding a DNS answer: {error}"))
        .ok()?;
    accept(&answer).then_some(answer.len)
}
