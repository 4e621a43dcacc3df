//! The connected sockets of a Pod, from the tables in `/proc`.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

use proxy_common::address::Protocol;

use super::sandbox::Sandbox;
use crate::datapath::error::{Doing, Error};

/// The Pod's end, and the other.
pub type Connection = (SocketAddr, SocketAddr);

/// Of TCP or of UDP.
pub fn connected(sandbox: &Sandbox, protocol: Protocol) -> Result<HashSet<Connection>, Error> {
    let tables = match protocol {
        Protocol::TCP => ["tcp", "tcp6"],
        _ => ["udp", "udp6"],
    };
    sandbox.enter(|| {
        let mut connections = HashSet::new();
        for table in tables {
            let file = match File::open(format!("/proc/thread-self/net/{table}")) {
                // The kernel has no IPv6.
                Err(error) if error.kind() == io::ErrorKind::NotFound && table.ends_with('6') => {
                    continue;
                }
                opened => opened.doing("list a Pod's sockets")?,
            };
            for line in BufReader::new(file).lines() {
                connections.extend(parse(&line.doing("list a Pod's sockets")?));
            }
        }
        Ok(connections)
    })
}

fn parse(line: &str) -> Option<Connection> {
    let mut ends = line.split_whitespace().skip(1).map(end);
    Some((ends.next()??, ends.next()??)).filter(|(_, remote)| remote.port() != 0)
}

/// An address is printed as words of 32 bits in the machine's byte order.
fn end(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let word = |at: usize| {
        let word = u32::from_str_radix(address.get(at * 8..at * 8 + 8)?, 16);
        word.ok().map(u32::to_ne_bytes)
    };
    let address = match address.len() {
        8 => IpAddr::from(word(0)?),
        _ => {
            let words = [word(0)?, word(1)?, word(2)?, word(3)?];
            IpAddr::from(bytemuck::cast::<_, [u8; 16]>(words))
        }
    };
    let port = u16::from_str_radix(port, 16).ok()?;
    Some(SocketAddr::new(address.to_canonical(), port))
}

#[cfg(test)]
mod tests {
    use std::{fs, net::UdpSocket};

    use super::*;

    #[test]
    fn the_kernels_tables_show_connected_sockets_and_no_others() {
        for (any, peer, table) in [
            ("0.0.0.0:0", "127.0.0.1:0", "udp"),
            ("[::]:0", "[::1]:0", "udp6"),
            ("[::]:0", "127.0.0.1:0", "udp6"),
        ] {
            let (socket, peer) = (
                UdpSocket::bind(any).unwrap(),
                UdpSocket::bind(peer).unwrap(),
            );
            let peer = peer.local_addr().unwrap();
            socket.connect(peer).unwrap();
            let local = SocketAddr::new(peer.ip(), socket.local_addr().unwrap().port());

            let text = fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap();
            let found: Vec<Connection> = text.lines().filter_map(parse).collect();
            assert!(
                found.contains(&(local, peer)),
                "{local} to {peer} in {text}"
            );
            assert!(found.iter().all(|(local, _)| *local != peer));
        }
    }
}
