//! What the latest `outfall run` uses, as the kernel tells it.

use std::{collections::BTreeMap, fs, time::Duration};

use nix::{time::ClockId, unistd::Pid};

use super::Proxy;

pub(crate) struct Map {
    pub id: u64,
    pub kind: u64,
    pub entries: u64,
    /// What the kernel says that it uses now.
    pub bytes: f64,
}

impl Proxy {
    pub fn processor_time(&self) -> Duration {
        let pid = Pid::from_raw(self.process().id().cast_signed());
        let time = ClockId::pid_cpu_clock_id(pid).and_then(ClockId::now);
        time.expect("the proxy's clock").into()
    }

    /// A size in `/proc/PID/status`, such as `VmRSS`.
    pub(crate) fn status_bytes(&self, name: &str) -> f64 {
        status_bytes(self.process().id(), name)
    }

    /// The `fdinfo` of each open descriptor.
    pub(crate) fn descriptors(&self) -> Vec<String> {
        descriptors(self.process().id())
    }

    /// The eBPF maps that it holds open.
    pub(crate) fn maps(&self) -> Vec<Map> {
        maps(self.process().id())
    }
}

/// The memory of any process, in bytes.
pub struct Footprint {
    pub heap: f64,
    /// The resident pages of its files, which count as shared memory if they lie on a tmpfs.
    pub code: f64,
    /// Of the eBPF maps that it holds open.
    pub maps: f64,
}

impl Footprint {
    pub fn of(id: u32) -> Self {
        Self {
            heap: status_bytes(id, "RssAnon"),
            code: status_bytes(id, "RssFile") + status_bytes(id, "RssShmem"),
            maps: maps(id).iter().map(|map| map.bytes).sum(),
        }
    }
}

fn status_bytes(id: u32, name: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{id}/status")).expect("a process's status");
    field(&status, name).expect("a size") as f64 * 1024.0
}

fn descriptors(id: u32) -> Vec<String> {
    fs::read_dir(format!("/proc/{id}/fdinfo"))
        .expect("a process's descriptors")
        .filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok())
        .collect()
}

fn maps(id: u32) -> Vec<Map> {
    let map = |info: &String| {
        let read = |name| field(info, name);
        let map = Map {
            id: read("map_id")?,
            kind: read("map_type")?,
            entries: read("max_entries")?,
            bytes: read("memlock")? as f64,
        };
        Some((map.id, map))
    };
    let by_id: BTreeMap<u64, Map> = descriptors(id).iter().filter_map(map).collect();
    by_id.into_values().collect()
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        line.strip_prefix(name)?
            .strip_prefix(':')?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    })
}
