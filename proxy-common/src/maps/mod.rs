//! The maps beside the flow table. Each is written by the gateway or by eBPF, never by both.

mod control;
mod counters;
mod service;
mod settings;

pub use control::Request;
pub use counters::{Counters, Globals, Traffic};
pub use service::*;
pub use settings::*;
