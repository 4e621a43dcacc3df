//! Makes the packets that go back to a wrapped flow's peer, as the programs do for replies.

use std::io;

use proxy_common::{
    flow::Flow,
    tunnel::{Header, PORT, Tunnel},
};

use crate::datapath::resets::ip_header;

/// Whether an agent has closed the flow. The programs then leave it no way back.
pub fn is_abandoned(flow: &Flow) -> bool {
    flow.is_wrapped() && flow.peer.port.get() == 0
}

/// An IP packet for the flow's client, inside one for its peer.
pub fn around(inner: &[u8], flow: &Flow, tunnel: &Tunnel) -> io::Result<Vec<u8>> {
    datagram(0, inner, flow, tunnel)
}

pub fn keepalive(flow: &Flow, tunnel: &Tunnel) -> io::Result<Vec<u8>> {
    datagram(Header::KEEPALIVE, &[], flow, tunnel)
}

fn datagram(flags: u8, inner: &[u8], flow: &Flow, tunnel: &Tunnel) -> io::Result<Vec<u8>> {
    let (family, peer) = (flow.original().family, &flow.peer);
    let from = tunnel.addresses[family.index()];
    if from.is_unspecified() {
        return Err(io::Error::other("the tunnel has no address of its family"));
    }
    let mut header = Header::reply(family, peer, flow.pod_mtu());
    header.flags = flags;
    let udp = ip_header(from.into(), peer.address.into())?.udp(PORT.get(), peer.port.get());
    let (payload, mut packet) = ([bytemuck::bytes_of(&header), inner].concat(), Vec::new());
    udp.write(&mut packet, &payload).map_err(io::Error::other)?;
    Ok(packet)
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, SocketAddr};

    use etherparse::{NetSlice, SlicedPacket, TransportSlice};
    use proxy_common::{
        address::{Port, Protocol},
        flow::Tuple,
        tunnel::{Peer, PodId, overhead},
    };

    use super::*;

    fn flow(client: &str, node: IpAddr) -> Flow {
        let (mut flow, client): (_, SocketAddr) = (Flow::default(), client.parse().unwrap());
        flow.tuples[0] = Tuple {
            zone: 1450,
            ..Tuple::new(Protocol::TCP, client, client)
        };
        flow.peer = Peer {
            address: node.into(),
            port: Port::new(50_000),
            stamp: 1,
            pod: PodId(7),
        };
        flow
    }

    /// The outer sender and receiver, the header, and what follows it.
    fn unwrapped(packet: &[u8]) -> ([SocketAddr; 2], Header, &[u8]) {
        let sliced = SlicedPacket::from_ip(packet).unwrap();
        let (from, to): (IpAddr, IpAddr) = match sliced.net.unwrap() {
            NetSlice::Ipv4(ip) => (
                ip.header().source().into(),
                ip.header().destination().into(),
            ),
            NetSlice::Ipv6(ip) => (
                ip.header().source().into(),
                ip.header().destination().into(),
            ),
            NetSlice::Arp(_) => panic!("it is no IP packet"),
        };
        let Some(TransportSlice::Udp(udp)) = sliced.transport else {
            panic!("it is no datagram");
        };
        let (header, rest) = udp.payload().split_at(size_of::<Header>());
        let ends = [(from, udp.source_port()), (to, udp.destination_port())];
        (
            ends.map(Into::into),
            bytemuck::pod_read_unaligned(header),
            rest,
        )
    }

    #[test]
    fn a_packet_goes_from_the_tunnels_address_to_the_peer_and_names_the_pod() {
        let floating = ["192.0.2.50", "2001:db8::50"].map(|text| text.parse::<IpAddr>().unwrap());
        let tunnel = Tunnel {
            addresses: floating.map(Into::into),
            ..Tunnel::default()
        };
        let cases = [("10.0.0.7:1", "192.0.2.9"), ("[fd00::7]:1", "2001:db8::9")];
        for ((client, node), floating) in cases.into_iter().zip(floating) {
            let node: IpAddr = node.parse().unwrap();
            let (flow, expected) = (flow(client, node), [(floating, 9008), (node, 50_000)]);
            let family = flow.original().family;

            let packet = around(b"inner", &flow, &tunnel).unwrap();
            let header = Header::reply(family, &flow.peer, 1450);
            assert_eq!((header.pod(), header.peer_port().get()), (PodId(7), 50_000));
            assert_eq!(
                unwrapped(&packet),
                (expected.map(Into::into), header, &b"inner"[..])
            );

            let packet = keepalive(&flow, &tunnel).unwrap();
            assert!(unwrapped(&packet).1.has(Header::KEEPALIVE));
            assert_eq!(packet.len(), overhead(family) as usize);
            assert!(keepalive(&flow, &Tunnel::default()).is_err());
        }
    }
}
