//! Scenarios in the cluster lab. They need root, and the image and chart from `cargo xtask dist`.
//!
//! Long runs and controls are named `full_...` and ignored; `cargo xtask test --full` runs them.
//! It runs those with `serial_` in their names one at a time, with no other scenario beside them.

mod api_proxy;
mod awareness;
mod chart;
mod harness;
mod host_network;
mod hot_restart;
mod manual;
mod monitoring;
mod operator;
mod policies;
mod release;
mod rolling;
mod sidecars;
mod waiting;
mod witnesses;
