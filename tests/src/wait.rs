//! Waiting for conditions.

use std::{
    env,
    fmt::Debug,
    io,
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

/// How long anything in a lab may take before it counts as never. Generous, for busy machines.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) const PAUSE: Duration = Duration::from_millis(20);

/// A time limit, times `OUTFALL_LAB_SLOWDOWN`, which a run on an emulated processor sets.
/// The waits of this module and the lab's sockets apply it themselves.
pub fn stretched(limit: Duration) -> Duration {
    static SLOWDOWN: LazyLock<u32> = LazyLock::new(|| {
        env::var("OUTFALL_LAB_SLOWDOWN").map_or(1, |text| {
            let factor = text.parse().ok().filter(|factor| *factor > 0);
            factor.expect("OUTFALL_LAB_SLOWDOWN is a whole number from 1 up")
        })
    });
    limit * *SLOWDOWN
}

fn poll<T>(look: impl FnMut() -> Option<T>) -> Option<T> {
    poll_for(PATIENCE, PAUSE, look)
}

pub(crate) fn poll_for<T>(
    limit: Duration,
    pause: Duration,
    mut look: impl FnMut() -> Option<T>,
) -> Option<T> {
    let start = Instant::now();
    loop {
        let seen = look();
        if seen.is_some() || start.elapsed() > stretched(limit) {
            return seen;
        }
        thread::sleep(pause);
    }
}

/// Waits until `look` finds something, and returns it.
#[track_caller]
pub fn eventually_some<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    match poll(look) {
        Some(found) => found,
        None => panic!("not true after {PATIENCE:?}: {what}"),
    }
}

/// As [`eventually_some`], with a limit of its own and at a slower pace.
#[track_caller]
pub fn within<T>(limit: Duration, what: &str, look: impl FnMut() -> Option<T>) -> T {
    match poll_for(limit, 10 * PAUSE, look) {
        Some(found) => found,
        None => panic!("not true after {limit:?}: {what}"),
    }
}

/// Waits until `condition` is true.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    eventually_some(what, || condition().then_some(()));
}

/// Waits until `read` gives `expected`. A failure shows the last reading.
#[track_caller]
pub fn eventually_eq<T: PartialEq + Debug>(what: &str, expected: T, mut read: impl FnMut() -> T) {
    if poll(|| (read() == expected).then_some(())).is_none() {
        assert_eq!(read(), expected, "after {PATIENCE:?}: {what}");
    }
}

/// Binds where a socket may just have been. A child that another thread has forked holds a copy of
/// that one until it has called `exec`.
pub fn when_free<T>(mut bind: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    let attempt = || Some(bind()).filter(|bound| !bound.as_ref().is_err_and(is_taken));
    poll_for(Duration::from_secs(3), PAUSE, attempt).unwrap_or_else(bind)
}

/// Checks that `condition` stays true for the whole of `period`.
#[track_caller]
pub fn throughout(period: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    loop {
        let elapsed = start.elapsed();
        assert!(condition(), "no longer true after {elapsed:?}: {what}");
        if elapsed >= period {
            return;
        }
        thread::sleep(PAUSE);
    }
}
