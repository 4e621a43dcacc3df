//! The one word that says where a flow stands. Every change to it is a compare-and-swap, so
//! each transition happens once, and the counters that follow transitions cannot drift.

use bytemuck::{Pod, Zeroable};

use super::Direction;

/// ```text
/// Free ─> Claimed ─> Opening ─> Open ─> Closed ─> Claimed, as the next generation
///                       └─────────────────^
/// ```
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Phase(u32);

impl Phase {
    pub const FREE: Self = Self(0);
    /// One CPU is filling the slot in.
    pub const CLAIMED: Self = Self(1);
    /// The handshake is incomplete, or no datagram has come back.
    pub const OPENING: Self = Self(2);
    pub const OPEN: Self = Self(3);
    /// No longer counted. Its tuples stay in the index for late packets, until they or the slot are needed.
    pub const CLOSED: Self = Self(4);
}

/// How a flow ended.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending(pub u32);

impl Ending {
    /// Both FINs were acknowledged, or a UDP client has moved on to another target.
    pub const FINISHED: Self = Self(0);
    pub const CLIENT_RESET: Self = Self(1);
    pub const TARGET_RESET: Self = Self(2);
    /// The target turned the first packet down.
    pub const REFUSED: Self = Self(3);
    /// An ICMP error came back in place of an answer.
    pub const UNREACHABLE: Self = Self(4);
    pub const EXPIRED: Self = Self(5);
    /// Its handshake had stalled or its ends had vanished, and it was dropped early for a new flow.
    pub const DISPLACED: Self = Self(6);
    /// The proxy ended it.
    pub const CUT: Self = Self(7);

    /// Whether the peers may believe the connection to be alive, and must be told otherwise.
    #[inline(always)]
    pub const fn is_imposed(self) -> bool {
        self.0 >= Self::UNREACHABLE.0
    }
}

/// Phase in bits 0 to 2, ending in 3 to 5, flags in 6 to 15, and the generation above them.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct State(pub u32);

impl State {
    /// The target's SYN-ACK has passed.
    pub const ANSWERED: u32 = 1 << 6;
    /// The target met the SYN with a bare ACK: it remembers an older connection.
    pub const CHALLENGED: u32 = 1 << 7;
    /// It has a [sequence adjustment](crate::nat::SeqAdjust).
    pub const SEQ_ADJUSTED: u32 = 1 << 8;
    /// Its Service had a `maxConnections` when it opened.
    pub const LIMITED: u32 = 1 << 15;
    pub const ANY_FIN: u32 = 3 << 9;
    pub const BOTH_FINS_ACKED: u32 = 3 << 11;
    pub const INDEXED: u32 = 3 << 13;
    /// What a connection's own packets have shown.
    pub const PROGRESS: u32 =
        Self::ANSWERED | Self::CHALLENGED | Self::ANY_FIN | Self::BOTH_FINS_ACKED;

    #[inline(always)]
    pub const fn fin(direction: Direction) -> u32 {
        1 << 9 << direction.index()
    }

    #[inline(always)]
    pub const fn fin_acked(direction: Direction) -> u32 {
        1 << 11 << direction.index()
    }

    /// That direction's tuple is in the index. Whoever clears this flag removes it there.
    #[inline(always)]
    pub const fn indexed(direction: Direction) -> u32 {
        1 << 13 << direction.index()
    }

    #[inline(always)]
    pub const fn phase(self) -> Phase {
        Phase(self.0 & 7)
    }

    #[inline(always)]
    pub const fn is_live(self) -> bool {
        self.0 & 6 == 2
    }

    #[inline(always)]
    pub const fn ending(self) -> Ending {
        Ending(self.0 >> 3 & 7)
    }

    /// Tells the flows apart that use one slot in turn.
    #[inline(always)]
    pub const fn generation(self) -> u16 {
        (self.0 >> 16) as u16
    }

    #[inline(always)]
    pub const fn has_any(self, flags: u32) -> bool {
        self.0 & flags != 0
    }

    #[inline(always)]
    pub const fn has_all(self, flags: u32) -> bool {
        self.0 & flags == flags
    }

    #[inline(always)]
    #[must_use]
    pub const fn with(self, flags: u32) -> Self {
        Self(self.0 | flags)
    }

    #[inline(always)]
    #[must_use]
    pub const fn without(self, flags: u32) -> Self {
        Self(self.0 & !flags)
    }

    #[inline(always)]
    #[must_use]
    pub const fn in_phase(self, phase: Phase) -> Self {
        Self(self.0 & !7 | phase.0)
    }

    #[inline(always)]
    #[must_use]
    pub const fn ended(self, ending: Ending) -> Self {
        self.in_phase(Phase::CLOSED).with((ending.0 & 7) << 3)
    }

    /// The first state of a new connection that has both of this one's tuples.
    #[inline(always)]
    #[must_use]
    pub const fn reopened(self) -> Self {
        self.without(Self::PROGRESS).in_phase(Phase::OPENING)
    }

    /// The first state of the slot's next flow.
    #[inline(always)]
    #[must_use]
    pub const fn claimed(self) -> Self {
        Self((self.0 | 0xffff).wrapping_add(1)).in_phase(Phase::CLAIMED)
    }
}
