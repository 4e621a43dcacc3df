//! The TCP ports on which the node's own processes listen.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufRead, BufReader},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

const LISTENING: &str = "0A";

/// The ports with a listener that takes connections to one of `addresses`.
pub fn occupied_ports(addresses: &[IpAddr]) -> io::Result<BTreeSet<u16>> {
    let mut ports = BTreeSet::new();
    for name in ["tcp", "tcp6"] {
        let table = match File::open(format!("/proc/thread-self/net/{name}")) {
            // A kernel without IPv6.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            opened => opened?,
        };
        for line in BufReader::new(table).lines().skip(1) {
            // Listeners come first, so a busy node's connections are never read.
            let Some((address, port)) = listener(&line?) else {
                break;
            };
            if address.is_unspecified() || addresses.contains(&address) {
                ports.insert(port);
            }
        }
    }
    Ok(ports)
}

fn listener(line: &str) -> Option<(IpAddr, u16)> {
    let mut columns = line.split_whitespace();
    let (address, port) = columns.nth(1)?.split_once(':')?;
    columns.nth(1).filter(|state| *state == LISTENING)?;
    // Each four bytes are printed as a number of the machine's byte order.
    let word = |n: usize| u32::from_str_radix(address.get(8 * n..8 * n + 8)?, 16).ok();
    let bytes: Vec<u8> = (0..4).map_while(word).flat_map(u32::to_ne_bytes).collect();
    let address = match <[u8; 16]>::try_from(bytes.as_slice()) {
        Ok(bytes) => Ipv6Addr::from(bytes).to_canonical(),
        Err(_) => Ipv4Addr::from(*bytes.first_chunk::<4>()?).into(),
    };
    Some((address, u16::from_str_radix(port, 16).ok()?))
}
