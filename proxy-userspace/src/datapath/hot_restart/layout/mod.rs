//! A description is stored with the maps, so that a release with another layout, older or newer,
//! can read them by the names of their fields. The description's own form never changes.

use std::{collections::BTreeMap, io, ops::Range, ptr};

use bytemuck::{Pod, Zeroable};
use proxy_common::{
    LAYOUT_VERSION, OLDEST_READER,
    address::Address,
    floating::{FloatingLink, Lease},
    flow::{Slot, Tuple},
    host::{AddressPair, HostConnection, Remap},
    maps::{
        AllowKey, Backend, Counters, Description, Frontend, FrontendKey, Globals, Name, PortBlock,
        ServiceId, Settings, Traffic,
    },
    tunnel::Tunnel,
};
use serde::{Deserialize, Serialize};

use crate::datapath::{
    error::{Doing, Error},
    kernel::{MapIds, RawMap},
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Layout {
    pub version: u32,
    pub oldest_reader: u32,
    /// The keys and the values of the maps that a migration carries over.
    pub maps: BTreeMap<String, (Record, Record)>,
}

/// Each field's offset and size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record(BTreeMap<String, (usize, usize)>);

/// Gives a stored name to each field of a struct that a migration carries over. A stored name
/// never changes, whatever the field comes to be called in Rust.
macro_rules! record {
    ($type:ty { $($name:literal => $($part:ident $([$index:literal])?).+),+ $(,)? }) => {{
        let whole = <$type>::zeroed();
        Record([$(($name.to_owned(), place(&whole, &whole.$($part $([$index])?).+))),+].into())
    }};
}

fn place<T, F>(whole: &T, field: &F) -> (usize, usize) {
    let offset = ptr::from_ref(field).addr() - ptr::from_ref(whole).addr();
    (offset, size_of::<F>())
}

fn plain<T>() -> Record {
    Record([("value".to_owned(), (0, size_of::<T>()))].into())
}

/// A key of `ALLOWED`, as the kernel has it.
#[repr(C)]
#[derive(Zeroable)]
struct Prefix {
    bits: u32,
    of: AllowKey,
}

/// It leaves out the fields that are always zero, and caches, which start empty.
pub fn ours() -> Layout {
    let index = plain::<u32>;
    let slot = record!(Slot {
        "state" => flow.state,
        "service" => flow.service,
        "floating" => flow.floating,
        "original.source" => flow.tuples[0].source,
        "original.destination" => flow.tuples[0].destination,
        "original.source_port" => flow.tuples[0].source_port,
        "original.destination_port" => flow.tuples[0].destination_port,
        "original.protocol" => flow.tuples[0].protocol,
        "original.family" => flow.tuples[0].family,
        "original.zone" => flow.tuples[0].zone,
        "reply.source" => flow.tuples[1].source,
        "reply.destination" => flow.tuples[1].destination,
        "reply.source_port" => flow.tuples[1].source_port,
        "reply.destination_port" => flow.tuples[1].destination_port,
        "reply.protocol" => flow.tuples[1].protocol,
        "reply.family" => flow.tuples[1].family,
        "bytes" => flow.bytes,
        "tcp.next" => flow.tcp.next,
        "tcp.acked" => flow.tcp.acked,
        "tcp.window" => flow.tcp.window,
        "tcp.window_scale" => flow.tcp.window_scale,
        "seq_adjust.seq" => flow.seq_adjust.offsets.seq,
        "seq_adjust.stamp" => flow.seq_adjust.offsets.stamp,
        "seq_adjust.last_stamp" => flow.seq_adjust.last_stamp,
        "last_payload" => flow.last_payload,
        "last_seen" => flow.last_seen,
        "created" => flow.created,
        "peer.address" => flow.peer.address,
        "peer.port" => flow.peer.port,
        "peer.stamp" => flow.peer.stamp,
        "peer.pod" => flow.peer.pod,
        "client_interface" => local.client_interface,
        "backend" => local.backend,
    });
    let globals = record!(Globals {
        "next_unused" => next_unused, "early_drop_cursor" => early_drop_cursor,
        "lost_events" => lost_events, "index_error" => index_error, "ip_id" => ip_id,
        "floating" => floating,
    });
    let settings = record!(Settings {
        "capacity" => capacity, "heartbeat" => heartbeat, "flags" => flags,
        "source_ports" => source_ports, "epoch" => epoch, "paused_at" => paused_at,
        "timeouts.tcp_established" => timeouts.tcp_established,
        "timeouts.tcp_handshake" => timeouts.tcp_handshake,
        "timeouts.tcp_half_closed" => timeouts.tcp_half_closed,
        "timeouts.udp" => timeouts.udp,
    });
    let frontend_key = record!(FrontendKey { "port" => port, "protocol" => protocol });
    let frontend = record!(Frontend {
        "service" => service, "target_port" => target_port, "max_connections" => max_connections,
        "restricted" => restricted, "backend_count" => backend_count,
        "ejected_count" => ejected_count, "backends" => backends, "ports" => ports,
        "refuse_after" => refuse_after, "shares" => shares,
    });
    let backend = record!(Backend {
        "target" => target, "source" => source, "floating" => floating, "family" => family,
        "via" => via,
    });
    let prefix = record!(Prefix {
        "bits" => bits, "of.service" => of.service, "of.family" => of.family,
        "of.client" => of.client,
    });
    let name = record!(Name { "len" => len, "bytes" => bytes });
    let counters = record!(Counters {
        "ended" => ended, "opened" => opened, "established" => established,
        "last_arrival" => last_arrival, "port_cursor" => port_cursor, "expired" => expired,
        "refused" => refused, "timed_out" => timed_out, "unreachable" => unreachable,
        "drops" => drops, "imported" => imported, "floating" => floating,
        "last_floating_arrival" => last_floating_arrival,
    });
    let traffic = record!(Traffic { "packets" => packets, "bytes" => bytes });
    let pair = record!(AddressPair { "target" => target, "source" => source });
    let tuple = record!(Tuple {
        "source" => source, "destination" => destination, "source_port" => source_port,
        "destination_port" => destination_port, "protocol" => protocol, "family" => family,
    });
    let host_connection = record!(HostConnection {
        "last_seen" => last_seen, "port" => port, "sent" => sent, "received" => received,
    });
    let floating = record!(FloatingLink {
        "interface" => interface, "pair" => pair, "mac" => mac, "is_faulty" => is_faulty,
    });
    let lease = record!(Lease {
        "flags" => flags, "until" => until, "settled_at" => settled_at,
        "took_over_at" => took_over_at, "share" => share, "port_hold" => port_hold,
        "epoch" => epoch,
    });
    let tunnel = record!(Tunnel {
        "addresses" => addresses, "keys" => keys, "clock_offset" => clock_offset,
    });
    let maps = [
        ("FLOWS", index(), slot),
        ("GLOBALS", index(), globals),
        ("SETTINGS", index(), settings),
        ("SOURCE_PORTS", index(), plain::<PortBlock>()),
        ("FRONTENDS", frontend_key, frontend),
        ("BACKENDS", index(), backend),
        ("ALLOWED", prefix, plain::<u8>()),
        ("LOCALS", plain::<Address>(), plain::<u8>()),
        ("FLOATING", plain::<Address>(), floating),
        ("LEASE", index(), lease),
        ("TUNNEL", index(), tunnel),
        ("NAMES", plain::<ServiceId>(), name),
        ("COUNTERS", index(), counters),
        ("TRAFFIC", index(), traffic),
        ("WATCHED", pair, plain::<u8>()),
        ("HOST_CONNS", tuple.clone(), host_connection),
        ("REMAPPED", tuple, record!(Remap { "port" => port })),
    ];
    let entry = |(name, key, value): (&str, _, _)| (name.to_owned(), (key, value));
    Layout {
        version: LAYOUT_VERSION,
        oldest_reader: OLDEST_READER,
        maps: maps.map(entry).into(),
    }
}

impl Layout {
    pub fn load(maps: &MapIds) -> Result<Self, Error> {
        let text = RawMap::open(maps, "LAYOUT")?.at(0)?;
        let text = text.split(|byte| *byte == 0).next().unwrap_or_default();
        serde_json::from_slice(text).doing("read the description of its maps")
    }

    pub fn store(&self, maps: &MapIds) -> Result<(), Error> {
        let mut text: Description = [0; _];
        serde_json::to_writer(&mut text[..], self).doing("describe the maps")?;
        RawMap::open(maps, "LAYOUT")?.set(&0_u32.to_ne_bytes(), &text)
    }
}

impl Record {
    pub fn rename(&mut self, names: &[(&str, &str)]) {
        for (old, new) in names {
            if let Some(place) = self.0.remove(*old) {
                self.0.insert((*new).to_owned(), place);
            }
        }
    }

    /// Where a word lies that every layout has.
    pub fn word(&self, name: &str, size: usize) -> Result<usize, Error> {
        match self.0.get(name) {
            Some(&(offset, 4)) if offset.is_multiple_of(4) && offset < size.saturating_sub(3) => {
                Ok(offset)
            }
            _ => Err(io::Error::other("it is missing, or no word"))
                .doing(&format!("find the field `{name}`")),
        }
    }
}

/// An array that keeps its entries in place when its length changes.
const GROWING: &str = "drops";

/// Turns a record of one layout into one of another. A field that the first lacks stays as it is.
pub struct Conversion(Vec<(Range<usize>, usize)>);

impl Conversion {
    /// `size` is that of the records which `from` claims to describe.
    pub fn new(from: &Record, size: usize, to: &Record) -> Result<Self, Error> {
        let mut moves = Vec::new();
        for (name, &(place, len)) in &to.0 {
            match from.0.get(name) {
                None => {}
                Some(&(offset, old_len))
                    if (old_len == len || name == GROWING)
                        && offset.saturating_add(old_len) <= size =>
                {
                    moves.push((offset..offset + old_len.min(len), place));
                }
                Some(_) => {
                    let cause = io::Error::other("it has another size");
                    return Err(cause).doing(&format!("convert the field `{name}`"));
                }
            }
        }
        moves.sort_by_key(|(_, place)| *place);
        moves.dedup_by(|(next, next_place), (run, place)| {
            let adjoins = run.end == next.start && *place + run.len() == *next_place;
            if adjoins {
                run.end = next.end;
            }
            adjoins
        });
        Ok(Self(moves))
    }

    pub fn read<T: Pod>(&self, from: &[u8]) -> T {
        let mut value = T::zeroed();
        self.apply(from, bytemuck::bytes_of_mut(&mut value));
        value
    }

    pub fn apply(&self, from: &[u8], to: &mut [u8]) {
        for (range, place) in &self.0 {
            to[*place..place + range.len()].copy_from_slice(&from[range.clone()]);
        }
    }
}

#[cfg(test)]
mod tests;
