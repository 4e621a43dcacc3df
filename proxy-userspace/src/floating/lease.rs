//! Between the election's times and the lease in the kernel, whose clock wraps.

use std::time::Duration;

use nix::time::ClockId;
use proxy_common::{
    floating::Lease,
    time::{Span, Tick},
};

use super::election::Terms;

/// As far back as a time in the lease goes. It is longer than any timeout, and well short of a wrap.
const LONG_AGO: Duration = Duration::from_secs(70 * 24 * 3600);

/// The monotonic clock, which the programs read too.
pub fn clock() -> Duration {
    (ClockId::CLOCK_MONOTONIC.now()).map_or(Duration::ZERO, Duration::from)
}

pub fn tick(time: Duration) -> Tick {
    Tick::from_nanos(time.as_nanos() as u64)
}

/// The time of a tick in the past. One that was never set gives zero.
pub fn past(then: Tick, now: Duration) -> Duration {
    now.saturating_sub(tick(now).since(then).duration()) * u32::from(then != Tick::default())
}

pub fn write(terms: &Terms, now: Duration) -> Lease {
    let recent = |time: Option<Duration>| match time.filter(|time| *time + LONG_AGO > now) {
        Some(time) => tick(time),
        None => tick(now).before(Span::of(LONG_AGO)),
    };
    let flag = |is_set: bool, flag: u32| u32::from(is_set) * flag;
    Lease {
        flags: flag(terms.forwards, Lease::FORWARDS)
            | flag(terms.answers, Lease::ANSWERS)
            | flag(terms.owns, Lease::OWNS)
            | flag(terms.is_permanent, Lease::PERMANENT),
        until: recent(Some(terms.until)),
        settled_at: recent(Some(terms.settled_at)),
        took_over_at: recent(terms.took_over_at),
        share: terms.share.into(),
        port_hold: Span::of(terms.port_hold),
        epoch: terms.flows_epoch,
    }
}

/// What an earlier process left.
pub fn read(lease: &Lease, now: Duration) -> Terms {
    let has = |flag: u32| lease.flags & flag != 0;
    Terms {
        forwards: has(Lease::FORWARDS),
        answers: has(Lease::ANSWERS),
        owns: has(Lease::OWNS),
        is_permanent: has(Lease::PERMANENT),
        until: past(lease.until, now),
        settled_at: past(lease.settled_at, now),
        took_over_at: None,
        share: lease.share as u16 % proxy_common::floating::PORT_SHARES,
        port_hold: lease.port_hold.duration(),
        flows_epoch: lease.epoch,
    }
}
