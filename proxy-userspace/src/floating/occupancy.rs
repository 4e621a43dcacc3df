//! Finds out whether somebody serves the floating addresses, when no heartbeat says so.
//!
//! An owner whose process is dead, or whose heartbeats do not arrive, may still forward. Its
//! kernel then still answers a ping.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use etherparse::{IcmpEchoHeader, Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type, Ipv4Header};
use socket2::{Domain, Protocol, SockRef, Socket, Type};
use tokio::{
    net::UdpSocket,
    time::{self, MissedTickBehavior},
};
use tracing::debug;

use crate::{model::Family, net::outage::Outage};

/// Pings each address every `interval`, beginning at once, and calls `answered` for each reply.
pub async fn watch(addresses: Vec<IpAddr>, interval: Duration, answered: impl Fn()) {
    tokio::join!(
        watch_family(Family::V4, &addresses, interval, &answered),
        watch_family(Family::V6, &addresses, interval, &answered),
        std::future::pending::<()>(),
    );
}

async fn watch_family(family: Family, all: &[IpAddr], interval: Duration, answered: &impl Fn()) {
    let mut addresses = all.to_vec();
    addresses.retain(|address| Family::of(*address) == family);
    if addresses.is_empty() {
        return;
    }
    let job = format!("ping the floating {family} addresses");
    let mut outage = Outage::of(job, "only heartbeats show whether they are in use");
    let socket = loop {
        match open(family) {
            Ok(socket) => break socket,
            Err(cause) => outage.failed(&cause),
        }
        time::sleep(interval).await;
    };
    outage.worked();

    let (id, mut seq, mut packet) = (fastrand::u16(..), 0u16, [0; 128]);
    let mut ticks = time::interval(interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                seq = seq.wrapping_add(1);
                ping(&socket, &addresses, &request(family, IcmpEchoHeader { id, seq }));
            }
            received = socket.recv_from(&mut packet) => {
                if let Ok((len, sender)) = received
                    && addresses.contains(&sender.ip())
                    && reply(family, &packet[..len]).is_some_and(|echo| echo.id == id)
                {
                    answered();
                }
            }
        }
    }
}

/// A raw socket, since ping sockets are off by default. tokio's `UdpSocket` serves for any datagrams.
fn open(family: Family) -> io::Result<UdpSocket> {
    let (domain, protocol) = match family {
        Family::V4 => (Domain::IPV4, Protocol::ICMPV4),
        Family::V6 => (Domain::IPV6, Protocol::ICMPV6),
    };
    let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?;
    UdpSocket::from_std(socket.into())
}

/// Never waits. With no owner there may be no route, or a queue behind an unanswered ARP request.
fn ping(socket: &UdpSocket, addresses: &[IpAddr], request: &[u8]) {
    for &address in addresses {
        let to = SocketAddr::new(address, 0).into();
        if let Err(cause) = SockRef::from(socket).send_to(request, &to) {
            debug!("cannot ping {address}: {cause}");
        }
    }
}

fn request(family: Family, echo: IcmpEchoHeader) -> Vec<u8> {
    match family {
        Family::V4 => Icmpv4Header::with_checksum(Icmpv4Type::EchoRequest(echo), &[])
            .to_bytes()
            .to_vec(),
        // The kernel fills in this checksum.
        Family::V6 => Icmpv6Header::new(Icmpv6Type::EchoRequest(echo))
            .to_bytes()
            .to_vec(),
    }
}

/// Only in IPv4 does a raw socket deliver the IP header too.
fn reply(family: Family, packet: &[u8]) -> Option<IcmpEchoHeader> {
    match family {
        Family::V4 => {
            let (_, message) = Ipv4Header::from_slice(packet).ok()?;
            match Icmpv4Header::from_slice(message).ok()?.0.icmp_type {
                Icmpv4Type::EchoReply(echo) => Some(echo),
                _ => None,
            }
        }
        Family::V6 => match Icmpv6Header::from_slice(packet).ok()?.0.icmp_type {
            Icmpv6Type::EchoReply(echo) => Some(echo),
            _ => None,
        },
    }
}
