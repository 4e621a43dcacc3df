//! Finds the addresses that `connect` swaps for another. It sends nothing.

use std::{
    collections::HashMap,
    fs, io,
    net::{IpAddr, SocketAddr},
};

use nix::sys::{
    socket::{setsockopt, sockopt::TcpRepair},
    stat::fstat,
};
use socket2::{Domain, Socket, Type};

use super::Target;
use crate::model::Protocol;

/// The most sockets that are open at once.
const BATCH: usize = 128;

pub fn rewritten(targets: impl IntoIterator<Item = Target>) -> Vec<Target> {
    let mut found = Vec::new();
    for batch in Vec::from_iter(targets).chunks(BATCH) {
        let open = |&target: &Target| Some((target, connect(target).ok()?));
        let sockets = Vec::from_iter(batch.iter().filter_map(open));
        let peers = peers();
        for (target, socket) in &sockets {
            let peer = fstat(socket).ok().and_then(|stat| peers.get(&stat.st_ino));
            found.extend(
                peer.filter(|peer| **peer != spell(target.0))
                    .map(|_| *target),
            );
        }
    }
    found
}

/// In repair mode a TCP socket connects and closes with no packet, as a UDP socket always does.
fn connect((address, protocol): Target) -> io::Result<Socket> {
    let kind = match protocol {
        Protocol::Tcp => Type::STREAM,
        Protocol::Udp => Type::DGRAM,
    };
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if protocol == Protocol::Tcp {
        setsockopt(&socket, TcpRepair, &1)?;
    }
    socket.connect(&address.into())?;
    Ok(socket)
}

/// Each socket's true peer, by inode. Cilium has `getpeername` give the ClusterIP back.
fn peers() -> HashMap<u64, String> {
    let read = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}"));
    let tables = ["tcp", "tcp6", "udp", "udp6"].map(|name| read(name).unwrap_or_default());
    let entry = |line: &str| {
        let mut columns = line.split_whitespace();
        let peer = columns.nth(2)?;
        Some((columns.nth(6)?.parse().ok()?, peer.to_owned()))
    };
    let lines = tables.iter().flat_map(|table| table.lines());
    lines.filter_map(entry).collect()
}

/// As those tables do: each four bytes are a number of the machine's byte order.
fn spell(address: SocketAddr) -> String {
    let bytes = match address.ip() {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    let word = |word: &[u8; 4]| format!("{:08X}", u32::from_ne_bytes(*word));
    let words: String = bytes.as_chunks().0.iter().map(word).collect();
    format!("{words}:{:04X}", address.port())
}
