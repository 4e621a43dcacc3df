//! Tells both sides that the agent has ended a flow, or a silent one would wait for ever.
//!
//! The proxy gets a wrapper that the agent seals and sends itself, since the Pod may be gone.

use std::{
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    time::{Duration, SystemTime},
};

use proxy_common::{
    address::Protocol,
    capture::Gateway,
    tunnel::{self, Header, Stamp, seal},
};
use socket2::{Domain, Socket, Type};

use super::{
    flows::Flow,
    gateways::Gateways,
    loopback::Loopback,
    sandbox::Sandbox,
    sockets::{self, Connection},
};
use crate::datapath::{
    error::{Doing, Error},
    resets::{ip_header, segment},
};

/// How long a packet waits for room in the socket's buffer.
const PATIENCE: Duration = Duration::from_millis(50);

/// A flow whose proxy does not hear of it ends by its time-out there, so no failure is passed on.
pub fn at_proxies(flows: &mut [Flow], gateways: &Gateways) {
    let way = |(tuple, captured): &Flow| (captured.gateway.0, tuple.family.index());
    flows.sort_unstable_by_key(way);
    for flows in flows.chunk_by(|one, other| way(one) == way(other)) {
        let (tuple, captured) = &flows[0];
        let Some(gateway) = gateways.get(captured.gateway) else {
            continue;
        };
        let address = gateway.addresses[tuple.family.index()];
        if !address.is_unspecified()
            && let Err(error) = send_to(address.with_port(tunnel::PORT), gateway, flows)
        {
            let (address, flows) = (IpAddr::from(address), flows.len());
            tracing::warn!(flows, "cannot close flows at {address}: {error}");
        }
    }
}

/// Resets those of these revoked connections that have a socket.
///
/// A RST needs the exact sequence number, which the agent lacks. But a socket answers a segment
/// outside its window with an ACK, and the programs meet that with an exact RST.
pub fn in_pod(sandbox: &Sandbox, connections: &[Connection]) -> Result<(), Error> {
    let action = "reset a Pod's connections";
    let open = sockets::connected(sandbox, Protocol::TCP)?;
    let loopback = sandbox.enter(|| Loopback::open().doing(action))?;
    for &(local, remote) in connections.iter().filter(|ends| open.contains(ends)) {
        // No window holds both.
        for seq in [0, 1 << 31] {
            let packet = segment(remote, local, seq, 0, Some(0)).doing(action)?;
            loopback.send(local.ip(), &packet).doing(action)?;
        }
    }
    Ok(())
}

fn send_to(address: SocketAddr, gateway: &Gateway, flows: &[Flow]) -> io::Result<()> {
    let socket = UdpSocket::from(Socket::new(
        Domain::for_address(address),
        Type::DGRAM,
        None,
    )?);
    socket.set_write_timeout(Some(PATIENCE))?;
    for flow in flows {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let stamp = Stamp::from_nanos(now.as_nanos() as u64);
        socket.send_to(&request(flow, gateway, stamp)?, address)?;
    }
    Ok(())
}

fn request((tuple, captured): &Flow, gateway: &Gateway, now: Stamp) -> io::Result<Vec<u8>> {
    let mut header = captured.header;
    header.flags |= Header::CLOSE;
    seal::apply(&mut header, tuple, &gateway.key, now);
    let mut packet = bytemuck::bytes_of(&header).to_vec();
    let (from, to) = (tuple.sender(), tuple.receiver());
    let (ip, port) = (ip_header(from.ip(), to.ip())?, from.port());
    match tuple.protocol {
        Protocol::TCP => (ip.tcp(port, to.port(), 0, 0).ack(0)).write(&mut packet, &[]),
        Protocol::ICMP => ip.icmpv4_echo_request(port, 0).write(&mut packet, &[]),
        Protocol::ICMP6 => ip.icmpv6_echo_request(port, 0).write(&mut packet, &[]),
        _ => ip.udp(port, to.port()).write(&mut packet, &[]),
    }
    .map_err(io::Error::other)?;
    Ok(packet)
}
