//! The I/O that feeds the decision: where do a Service's new connections go?
//!
//! - `probe`, `headers`: dial a Service's health URL, and read which Pod answered.
//! - `endpoints/`: watch the EndpointSlices for this Pod's withdrawal, and list the nodes.
//! - `marker/`: publish an endpoint after the withdrawals, which proves them to a node.
//! - `witness`: ask a node's witness whether it has seen that marker.
//! - `replacement`: before any drain, find a proxy that can take a cordoned node's traffic.

mod endpoints;
mod headers;
mod marker;
mod probe;
pub mod replacement;
mod witness;

pub use endpoints::EndpointWatch;
pub use headers::{DRAINING, POD_IPV4, POD_IPV6};
pub use marker::MarkerPorts;
pub use probe::Prober;
pub use witness::ask_for_marker;
