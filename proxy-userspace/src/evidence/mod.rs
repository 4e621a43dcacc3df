//! Finds out where a Service's new connections go.

mod headers;
mod probe;
mod witness;

pub use headers::{DRAINING, POD_IPV4, POD_IPV6};
pub use probe::Prober;
pub use witness::ask_for_marker;
