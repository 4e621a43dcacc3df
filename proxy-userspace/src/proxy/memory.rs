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

/// Lets go of the executable's pages. A start runs through much code that never runs again, and the
/// kernel maps the operator's and the API proxy's code along with it. The pages stay in the page
/// cache as the first to be reclaimed, and those still in use come back as they are touched.
pub fn shed_code() {
    // The linker puts these at the start of the file and at the end of its code.
    unsafe extern "C" {
        static __ehdr_start: u8;
        static etext: u8;
    }
    let start = &raw const __ehdr_start;
    let length = (&raw const etext).addr() - start.addr();
    for advice in [libc::MADV_COLD, libc::MADV_DONTNEED] {
        // SAFETY: the range is mapped read-only from the executable, so it reads the same afterwards.
        unsafe { libc::madvise(start.cast_mut().cast(), length, advice) };
    }
}
