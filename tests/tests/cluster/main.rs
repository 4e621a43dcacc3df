//! Scenarios in the cluster lab. They need root, and the image and chart from `cargo xtask dist`.
//!
//! Long runs and controls are named `full_...` and ignored; `cargo xtask test --full` runs them.

mod api_proxy;
mod harness;
mod awareness;
mod chart;
mod host_network;
mod monitoring;
mod operator;
mod release;
mod rolling;
mod sidecars;
mod hot_restart;
mod waiting;
mod witnesses;
