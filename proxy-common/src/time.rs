//! Time in four bytes.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

const SHIFT: u32 = 22;

/// A reading of the monotonic clock in units of 2^22 ns (4.2 ms). It wraps after 208 days.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Tick(u32);

/// A length of time in the units of [`Tick`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Span(pub u32);

impl Tick {
    /// Another CPU may stamp a flow after the reader took its own time. A stamp up to this far
    /// ahead (73 minutes) counts as now, and not as 208 days ago.
    const AHEAD: u32 = 1 << 20;

    #[inline(always)]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self((nanos >> SHIFT) as u32)
    }

    #[inline(always)]
    pub const fn since(self, earlier: Self) -> Span {
        let ticks = self.0.wrapping_sub(earlier.0);
        Span(if ticks > !Self::AHEAD { 0 } else { ticks })
    }

    pub const fn before(self, span: Span) -> Self {
        Self(self.0.wrapping_sub(span.0))
    }

    /// At most 73 minutes ahead, if it is to count as the future.
    pub const fn after(self, span: Span) -> Self {
        Self(self.0.wrapping_add(span.0))
    }
}

impl Span {
    /// Rounds up, and saturates.
    pub const fn of(duration: Duration) -> Self {
        let ticks = duration.as_nanos().div_ceil(1 << SHIFT);
        Self(if ticks > u32::MAX as u128 {
            u32::MAX
        } else {
            ticks as u32
        })
    }

    pub const fn duration(self) -> Duration {
        Duration::from_nanos((self.0 as u64) << SHIFT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ages_are_right_across_the_wrap() {
        assert_eq!(Tick(5).since(Tick(u32::MAX - 4)), Span(10));
    }

    #[test]
    fn a_stamp_from_just_after_now_has_no_age() {
        assert_eq!(Tick(100).since(Tick(101)), Span(0));
    }
}
