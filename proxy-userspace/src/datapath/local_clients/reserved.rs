//! Keeps the kernel from giving a listen port to one of the node's own connections.
//!
//! The answers to such a connection would be routed into the pair, and the kernel forwards no packet for which
//! it has already found a connected socket.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::SocketAddr,
};

use socket2::{Domain, Socket, Type};

use super::{ListenPort, pair::TOKEN_ADDRESS};
use crate::{datapath::source_ports, model::Protocol};

/// Each takes a descriptor.
const MAX_RESERVED: usize = 512;

#[derive(Default)]
pub struct Reserved(HashMap<ListenPort, Socket>);

impl Reserved {
    /// Holds those of `ports` that are ephemeral. One that is in use is tried again next time.
    pub fn hold(&mut self, ports: &BTreeSet<ListenPort>) {
        let ephemeral = source_ports::ephemeral();
        self.0.retain(|port, _| ports.contains(port));
        let exposed = ports.iter().filter(|(_, port)| ephemeral.contains(port));
        for port in exposed.take(MAX_RESERVED) {
            if !self.0.contains_key(port)
                && let Ok(socket) = bind(*port)
            {
                self.0.insert(*port, socket);
            }
        }
    }
}

/// At an address to which nothing is sent, so the socket takes no packet.
fn bind((protocol, port): ListenPort) -> io::Result<Socket> {
    let is_tcp = protocol == Protocol::Tcp;
    let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
    let socket = Socket::new(Domain::IPV4, kind, None)?;
    // A server of the node may still choose the port.
    socket.set_reuse_address(is_tcp)?;
    socket.bind(&SocketAddr::new(TOKEN_ADDRESS, port).into())?;
    Ok(socket)
}
