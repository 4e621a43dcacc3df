//! Outfall's datapath: full NAT at TC ingress. Start reading at `programs/forward.rs`.
//!
//! A module imports only from those below it in this list.
#![cfg_attr(target_arch = "bpf", no_std, no_main)]
// A map call that takes a value copies it to the stack, which has 512 bytes.
#![allow(clippy::needless_borrows_for_generic_args)]

/// The entry points, which lead a packet through the four stages.
#[cfg(target_arch = "bpf")]
mod programs;

/// Stage 4: by which link and neighbour does it leave?
#[cfg(target_arch = "bpf")]
mod send;

/// Stage 3: what is rewritten?
#[cfg(target_arch = "bpf")]
mod translate;

/// Stage 2: which flow is it part of, and what does it say about that flow?
#[cfg(target_arch = "bpf")]
mod track;

/// Stage 1, for a packet with no flow: whose is it, and where to?
#[cfg(target_arch = "bpf")]
mod classify;

/// What the node's stack needs of us: no port clashes, and neighbours for the floating addresses.
#[cfg(target_arch = "bpf")]
mod host;

/// The flow table's operations. They know no packet.
#[cfg(target_arch = "bpf")]
mod table;

#[cfg(target_arch = "bpf")]
mod maps;

#[cfg(target_arch = "bpf")]
use ebpf_base::{kernel, packet};

#[cfg(not(target_arch = "bpf"))]
fn main() -> std::process::ExitCode {
    eprintln!("this crate runs in the kernel; `cargo xtask build` embeds it in `outfall`");
    std::process::ExitCode::FAILURE
}
