//! Outfall's data plane: full NAT at TC ingress.
//!
//! A packet is parsed into this CPU's [`work::Work`], matched to a flow or given a new one
//! ([`admit`]), and sent on ([`relay`]). Any step may stop it with a `Reason`, which [`entry`]
//! turns into a verdict. Most packets of a known flow take the short way of [`relay::express`].
#![cfg_attr(target_arch = "bpf", no_std, no_main)]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch, core_intrinsics))]
#![cfg_attr(target_arch = "bpf", allow(internal_features))]
// A map call that takes a value copies it to the stack, which has 512 bytes.
#![allow(clippy::needless_borrows_for_generic_args)]

#[cfg(target_arch = "bpf")]
mod admit;
#[cfg(target_arch = "bpf")]
mod control;
#[cfg(target_arch = "bpf")]
mod entry;
#[cfg(target_arch = "bpf")]
mod flow;
#[cfg(target_arch = "bpf")]
mod guests;
#[cfg(target_arch = "bpf")]
mod kernel;
#[cfg(target_arch = "bpf")]
mod maps;
#[cfg(target_arch = "bpf")]
mod next_hop;
#[cfg(target_arch = "bpf")]
mod packet;
#[cfg(target_arch = "bpf")]
mod pause;
#[cfg(target_arch = "bpf")]
mod recent;
#[cfg(target_arch = "bpf")]
mod relay;
#[cfg(target_arch = "bpf")]
mod work;

#[cfg(not(target_arch = "bpf"))]
fn main() -> std::process::ExitCode {
    eprintln!("this crate runs in the kernel; `cargo xtask build` embeds it in `outfall`");
    std::process::ExitCode::FAILURE
}
