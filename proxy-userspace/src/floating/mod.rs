//! Floating addresses: one member of a group owns them, and a standby has a copy of their flows.
//!
//! Read in this order:
//!
//! 1. `election/`: who owns them, and how they move. It is a state machine with no I/O.
//! 2. `driver`: the thread that feeds it `heartbeat`s, and writes its lease into the kernel.
//! 3. `replication/`: the streams of flows between members.
//! 4. `tasks`: what else the election asks for. It has `announce/` draw the traffic here,
//!    `occupancy` ping the addresses, `tunnel` look after wrapped flows, and the datapath probe
//!    flows that may have closed.
//!
//! The rest of the proxy sees only a [`Member`]. What eBPF does is in `proxy_common::floating`.

mod announce;
mod driver;
mod election;
mod heartbeat;
mod keys;
mod lease;
mod member;
mod occupancy;
mod replication;
mod shared;
mod tasks;
mod tunnel;
mod version;

pub use election::Priority;
pub use keys::{KeyError, Keys};
pub use member::{Member, MoveError, Settings};
