//! Scenarios in the namespace lab. They need root.
//!
//! Long runs and controls are named `full_...` and ignored; `cargo xtask test --full` runs them.

mod api_proxy;
mod apparatus;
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
mod gateway;
mod guests;
mod host_network;
mod housekeeping;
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
mod shifted;
mod sidecar;
mod soak;
mod socket_lb;
mod source_address;
mod succession;
mod waiting;
mod witness;
