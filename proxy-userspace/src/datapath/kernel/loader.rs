//! aya's loader, without the kernel's type information.
//!
//! A new loader reads and parses all of that, for relocations that these programs do not have. It
//! takes more memory than the rest of the process, and the loader does without if the read fails.

use std::thread;

use aya::EbpfLoader;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_ulong, sock_filter};

pub fn lean<'a>() -> EbpfLoader<'a> {
    let make = || {
        refuse_files();
        EbpfLoader::new()
    };
    let made = thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, make);
        thread.ok()?.join().ok()
    });
    let mut loader = made.unwrap_or_default();
    loader.btf(None);
    loader
}

/// Makes `openat` fail for the rest of this thread's life, and for no other thread. Where that is
/// not allowed, the start is only slower.
fn refuse_files() {
    let step = |code: u32, unless: u8, k: u32| sock_filter {
        code: code as u16,
        jt: 0,
        jf: unless,
        k,
    };
    let mut steps = [
        // The system call's number.
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, libc::SYS_openat as u32),
        step(
            BPF_RET | BPF_K,
            0,
            libc::SECCOMP_RET_ERRNO | libc::ENOENT as u32,
        ),
        step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    let mode = c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `filter` points at `len` steps, which the kernel copies before it returns.
    unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter) };
}
