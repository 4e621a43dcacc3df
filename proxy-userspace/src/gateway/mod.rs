//! The userspace controller of one proxy.
//!
//! `lifecycle` starts and ends it. In between, the `reconciler` follows the config and its
//! `targets`, `http` answers with `checks`, `views` and `metrics`, and the `drainer` drains.

mod checks;
pub mod drainer;
mod http;
mod last_words;
mod lifecycle;
mod memory;
mod metrics;
mod pod;
mod reconciler;
mod signals;
mod state;
mod targets;
mod views;

pub use lifecycle::{Error, Options, run};
pub use pod::Pod;
pub use targets::usable_addresses;
