//! The programs that the agent attaches to a Pod's own interface: see `proxy_common::capture`.
//! Start reading at `egress.rs`.
#![cfg_attr(target_arch = "bpf", no_std, no_main)]
// A map call that takes a value copies it to the stack, which has 512 bytes.
#![allow(clippy::needless_borrows_for_generic_args)]

/// What leaves the Pod: it goes direct, is wrapped, or is refused.
#[cfg(target_arch = "bpf")]
mod egress;

/// What arrives: replies are unwrapped, and DNS answers held for the agent.
#[cfg(target_arch = "bpf")]
mod ingress;

/// Which policy holds for a new flow.
#[cfg(target_arch = "bpf")]
mod decide;

/// What is remembered of each flow.
#[cfg(target_arch = "bpf")]
mod flows;

/// What goes ahead of the first packets from an outer port.
#[cfg(target_arch = "bpf")]
mod primer;

#[cfg(target_arch = "bpf")]
mod maps;

#[cfg(target_arch = "bpf")]
use ebpf_base::{kernel, packet};

#[cfg(not(target_arch = "bpf"))]
fn main() -> std::process::ExitCode {
    eprintln!("this crate runs in the kernel; `cargo xtask build` embeds it in `outfall`");
    std::process::ExitCode::FAILURE
}
