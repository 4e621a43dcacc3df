//! What the proxy's programs (`main.rs`) and a Pod's (`pod/main.rs`) share. It declares no map.
#![cfg(target_arch = "bpf")]
#![no_std]
#![feature(asm_experimental_arch, core_intrinsics)]
#![allow(internal_features)]
// No length here is that of a collection, and no caller is outside this package.
#![allow(clippy::len_without_is_empty, clippy::should_implement_trait)]

/// Headers and checksums. They know no flow.
pub mod packet;

/// Safe forms of the kernel's helpers.
pub mod kernel;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that could panic does not load.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
