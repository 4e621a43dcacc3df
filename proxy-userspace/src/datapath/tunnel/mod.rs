//! The gateway's part in the tunnel from Pods: see `proxy_common::tunnel`.
//!
//! - `map`: the addresses, keys and clock by which the programs check a seal
//! - `policies`: a policy's frontend and rules
//! - `wrap`: the wrapped packets that the gateway sends itself
//! - `owner`: keepalives, and the end of the flows of Pods that are gone
//! - `refusals`: the Pods that were turned down

mod map;
mod owner;
mod policies;
mod refusals;
pub mod wrap;

pub use map::TunnelMap;
pub use policies::Entries;
pub use refusals::recent as recent_refusals;
