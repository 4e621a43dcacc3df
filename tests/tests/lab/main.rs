//! Scenarios in the namespace lab. They need root.
//!
//! Long runs and controls are named `full_...` and ignored; `cargo xtask test --full` runs them.
//! It runs those with `serial_` in their names one at a time, with no other scenario beside them.

mod api_proxy;
mod benchmark;
mod blocked_logs;
mod clsact;
mod counting;
mod crashes;
mod differential;
mod family_drains;
mod floating;
mod flow_log;
mod foreign;
mod forwarding;
mod harness;
mod host_connections;
mod host_network;
mod hot_restart;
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
mod proxy;
mod rolling;
mod seqadj;
mod service_proxies;
mod sidecar;
mod soak;
mod socket_lb;
mod source_address;
mod start_and_cleanup;
mod tunnel;
mod waiting;
mod witness;
