//! The derived memory request, against the maps that the kernel has made.

use std::{collections::BTreeMap, fs};

use outfall_tests::cluster::Pod;

const PER_CPU_ARRAY: u64 = 6;
/// The default table, when it is full.
const TABLE: u64 = 262_144 * 400;
const PROCESS: u64 = 24 << 20;
/// Maps with this many entries belong to the table.
const TABLE_ENTRIES: u64 = 100_000;

/// The request must do for a node with 128 possible CPUs.
pub fn assert_request_covers_the_maps(proxy: &Pod) {
    let mut sizes = BTreeMap::new();
    for entry in fs::read_dir(format!("/proc/{}/fdinfo", proxy.process("outfall"))).unwrap() {
        let text = fs::read_to_string(entry.unwrap().path()).unwrap_or_default();
        let field = |name: &str| {
            let mut lines = text.lines();
            lines.find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
        };
        let Some(id) = field("map_id:") else { continue };
        let [kind, entries, value, bytes] =
            ["map_type:", "max_entries:", "value_size:", "memlock:"]
                .map(|name| field(name).unwrap());
        if kind == PER_CPU_ARRAY {
            sizes.insert(id, 128 * entries * value);
        } else if entries < TABLE_ENTRIES {
            sizes.insert(id, bytes);
        }
    }
    assert!(!sizes.is_empty());
    let needed = (sizes.values().sum::<u64>() + TABLE + PROCESS) >> 20;
    let request = &proxy.object["spec"]["containers"][0]["resources"]["requests"]["memory"];
    let mebibytes = request.as_str().unwrap().trim_end_matches("Mi").parse();
    assert!(needed <= mebibytes.unwrap(), "{needed} MiB, and {request}");
}
