//! The userspace controller of one proxy.

pub mod drainer;
