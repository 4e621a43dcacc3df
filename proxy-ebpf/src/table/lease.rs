//! This member's hold on the floating addresses: see `proxy_common::floating`.

use proxy_common::{floating::Lease, reason::Reason, time::Tick};

use crate::maps;

/// The lease, for a packet that has come for a floating address. A former owner notes the time,
/// since it may leave only once no more come.
#[inline(always)]
pub fn on_arrival(now: Tick) -> Result<&'static Lease, Reason> {
    let lease = maps::lease().filter(|lease| lease.forwards_known_flows(now));
    let lease = lease.ok_or(Reason::NotOwner)?;
    if lease.flags & Lease::OWNS == 0
        && let Some(globals) = maps::globals()
    {
        globals.last_stray_packet = now;
    }
    Ok(lease)
}

#[inline(always)]
pub fn grants(flag: u32, now: Tick) -> bool {
    maps::lease().is_some_and(|lease| lease.grants(flag, now))
}
