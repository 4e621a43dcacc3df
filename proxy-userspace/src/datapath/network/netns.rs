//! Network namespaces that have no name, and so end with their last descriptor.

use std::{fs::File, io, panic, thread};

use nix::sched::{CloneFlags, unshare};

/// Makes a namespace, and returns it with what `inside` has opened there.
pub fn new_netns<T: Send>(inside: impl FnOnce() -> T + Send) -> io::Result<(File, T)> {
    // `unshare` moves the calling thread, so that is one which ends at once.
    let enter = || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        Ok((File::open("/proc/thread-self/ns/net")?, inside()))
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, enter)?;
        (thread.join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}
