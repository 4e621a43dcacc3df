//! Tries whether a ClusterIP is translated for a packet that no `connect` has addressed.

use std::{
    io::{self, Read},
    net::{IpAddr, SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use etherparse::TcpHeader;
use socket2::{Domain, Protocol, Socket, Type};

const CONNECT_TIME: Duration = Duration::from_secs(1);
const TRIES: usize = 3;
const ANSWER_TIME: Duration = Duration::from_millis(500);

/// `None` if sockets do not reach it either, before and after.
pub fn are_translated(address: SocketAddr) -> Option<bool> {
    let control = || TcpStream::connect_timeout(&address, CONNECT_TIME).ok();
    control()?;
    let is_answered = is_syn_answered(address).ok()?;
    (is_answered || control().is_some()).then_some(is_answered)
}

/// No socket waits for the answer, so the kernel resets the connection.
fn is_syn_answered(address: SocketAddr) -> io::Result<bool> {
    let domain = Domain::for_address(address);
    let mut raw = Socket::new(domain, Type::RAW, Some(Protocol::TCP))?;
    raw.connect(&SocketAddr::new(address.ip(), 0).into())?;
    raw.set_read_timeout(Some(ANSWER_TIME))?;
    let local = |socket: &Socket| {
        let address = socket.local_addr()?.as_socket();
        address.ok_or(io::Error::from(io::ErrorKind::Unsupported))
    };
    let reservation = Socket::new(domain, Type::STREAM, None)?;
    reservation.bind(&SocketAddr::new(local(&raw)?.ip(), 0).into())?;
    let source = local(&reservation)?;

    let syn = syn(source, address).ok_or(io::ErrorKind::Unsupported)?;
    let mut packet = [0; 128];
    for _ in 0..TRIES {
        raw.send(&syn.to_bytes())?;
        let give_up = Instant::now() + ANSWER_TIME;
        // An ICMP error fails the read, and is no more an answer than silence is.
        while Instant::now() < give_up && raw.read(&mut packet).is_ok() {
            // Only IPv4 comes with its header.
            let start = usize::from(address.is_ipv4()) * usize::from(packet[0] & 0xf) * 4;
            if TcpHeader::from_slice(&packet[start..])
                .is_ok_and(|(it, _)| it.destination_port == source.port() && it.syn && it.ack)
            {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

fn syn(from: SocketAddr, to: SocketAddr) -> Option<TcpHeader> {
    let mut syn = TcpHeader::new(from.port(), to.port(), fastrand::u32(..), 1024);
    syn.syn = true;
    let checksum = match (from.ip(), to.ip()) {
        (IpAddr::V4(a), IpAddr::V4(b)) => syn.calc_checksum_ipv4_raw(a.octets(), b.octets(), &[]),
        (IpAddr::V6(a), IpAddr::V6(b)) => syn.calc_checksum_ipv6_raw(a.octets(), b.octets(), &[]),
        _ => return None,
    };
    syn.checksum = checksum.ok()?;
    Some(syn)
}
