//! What is known of a fragmented datagram while it passes. Only its first fragment has ports.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::{
    flow::Handle,
    time::{Span, Tick},
};

/// An entry of `DATAGRAMS`. It goes once every byte has passed, so that its sender may use the id again.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Datagram {
    pub handle: Handle,
    /// The id that its fragments leave with.
    pub id: u32,
    pub began: Tick,
    pub owner: u32,
    /// The pieces in `HELD_FRAGMENTS`.
    pub held: u32,
    pub progress: Progress,
}

impl Datagram {
    /// Its first fragment has not come yet.
    pub const UNKNOWN: u32 = 0;
    pub const FLOW: u32 = 1;
    /// It is the namespace's own, or was refused.
    pub const STACK: u32 = 2;
    /// Fragments travel together. A short memory keeps a reused id from being mistaken.
    const MEMORY: Span = Span::of(Duration::from_secs(2));

    #[inline(always)]
    pub fn is_current(&self, now: Tick) -> bool {
        now.since(self.began) <= Self::MEMORY
    }
}

/// How much of a datagram has passed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Progress {
    passed: u32,
    /// Zero until the last fragment has come.
    total: u32,
    /// A bit for each block in which a long fragment began, so that a duplicate is counted once.
    blocks: [u64; 2],
}

impl Progress {
    const BLOCK: u32 = 512;

    /// Notes a fragment, and says whether the datagram is now whole.
    #[inline(always)]
    pub fn note(&mut self, offset: u32, len: u32, is_last: bool) -> bool {
        let block = offset / Self::BLOCK;
        let [low, high] = &mut self.blocks;
        let (word, bit) = (if block < 64 { low } else { high }, 1 << (block % 64));
        if is_last && self.total == 0 {
            (self.total, self.passed) = (offset + len, self.passed + len);
        } else if !is_last && (len < Self::BLOCK || *word & bit == 0) {
            *word |= bit * u64::from(len >= Self::BLOCK);
            self.passed += len;
        }
        self.total != 0 && self.passed >= self.total
    }
}

/// An entry of `HELD_FRAGMENTS`: a copy of a fragment that came before its first, or a part of a long one.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Piece {
    pub offset: u32,
    pub len: u32,
    /// Non-zero unless the datagram ends with it.
    pub more: u32,
    pub bytes: [u8; Self::LONGEST as usize],
}

impl Piece {
    /// What a fragment carries on Ethernet.
    pub const LONGEST: u32 = 1480;
    /// Enough for the longest datagram, cut for the smallest usual MTU.
    pub const MOST_PER_DATAGRAM: u32 = 128;
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_datagram_is_whole_with_its_last_missing_fragment_in_any_order(
            order in (2..40_u32).prop_flat_map(|count| Just(Vec::from_iter(0..count)).prop_shuffle()),
            size in (64..200_u32).prop_map(|eights| eights * 8),
            tail in 1..500_u32,
        ) {
            let mut progress = Progress::default();
            for (sent, &number) in order.iter().enumerate() {
                let is_last = number as usize == order.len() - 1;
                let len = if is_last { tail } else { size };
                // Each comes twice.
                for _ in 0..2 {
                    let is_whole = progress.note(number * size, len, is_last);
                    prop_assert_eq!(is_whole, sent == order.len() - 1);
                }
            }
        }
    }
}
