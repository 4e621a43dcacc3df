//! Keeps the process small. A proxy runs on every node, and is idle nearly all the time.

/// Makes glibc give large buffers back when they are freed. Left alone, it learns to keep the size
/// of a scrape, once for each thread that has made one. Call it before any thread starts.
pub fn be_frugal() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes no pointer, and ignores a setting that it does not accept.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 * 1024);
    }
}

/// Gives back the gaps that a start or a reload has left in the heap.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` touches only free memory, under the allocator's own lock.
    unsafe {
        libc::malloc_trim(0);
    }
}
