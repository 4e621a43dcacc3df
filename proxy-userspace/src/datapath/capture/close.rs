//! Asks a proxy to end a flow, in a wrapper that the agent seals and sends itself.
//!
//! The Pod cannot: it may be gone, or silent. Left alone, the target would keep its end open.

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

use super::{flows::Flow, gateways::Gateways};
use crate::datapath::resets::ip_header;

/// How long a packet waits for room in the socket's buffer.
const PATIENCE: Duration = Duration::from_millis(50);

/// A flow whose proxy does not hear of it ends by its time-out there, so no failure is passed on.
pub fn send(flows: &mut [Flow], gateways: &Gateways) {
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
