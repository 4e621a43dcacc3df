//! Reads an array map through memory, a part at a time, so that it never swells the process.

use std::{num::NonZeroUsize, ops::Range, os::fd::BorrowedFd, ptr::NonNull};

use bytemuck::Pod;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

use crate::datapath::error::{Doing, Error};

/// 1.5 MiB of flows. With entries padded to eight bytes, each part starts on a page.
const ENTRIES: u32 = 8192;

/// A read-only mapping of some entries.
pub struct Window {
    start: NonNull<u8>,
    len: usize,
}

/// One entry, which the kernel may be writing.
pub struct Record<'a> {
    window: &'a Window,
    offset: usize,
}

impl Window {
    /// Visits the first `count` entries of a map whose values have `size` bytes.
    pub fn each(
        map: BorrowedFd<'_>,
        size: usize,
        count: u32,
        visit: impl FnMut(u32, Record<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        Self::each_of(map, size, 0..count, visit)
    }

    /// Likewise, for a range that begins on a page.
    pub fn each_of(
        map: BorrowedFd<'_>,
        size: usize,
        range: Range<u32>,
        mut visit: impl FnMut(u32, Record<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let stride = size.next_multiple_of(8);
        for first in range.clone().step_by(ENTRIES as usize) {
            let entries = ENTRIES.min(range.end - first);
            let window = &Self::map(map, first as usize * stride, entries as usize * stride)?;
            for index in 0..entries {
                let offset = index as usize * stride;
                visit(first + index, Record { window, offset })?;
            }
        }
        Ok(())
    }

    fn map(map: BorrowedFd<'_>, offset: usize, len: usize) -> Result<Self, Error> {
        let len = NonZeroUsize::new(len).unwrap_or(NonZeroUsize::MIN);
        let (access, sharing) = (ProtFlags::PROT_READ, MapFlags::MAP_SHARED);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other memory.
        let start = unsafe { mmap(None, len, access, sharing, map, offset as i64) };
        Ok(Self {
            start: start.doing("map the flow table")?.cast(),
            len: len.get(),
        })
    }
}

impl Record<'_> {
    /// A copy of the value at `offset`, which must be aligned for it.
    pub fn read<T: Pod>(&self, offset: usize) -> T {
        let at = self.offset + offset;
        assert!(at + size_of::<T>() <= self.window.len && at.is_multiple_of(align_of::<T>()));
        // SAFETY: the value lies in the mapping and is aligned, and any bytes are a valid `T`. The
        // read is volatile and no reference is made, since the kernel writes there too.
        unsafe { self.window.start.add(at).cast::<T>().read_volatile() }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing borrows from it.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}
