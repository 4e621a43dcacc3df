//! The eBPF object and its maps.

mod control;
mod maps;
mod object;
mod raw;
pub mod syscall;
mod table;
mod window;

use std::time::{Duration, SystemTime};

pub use control::Control;
pub use maps::{AllowRule, Array, CachedMap, Maps, Raw};
use nix::time::{ClockId, clock_gettime};
pub use object::{Framing, Hook, Log, MapIds, Object, PROGRAM_PREFIX, Size};
use proxy_common::time::Tick;
pub use raw::RawMap;
pub use table::FlowTable;
pub use window::Window;

/// The clock that the programs read.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map_or(Duration::ZERO, Duration::from)
}

/// The wall clock less the monotonic one, in nanoseconds.
pub fn clock_offset() -> u64 {
    let uptime = (ClockId::CLOCK_MONOTONIC.now()).map_or(Duration::ZERO, Duration::from);
    let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    (wall.as_nanos() as u64).wrapping_sub(uptime.as_nanos() as u64)
}

pub fn now() -> Tick {
    Tick::from_nanos(uptime().as_nanos() as u64)
}
