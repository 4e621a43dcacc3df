//! Tells both ends of a flow that the proxy has ended it.
//!
//! A peer takes a RST only at the very sequence number that it expects next (RFC 5961). That is
//! the end of what was sent to it, or, if its window is shut, what it last acknowledged; it gets
//! both. Should it stand in between, it answers with an ACK, which eBPF meets with an exact RST.

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    net::SocketAddr,
    num::NonZeroU32,
};

use etherparse::PacketBuilder;
use nix::{
    net::if_::if_nametoindex,
    sys::socket::{setsockopt, sockopt::SndBufForce},
};
use proxy_common::{
    address::Protocol,
    flow::{Flow, Side},
    tables::Path,
};
use socket2::{Domain, Socket, Type};

use super::{
    error::{Doing, Error},
    readings::endpoint,
    steering::End,
};

const TTL: u8 = 64;
/// Holds a burst of resets while a device or a neighbour is slow.
const SEND_BUFFER: usize = 8 << 20;

/// Raw sockets, by interface and whether they are IPv4.
#[derive(Default)]
pub struct Resets(HashMap<(u32, bool), Socket>);

impl Resets {
    pub fn send(&mut self, flow: &Flow, path: Option<&Path>) -> Result<(), Error> {
        if flow.protocol != Protocol::TCP {
            return Ok(());
        }
        let (tcp, client, target) = (&flow.tcp, Side::CLIENT.index(), Side::TARGET.index());
        let ends = (
            endpoint(flow.local, flow.listen_port),
            endpoint(flow.client, flow.client_port),
        );
        self.reset(
            flow.client_interface,
            ends,
            [tcp.next[target], tcp.acked[client]],
            tcp.next[client],
        )?;
        let Some(path) = path.filter(|path| path.hop.interface != 0) else {
            return Ok(());
        };
        let ends = (
            endpoint(path.source, flow.source_port),
            endpoint(path.target, flow.target_port),
        );
        let numbers =
            [tcp.next[client], tcp.acked[target]].map(|seq| seq.wrapping_add(tcp.seq_shift));
        self.reset(path.hop.interface, ends, numbers, tcp.next[target])
    }

    fn reset(
        &mut self,
        interface: u32,
        (from, to): (SocketAddr, SocketAddr),
        numbers: [u32; 2],
        ack: u32,
    ) -> Result<(), Error> {
        let socket = match self.0.entry((interface, to.is_ipv4())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(open(interface, to).doing("open a raw socket")?),
        };
        for seq in &numbers[..if numbers[0] == numbers[1] { 1 } else { 2 }] {
            let packet = segment(from, to, *seq, ack).doing("compose a RST")?;
            // A peer that misses this one gets another in answer to its next packet.
            if let Err(error) = socket.send_to(&packet, &SocketAddr::new(to.ip(), 0).into()) {
                tracing::debug!("cannot send a RST to {to}: {error}");
            }
        }
        Ok(())
    }
}

fn open(interface: u32, to: SocketAddr) -> io::Result<Socket> {
    let kind = Type::from(libc::SOCK_RAW).nonblocking();
    let socket = Socket::new(
        Domain::for_address(to),
        kind,
        Some(libc::IPPROTO_RAW.into()),
    )?;
    // A client behind the pair is reached by the routes, on which conntrack undoes the translation.
    if if_nametoindex(End::Far.name()) != Ok(interface) {
        // Despite its name this sets `SO_BINDTOIFINDEX`, which serves both families.
        socket.bind_device_by_index_v4(NonZeroU32::new(interface))?;
    }
    // Refused in a user namespace, where the default has to do.
    let _ = setsockopt(&socket, SndBufForce, &SEND_BUFFER);
    Ok(socket)
}

fn segment(from: SocketAddr, to: SocketAddr, seq: u32, ack: u32) -> io::Result<Vec<u8>> {
    let ip = match (from, to) {
        (SocketAddr::V4(from), SocketAddr::V4(to)) => {
            PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), TTL)
        }
        (SocketAddr::V6(from), SocketAddr::V6(to)) => {
            PacketBuilder::ipv6(from.ip().octets(), to.ip().octets(), TTL)
        }
        _ => return Err(io::Error::other("its addresses are of two families")),
    };
    let mut packet = Vec::new();
    ip.tcp(from.port(), to.port(), seq, 0)
        .rst()
        .ack(ack)
        .write(&mut packet, &[])
        .map_err(io::Error::other)?;
    Ok(packet)
}
