//! The namespace lab that the demo, the tests and the benchmarks share.
//!
//! ```text
//! clients ──┐                        ┌── proxies (one eth0, no forwarding, no netfilter)
//!           ├── node: router and ────┤
//! targets ──┘   ClusterIP stand-in   └── ...
//! ```
//!
//! Each host is a network namespace on a veth pair to the node, and the node has no way out.
//! The namespaces have no names, so labs run side by side and vanish with the process.
//! Start from [`Lab`]. Whatever keeps a lab from working panics with its cause.
//!
//! The lab with real Kubernetes is in [`cluster`].

pub mod api;
pub mod bench;
pub mod cluster;
pub mod config;
pub mod dns;
pub mod floating;
pub mod http;
mod lab;
pub mod net;
pub mod process;
pub mod proxy;
pub mod raw;
pub mod roll;
pub mod soak;
pub mod traffic;
pub mod tunnel;
mod wait;

pub use config::{Config, Service};
pub use lab::{HTTP_PORT, LISTEN_PORT, Lab, TARGET_PORT};
pub use net::{Balancer, Host, Netns, Scope, Wiring};
pub use nix::sys::signal::Signal;
pub use process::{Finished, Process};
pub use proxy::{Launch, Proxy};
pub use traffic::{Behaviour, Conversation, Listener, Load, Server, Stats};
pub use wait::{
    PATIENCE, eventually, eventually_eq, eventually_some, stretched, throughout, when_free, within,
};
