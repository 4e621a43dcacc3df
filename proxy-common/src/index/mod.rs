//! The flow index: an array of buckets, each half a cache line, that the programs search with no
//! call into the kernel.
//!
//! A bucket holds no tuples. It has a tag for each entry, and an entry names the slot whose flow has
//! the tuple. No tag occurs twice in a bucket, so a search looks at one slot at most. A tuple that
//! finds its bucket full, or its tag taken, goes into the overflow map, one of the kernel's hash maps.

use bytemuck::{Pod, Zeroable};

use crate::flow::{Direction, Handle, Tuple};

pub const ENTRIES: usize = 6;

/// With every slot in use, that makes two tuples to a bucket, and one in fifty overflows.
pub const fn buckets(flows: u32) -> u32 {
    flows
}

/// The size of the overflow map. A full table in steady use needs about a third of it.
pub const fn overflow_entries(flows: u32) -> u32 {
    flows / 8 + 1024
}

/// Random for each table, so that no sender can aim its tuples at one bucket.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Salt {
    pub words: [u32; 10],
    pub buckets: u32,
}

/// Where a tuple belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    pub bucket: u32,
    pub tag: Tag,
    /// Other bits of the hash, for [`Hint`].
    pub spread: u32,
}

/// From 1 to 255.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(u64);

impl Salt {
    /// The hash is NH (RFC 4418). One more product scatters the runs that ports come in.
    #[inline(always)]
    pub fn locate(&self, tuple: &Tuple) -> Location {
        let words: &[u32; 10] = bytemuck::cast_ref(tuple);
        let salted = |at: usize| u64::from(words[at].wrapping_add(self.words[at]));
        let product = |at: usize| salted(at) * salted(at + 1);
        let sum = (0..5).fold(0_u64, |sum, pair| sum.wrapping_add(product(2 * pair)));
        let hash = (sum ^ sum >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Location {
            bucket: (((hash >> 32) * u64::from(self.buckets)) >> 32) as u32,
            tag: Tag(1 + (((hash >> 16 & 0xffff) * 255) >> 16)),
            spread: (hash >> 24) as u32,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Bucket {
    pub head: Head,
    pub entries: [Entry; ENTRIES],
}

/// A byte for each entry, which is its tag or zero, and above them the count of tuples that overflowed.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Head(pub u64);

impl Head {
    /// What a tuple in the overflow map adds.
    pub const OVERFLOW: u64 = 1 << (8 * ENTRIES);
    const ONES: u64 = Self::OVERFLOW / 255;

    /// What a tuple in the bucket adds.
    #[inline(always)]
    pub const fn mark(entry: usize, tag: Tag) -> u64 {
        tag.0 << (8 * entry)
    }

    #[inline(always)]
    pub const fn has_overflow(self) -> bool {
        self.0 >= Self::OVERFLOW
    }

    #[inline(always)]
    pub const fn position(self, tag: Tag) -> Option<usize> {
        Self::first_zero(self.0 ^ (tag.0 * Self::ONES))
    }

    /// An entry that a tuple with this tag may take.
    #[inline(always)]
    pub const fn vacancy(self, tag: Tag) -> Option<usize> {
        match self.position(tag) {
            Some(_) => None,
            None => Self::first_zero(self.0),
        }
    }

    /// With no loop, and no instruction that BPF lacks.
    #[inline(always)]
    const fn first_zero(bytes: u64) -> Option<usize> {
        // A borrow may flag bytes above a zero too, but none below the first.
        let flags = bytes.wrapping_sub(Self::ONES) & !bytes & (Self::ONES << 7);
        if flags == 0 {
            return None;
        }
        let lowest = (flags & flags.wrapping_neg()) >> 7;
        Some((lowest.wrapping_mul(0x0001_0203_0405_0607) >> 56) as usize)
    }
}

/// The slot in bits 8 to 31, the direction in bit 7, a set bit, and the low bits of the generation.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Entry(pub u32);

impl Entry {
    pub const EMPTY: Self = Self(0);
    /// The most slots that a table can have.
    pub const SLOTS: u32 = 1 << 24;

    #[inline(always)]
    pub const fn of(handle: &Handle) -> Self {
        let direction = handle.direction.index() as u32;
        Self(handle.slot << 8 | direction << 7 | 1 << 6 | handle.generation as u32 & 63)
    }

    #[inline(always)]
    pub const fn slot(self) -> u32 {
        self.0 >> 8
    }

    #[inline(always)]
    pub const fn direction(self) -> Direction {
        Direction::from_index(self.0 as usize >> 7)
    }

    /// Whether it was taken for the slot's flow of this generation.
    #[inline(always)]
    pub const fn is_for(self, generation: u16) -> bool {
        self.0 & 127 == 1 << 6 | generation as u32 & 63
    }
}

/// A CPU's memory of where it last found some tuples. The buckets lie on a thousand pages or more, so
/// a search nearly always misses the TLB, while this stays in it. A hint may be wrong or stale.
pub type Hints = [Hint; HINTS_PER_PAGE];
/// The kernel allows a CPU's value no more than 32 KiB, so there are several.
pub const HINTS_PER_PAGE: usize = 8192;
pub const HINT_PAGES: u32 = 2;

/// The slot in bits 8 to 31, the direction in bit 7, and below it a check that is never zero.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Hint(u32);

impl Hint {
    /// The page of a tuple's hint, and its place there.
    #[inline(always)]
    pub const fn place(location: &Location) -> (u32, usize) {
        let page = location.spread / HINTS_PER_PAGE as u32 % HINT_PAGES;
        (page, location.spread as usize % HINTS_PER_PAGE)
    }

    #[inline(always)]
    const fn check(location: &Location) -> u32 {
        location.spread >> 25 | 1
    }

    #[inline(always)]
    pub const fn to(handle: &Handle, location: &Location) -> Self {
        Self(handle.slot << 8 | (handle.direction.index() as u32) << 7 | Self::check(location))
    }

    /// The slot and direction to look at, unless it is plainly another tuple's.
    #[inline(always)]
    pub const fn read(self, location: &Location) -> Option<(u32, Direction)> {
        if self.0 & 127 != Self::check(location) {
            return None;
        }
        Some((self.0 >> 8, Direction::from_index(self.0 as usize >> 7)))
    }
}

const _: () = assert!(size_of::<Bucket>() == 32);

#[cfg(test)]
mod tests;
