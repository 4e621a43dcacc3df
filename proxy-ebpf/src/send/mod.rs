//! A redirect skips the kernel's routing, its checks and its fragmentation, so they are done here.

pub mod echo;
pub mod fragment;
mod ipsec;
pub mod mtu;
pub mod next_hop;
mod transmit;

pub use transmit::transmit;
