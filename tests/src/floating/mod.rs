//! Proxies that share floating addresses, and traffic that shows what a move costs.
//!
//! ```text
//! client ──┐                      ┌── member 0
//!          ├── router ── bridge ──┼── member 1
//! target ──┘                      └── ...
//! ```
//!
//! Start from [`Group`]. A [`Crowd`] loads it, and its [`Census`] tells each connection's fate.
//! A [`Trial`] takes the addresses from one owner after another.

mod census;
mod connection;
mod crowd;
mod echo;
mod group;
mod segment;
mod trial;

pub use census::{Census, End, Fate, Kind};
pub use crowd::{Crowd, RunningCrowd};
pub use echo::EchoServer;
pub use group::{Group, HEARTBEAT_PORT, KEY, LISTEN_PORT_TO_IPV6, Roles};
pub use segment::{BRIDGE, FLOATING, GATEWAYS, OFF_SEGMENT};
pub use trial::{Fault, Trial, Verdict};
