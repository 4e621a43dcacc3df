//! Scenarios in the namespace lab. They need root.
//!
//! Long runs and controls are named `full_...` and ignored; `cargo xtask test --full` runs them.

mod api_proxy;
mod harness;
mod benchmark;
mod blocked_logs;
mod clsact;
mod counting;
mod crashes;
mod differential;
mod family_drains;
mod flow_log;
mod foreign;
mod forwarding;
mod proxy;
mod host_connections;
mod host_network;
mod start_and_cleanup;
mod index;
mod limits;
mod listed_witnesses;
mod markers;
mod names;
mod networks;
mod overload;
mod own_traffic;
mod packets;
mod paths;
mod port_reuse;
mod rolling;
mod service_proxies;
mod seqadj;
mod sidecar;
mod soak;
mod socket_lb;
mod source_address;
mod succession;
mod waiting;
mod witness;
