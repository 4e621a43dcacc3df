//! Memory and descriptors over time.

use std::{
    os::fd::{FromRawFd, OwnedFd},
    thread,
};

use super::{Rig, report::Sample};
use crate::wait::PAUSE;

const KIB: f64 = 1024.0;
/// How much one proxy's heap may grow once it has met each kind of fault.
const HEAP_SLACK_KIB: u64 = 1024;
/// Some maps allocate entries as they are needed.
const MAPS_SLACK_KIB: u64 = 256;

impl Rig {
    pub(super) fn sample(&mut self) -> Sample {
        // The fewest of several looks, which leaves out a caller's connection.
        let looks = (0..5).map(|_| {
            thread::sleep(PAUSE);
            self.proxy.descriptors().len() as u64
        });
        let sample = Sample {
            descriptors: looks.min().unwrap_or_default(),
            second: self.began.elapsed().as_secs(),
            pid: self.proxy.process().id(),
            table: self.setup.tables[0],
            heap_kib: (self.proxy.status_bytes("RssAnon") / KIB) as u64,
            maps_kib: (self.proxy.maps().iter().map(|map| map.bytes).sum::<f64>() / KIB) as u64,
        };
        self.report.samples.push(sample);
        sample
    }

    /// Compares the proxy with itself at `warm`, and the kernel with the start.
    pub(super) fn check_footprint(&mut self, warm: Sample, attachments: usize) {
        self.settle("the number of further descriptors", 0, |rig| {
            (rig.proxy.descriptors().len() as u64).saturating_sub(warm.descriptors)
        });
        let last = self.sample();
        for (what, before, after, slack) in [
            ("heap", warm.heap_kib, last.heap_kib, HEAP_SLACK_KIB),
            ("maps", warm.maps_kib, last.maps_kib, MAPS_SLACK_KIB),
        ] {
            if after > before + slack {
                self.fail(format!("the {what} grew from {before} to {after} KiB"));
            }
        }
        self.settle("the number of attachments", attachments as u64, |rig| {
            rig.proxy.tc_attachments("eth0").len() as u64
        });
        let held: Vec<u64> = self.proxy.maps().iter().map(|map| map.id).collect();
        assert!(held.iter().all(|id| exists(*id)), "maps can be looked up");
        self.maps.retain(|id| !held.contains(id));
        self.settle("the number of predecessors' maps", 0, |rig| {
            rig.maps.iter().filter(|id| exists(**id)).count() as u64
        });
    }
}

/// Whether the kernel still has the map of this id.
fn exists(id: u64) -> bool {
    const BPF_MAP_GET_FD_BY_ID: libc::c_int = 14;
    let request = [id as u32, 0, 0];
    // SAFETY: the kernel reads `request` within the size given, and a descriptor that it returns
    // is new, so it is ours to close.
    unsafe {
        let size = size_of_val(&request);
        let fd = libc::syscall(libc::SYS_bpf, BPF_MAP_GET_FD_BY_ID, request.as_ptr(), size);
        (fd >= 0).then(|| OwnedFd::from_raw_fd(fd as i32)).is_some()
    }
}
