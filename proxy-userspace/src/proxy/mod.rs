//! The userspace controller of one proxy.
//!
//! `lifecycle` starts and ends it. In between, the `reconciler` follows the config and its
//! `targets`, and `http` answers with `views` and `metrics`.

mod floating;
mod http;
mod lifecycle;
pub(crate) mod metrics;
mod moved_ports;
mod pod;
mod reconciler;
mod shedding;
mod state;
mod targets;
mod tenants;
mod views;

pub use lifecycle::{Error, Options, run};
pub use pod::Pod;
pub use shedding::ServingLabel;
pub use targets::{usable_address, usable_addresses};
