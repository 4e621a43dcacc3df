//! Each data plane keeps a description of its maps, so that a release with another layout, older
//! or newer, can read them by the names of their fields. The description's own form never changes.

use std::{collections::BTreeMap, io, mem::offset_of, ops::Range};

use proxy_common::{
    LAYOUT_VERSION, OLDEST_READER,
    address::Address,
    flow::{Flow, Key},
    guest::{Ends, Guest, Move},
    tables::{
        AllowKey, Cursors, Description, ListenKey, Listener, Name, Path, PortBlock, ServiceId,
        Settings, Tally, Traffic,
    },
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

/// Lists the fields of a struct that a migration carries over. It leaves out those that are always
/// zero, and caches, which start empty.
macro_rules! record {
    ($type:ty: $($($part:ident).+),+) => {
        Record(BTreeMap::from([$((
            [$(stringify!($part)),+].join("."),
            (offset_of!($type, $($part).+), size_of_field(|it: &$type| &it.$($part).+)),
        )),+]))
    };
}

fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

fn plain<T>() -> Record {
    Record([("value".to_owned(), (0, size_of::<T>()))].into())
}

/// A key of `ALLOWED`, as the kernel has it.
#[repr(C)]
struct Prefix {
    bits: u32,
    of: AllowKey,
}

pub fn ours() -> Layout {
    let index = plain::<u32>;
    let flow = record!(Flow: state, service, path, client, local, client_port, listen_port,
        source_port, target_port, client_interface, bytes, tcp.next, tcp.acked,
        tcp.window, tcp.seq_shift, tcp.stamp_shift, tcp.last_stamp, window_scale, protocol, family,
        last_payload, last_seen, created);
    let settings = record!(Settings: capacity, timeouts.tcp_established, timeouts.tcp_handshake,
        timeouts.tcp_half_closed, timeouts.udp, heartbeat, flags, source_ports, epoch, paused_at);
    let listener = record!(Listener: service, target_port, max_connections, restricted,
        path_count, avoided_count, paths, ports, refuse_after, shares);
    let path = record!(Path: target, source, family, via);
    let tally = record!(Tally: ended, opened, established, last_arrival, port_cursor, expired,
        refused, timed_out, unreachable, drops);
    let prefix = record!(Prefix: bits, of.service, of.family, of.client);
    let tuple = || record!(Key: remote, local, remote_port, local_port, protocol, family);
    let guest = record!(Guest: last_seen, port, sent, received);
    let maps = [
        ("FLOWS", index(), flow),
        (
            "CURSORS",
            index(),
            record!(Cursors: fresh, hand, lost_events, index_error, datagrams),
        ),
        ("SETTINGS", index(), settings),
        ("SOURCE_PORTS", index(), plain::<PortBlock>()),
        ("LISTENERS", record!(ListenKey: port, protocol), listener),
        ("ALLOWED", prefix, plain::<u8>()),
        ("PATHS", index(), path),
        ("LOCALS", plain::<Address>(), plain::<u8>()),
        ("NAMES", plain::<ServiceId>(), record!(Name: len, bytes)),
        ("TALLIES", index(), tally),
        ("TRAFFIC", index(), record!(Traffic: packets, bytes)),
        ("WATCHED", record!(Ends: target, source), plain::<u8>()),
        ("GUESTS", tuple(), guest),
        ("MOVED", tuple(), record!(Move: port)),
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

    pub fn apply(&self, from: &[u8], to: &mut [u8]) {
        for (range, place) in &self.0 {
            to[*place..place + range.len()].copy_from_slice(&from[range.clone()]);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_change_to_the_maps_comes_with_a_new_version() {
        let released = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/src/datapath/hot_restart/layouts"
        );
        let path = format!("{released}/{LAYOUT_VERSION}.json");
        let text = std::fs::read_to_string(&path).unwrap_or_default();
        assert!(
            serde_json::from_str(&text).ok() == Some(ours()),
            "raise LAYOUT_VERSION if {path} exists, and then store this for it:\n{}",
            serde_json::to_string(&ours()).unwrap()
        );
    }

    #[test]
    fn every_released_field_is_carried_over_or_listed_as_dropped() {
        // The next-hop cache is filled from the kernel, and `LAYOUT` has the version.
        let dropped = [
            "FLOWS.client_macs",
            "MTUS.",
            "PATHS.hop.",
            "SETTINGS.layout",
        ];
        let released = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/src/datapath/hot_restart/layouts"
        );
        let files: Vec<_> = std::fs::read_dir(released).unwrap().collect();
        assert!(files.len() > 1);
        let ours = ours();
        for file in files {
            let text = std::fs::read(file.unwrap().path()).unwrap();
            let old: Layout = serde_json::from_slice(&text).unwrap();
            for (map, (old_key, old_value)) in &old.maps {
                if let Some((key, value)) = ours.maps.get(map) {
                    assert!(old_key.0.keys().eq(key.0.keys()), "the key of {map}");
                    Conversion::new(old_key, usize::MAX, key).unwrap();
                    Conversion::new(old_value, usize::MAX, value).unwrap();
                }
                for field in old_value.0.keys() {
                    let name = format!("{map}.{field}");
                    let is_kept = ours
                        .maps
                        .get(map)
                        .is_some_and(|it| it.1.0.contains_key(field));
                    let is_dropped = dropped.iter().any(|start| name.starts_with(start));
                    assert!(is_kept != is_dropped, "{name} of layout {}", old.version);
                }
            }
        }
    }

    #[test]
    fn no_field_is_missing_from_the_description() {
        let layout = ours();
        let described = |map: &str| layout.maps[map].1.0.values().map(|it| it.1).sum::<usize>();
        // With the bytes of each that are always zero, or start afresh.
        for (map, size, left_out) in [
            ("FLOWS", size_of::<Flow>(), 12),
            ("CURSORS", size_of::<Cursors>(), 12),
            ("SETTINGS", size_of::<Settings>(), 8),
            ("LISTENERS", size_of::<Listener>(), 0),
            ("PATHS", size_of::<Path>(), 23),
            ("TALLIES", size_of::<Tally>(), 0),
            ("TRAFFIC", size_of::<Traffic>(), 0),
            ("GUESTS", size_of::<Guest>(), 0),
        ] {
            assert_eq!(described(map) + left_out, size, "{map}");
        }
    }

    /// Field `n` has `n + 1` bytes, each `n + 1`.
    fn laid_out(fields: &[u8]) -> (Record, Vec<u8>) {
        let (mut record, mut bytes) = (BTreeMap::new(), Vec::new());
        for &n in fields {
            record.insert(n.to_string(), (bytes.len(), usize::from(n) + 1));
            bytes.extend(vec![n + 1; usize::from(n) + 1]);
        }
        (Record(record), bytes)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn fields_go_by_name_and_new_ones_are_zero(
            [old, new] in [(); 2].map(|()| {
                proptest::sample::subsequence(Vec::from_iter(0..6_u8), 1..=6).prop_shuffle()
            })
        ) {
            let ((from, bytes), (to, mut expected)) = (laid_out(&old), laid_out(&new));
            let mut converted = vec![0; expected.len()];
            Conversion::new(&from, bytes.len(), &to).unwrap().apply(&bytes, &mut converted);
            expected.iter_mut().filter(|byte| !old.contains(&(**byte - 1))).for_each(|byte| *byte = 0);
            prop_assert_eq!(converted, expected);
        }
    }

    #[test]
    fn a_field_of_another_size_or_outside_the_record_is_refused_by_name() {
        for (from, size) in [(plain::<u64>(), 8), (plain::<u32>(), 3)] {
            let error = Conversion::new(&from, size, &plain::<u32>()).err().unwrap();
            assert!(error.to_string().contains("`value`"), "{error}");
        }
    }
}
