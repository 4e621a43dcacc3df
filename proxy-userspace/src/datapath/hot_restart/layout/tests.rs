use std::{collections::BTreeSet, fs};

use proptest::prelude::*;

use super::*;
use crate::datapath::hot_restart::layout_3;

const STORED: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/src/datapath/hot_restart/layout"
);

/// The fields of released layouts that are not carried over by name, and why that loses nothing.
const DROPPED: &[&str] = &[
    // The next-hop cache is filled from the kernel.
    "BACKENDS hop.interface",
    "BACKENDS hop.kind",
    "BACKENDS hop.macs",
    "BACKENDS hop.mtu",
    "BACKENDS hop.neighbour",
    "BACKENDS hop.neighbour_family",
    "FLOWS client_macs",
    "MTUS key value",
    "MTUS value",
    // `LAYOUT` has the version.
    "SETTINGS layout",
    // `layout_3::Digests` makes an address of it.
    "HOST_CONNS key local",
    "REMAPPED key local",
];

fn fields(layout: &Layout) -> BTreeSet<String> {
    let mut fields = BTreeSet::new();
    for (map, (key, value)) in &layout.maps {
        fields.extend(key.0.keys().map(|field| format!("{map} key {field}")));
        fields.extend(value.0.keys().map(|field| format!("{map} {field}")));
    }
    fields
}

#[test]
fn a_change_to_the_maps_comes_with_a_new_version() {
    let path = format!("{STORED}/{LAYOUT_VERSION}.json");
    let text = fs::read_to_string(&path).unwrap_or_default();
    assert!(
        serde_json::from_str(&text).ok() == Some(ours()),
        "raise LAYOUT_VERSION if {path} has been released, and then store this for it:\n{}",
        serde_json::to_string(&ours()).unwrap()
    );
}

#[test]
fn every_released_field_is_carried_over_or_listed_as_dropped() {
    let (ours, mut lost) = (ours(), BTreeSet::new());
    for version in layout_3::VERSION..=LAYOUT_VERSION {
        let text = fs::read(format!("{STORED}/{version}.json")).unwrap();
        let mut old: Layout = serde_json::from_slice(&text).unwrap();
        if version == layout_3::VERSION {
            layout_3::rename(&mut old);
        }
        lost.extend(&fields(&old) - &fields(&ours));
        for (map, (key, value)) in &ours.maps {
            if let Some((old_key, old_value)) = old.maps.get(map) {
                Conversion::new(old_key, usize::MAX, key).unwrap();
                Conversion::new(old_value, usize::MAX, value).unwrap();
            }
        }
    }
    assert_eq!(lost, DROPPED.iter().map(ToString::to_string).collect());
}

#[test]
fn no_field_is_missing_from_the_description() {
    let layout = ours();
    // With the bytes of each that are always zero, or start afresh.
    for (map, size, left_out) in [
        ("FLOWS", size_of::<Slot>(), 14),
        ("GLOBALS", size_of::<Globals>(), 24),
        ("SETTINGS", size_of::<Settings>(), 8),
        ("FRONTENDS", size_of::<Frontend>(), 0),
        ("BACKENDS", size_of::<Backend>(), 23),
        ("LEASE", size_of::<Lease>(), 0),
        ("TUNNEL", size_of::<Tunnel>(), 0),
        ("COUNTERS", size_of::<Counters>(), 0),
        ("TRAFFIC", size_of::<Traffic>(), 0),
        ("HOST_CONNS", size_of::<HostConnection>(), 0),
    ] {
        // A field that is listed under two names counts once.
        let places = BTreeSet::from_iter(layout.maps[map].1.0.values());
        let described: usize = places.iter().map(|(_, size)| size).sum();
        assert_eq!(
            described + left_out,
            size,
            "{map} has a field that `ours` does not name"
        );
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
