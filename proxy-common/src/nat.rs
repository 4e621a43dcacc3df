//! What a flow does to its packets: SNAT, DNAT, and sequence adjustment.

use bytemuck::{Pod, Zeroable};

use crate::flow::{Direction, Flow, Tuple};

/// What a packet becomes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Rewrite {
    pub tuple: Tuple,
    /// Added to the sender's own sequence number and timestamp.
    pub own: Offsets,
    /// Added to what it repeats of its peer's: the acknowledgement, SACK blocks and echoed timestamp.
    pub echoed: Offsets,
    /// What a SYN's MSS option is clamped to. It goes by the next hops, and not by the flow.
    pub max_mss: u32,
}

impl Rewrite {
    /// A packet leaves as an answer to the packets of the other direction. So the client's get the
    /// SNAT source and the DNAT target, and a reply seems to come from what the client dialled.
    #[inline(always)]
    pub fn set_tuple(&mut self, flow: &Flow, direction: Direction) {
        (self.tuple).set_inverse_of(&flow.tuples[direction.opposite().index()]);
    }

    /// The target's packets repeat adjusted numbers, and the client expects its own.
    #[inline(always)]
    pub fn set_offsets(&mut self, flow: &Flow, direction: Direction) {
        let offsets = flow.seq_adjust.offsets;
        (self.own, self.echoed) = if direction == Direction::ORIGINAL {
            (offsets, Offsets::default())
        } else {
            (Offsets::default(), offsets.undone())
        };
    }
}

/// For TCP's sequence numbers, and for its timestamps.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Offsets {
    pub seq: u32,
    pub stamp: u32,
}

impl Offsets {
    #[inline(always)]
    const fn undone(self) -> Self {
        Self {
            seq: self.seq.wrapping_neg(),
            stamp: self.stamp.wrapping_neg(),
        }
    }
}

/// Lets a new flow reuse an SNAT port whose last connection the target holds in TIME_WAIT.
///
/// Such a target takes a SYN only if its sequence number and timestamp lie after the old
/// connection's (RFC 6191). Another client's are unrelated, so they are moved there.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct SeqAdjust {
    /// Added to the client's numbers.
    pub offsets: Offsets,
    /// The client's last timestamp while closing, as the target saw it.
    pub last_stamp: u32,
}

/// Where the client's numbers stood when a flow closed, as the target saw them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct TimeWait {
    seq: u32,
    stamp: u32,
}

impl TimeWait {
    /// Clears retransmissions that came after the last recorded values.
    const MARGIN: u32 = 1 << 17;

    #[inline(always)]
    pub const fn of(flow: &Flow) -> Self {
        let next = flow.tcp.next[Direction::ORIGINAL.index()];
        Self {
            seq: next.wrapping_add(flow.seq_adjust.offsets.seq),
            stamp: flow.seq_adjust.last_stamp,
        }
    }

    /// What moves a SYN with these numbers past it. `noise` keeps the result as hard to guess as
    /// the window allows.
    #[inline(always)]
    pub const fn offsets_for(self, seq: u32, stamp: u32, noise: u32) -> Offsets {
        let gap = Self::MARGIN + (noise >> 3);
        Offsets {
            seq: self.seq.wrapping_add(gap).wrapping_sub(seq),
            stamp: self.stamp.wrapping_add(Self::MARGIN).wrapping_sub(stamp),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::address::Protocol;

    fn tuple(from: &str, to: &str) -> Tuple {
        Tuple::new(Protocol::TCP, from.parse().unwrap(), to.parse().unwrap())
    }

    fn rewrite(flow: &Flow, direction: Direction) -> Rewrite {
        let mut rewrite = Rewrite::default();
        rewrite.set_tuple(flow, direction);
        rewrite.set_offsets(flow, direction);
        rewrite
    }

    #[test]
    fn the_target_sees_the_snat_source_and_the_client_what_it_dialled() {
        let flow = Flow {
            tuples: [
                tuple("10.0.0.7:40000", "10.0.0.1:5432"),
                tuple("[2001:db8::9]:443", "[2001:db8::1]:2000"),
            ],
            ..Flow::default()
        };
        assert_eq!(
            rewrite(&flow, Direction::ORIGINAL).tuple,
            tuple("[2001:db8::1]:2000", "[2001:db8::9]:443")
        );
        assert_eq!(
            rewrite(&flow, Direction::REPLY).tuple,
            tuple("10.0.0.1:5432", "10.0.0.7:40000")
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_syn_lands_after_the_old_connection_and_its_echo_comes_back_unchanged(
            old: (u32, u32), seq: u32, stamp: u32, noise: u32,
        ) {
            let mut flow = Flow::default();
            let time_wait = TimeWait { seq: old.0, stamp: old.1 };
            flow.seq_adjust.offsets = time_wait.offsets_for(seq, stamp, noise);
            let (out, back) = (rewrite(&flow, Direction::ORIGINAL), rewrite(&flow, Direction::REPLY));

            let seen = (seq.wrapping_add(out.own.seq), stamp.wrapping_add(out.own.stamp));
            prop_assert!(seen.0.wrapping_sub(old.0).cast_signed() > 0);
            prop_assert!(seen.1.wrapping_sub(old.1).cast_signed() > 0);
            prop_assert_eq!(seen.0.wrapping_add(back.echoed.seq), seq);
            prop_assert_eq!(seen.1.wrapping_add(back.echoed.stamp), stamp);
            prop_assert_eq!((out.echoed, back.own), Default::default());
        }
    }
}
