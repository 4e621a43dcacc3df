//! The step from layout 3. It stored other names, kept the target's side of a flow in the backend,
//! and held only a digest of the node's address in a host connection's key.

use std::{collections::HashMap, mem::offset_of, net::IpAddr};

use proxy_common::{
    address::Address,
    flow::{Direction, Flow, Tuple},
    maps::{Backend, Settings},
};

use super::layout::Layout;

pub const VERSION: u32 = 3;

/// Its names of maps, and today's.
const MAPS: [(&str, &str); 6] = [
    ("CURSORS", "GLOBALS"),
    ("GUESTS", "HOST_CONNS"),
    ("LISTENERS", "FRONTENDS"),
    ("MOVED", "REMAPPED"),
    ("PATHS", "BACKENDS"),
    ("TALLIES", "COUNTERS"),
];

const HOST_KEY: &[(&str, &str)] = &[
    ("remote", "source"),
    ("remote_port", "source_port"),
    ("local_port", "destination_port"),
];

/// By today's name of the map, its names of fields, and today's.
const FIELDS: [(&str, &[(&str, &str)]); 5] = [
    (
        "FLOWS",
        &[
            ("client", "original.source"),
            ("local", "original.destination"),
            ("client_port", "original.source_port"),
            ("listen_port", "original.destination_port"),
            ("protocol", "original.protocol"),
            ("family", "original.family"),
            ("target_port", "reply.source_port"),
            ("source_port", "reply.destination_port"),
            ("path", "backend"),
            ("window_scale", "tcp.window_scale"),
            ("tcp.seq_shift", "seq_adjust.seq"),
            ("tcp.stamp_shift", "seq_adjust.stamp"),
            ("tcp.last_stamp", "seq_adjust.last_stamp"),
        ],
    ),
    (
        "FRONTENDS",
        &[("path_count", "backend_count"), ("paths", "backends")],
    ),
    (
        "GLOBALS",
        &[("fresh", "next_unused"), ("hand", "early_drop_cursor")],
    ),
    ("HOST_CONNS", HOST_KEY),
    ("REMAPPED", HOST_KEY),
];

pub fn map_name(stored: String) -> String {
    let renamed = MAPS.iter().find(|(old, _)| *old == stored);
    renamed.map_or(stored, |(_, new)| (*new).to_owned())
}

/// Puts a description into today's names.
pub fn rename(layout: &mut Layout) {
    let maps = std::mem::take(&mut layout.maps).into_iter();
    layout.maps = (maps.map(|(name, records)| (map_name(name), records))).collect();
    for (map, names) in FIELDS {
        if let Some((key, value)) = layout.maps.get_mut(map) {
            key.rename(names);
            value.rename(names);
        }
    }
}

pub fn complete_flow(flow: &mut Flow, backend: &Backend) {
    let protocol = flow.protocol();
    let reply = &mut flow.tuples[Direction::REPLY.index()];
    (reply.source, reply.destination) = (backend.target, backend.source);
    (reply.protocol, reply.family) = (protocol, backend.family);
}

/// It had one timeout for established and half-closed connections.
pub fn complete_settings(settings: &mut Settings) {
    settings.timeouts.tcp_half_closed = settings.timeouts.tcp_established;
}

/// The node's addresses, by the digests that stood for them.
pub struct Digests(HashMap<u64, Address>);

impl Digests {
    pub fn of(addresses: impl Iterator<Item = IpAddr>) -> Self {
        let entry = |address: Address| {
            let [prefix, host]: [u64; 2] = bytemuck::cast(address);
            (prefix.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ host, address)
        };
        Self(addresses.map(Address::from).map(entry).collect())
    }

    /// For a key of `HOST_CONNS` or `REMAPPED`. False if the node no longer has the address.
    pub fn complete_key(&self, old: &[u8], new: &mut [u8]) -> bool {
        let digest = old.get(16..24).map(bytemuck::pod_read_unaligned::<u64>);
        let Some(address) = digest.and_then(|digest| self.0.get(&digest)) else {
            return false;
        };
        let destination = &mut new[offset_of!(Tuple, destination)..][..size_of::<Address>()];
        destination.copy_from_slice(bytemuck::bytes_of(address));
        true
    }
}
