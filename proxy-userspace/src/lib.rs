//! The `outfall` program. ARCHITECTURE.md has its modules in layers, and a test holds the imports to them.

pub mod agent;
pub mod api_proxy;
pub mod cli;
pub mod config;
pub mod datapath;
pub mod drain;
pub mod explain;
pub mod floating;
pub mod health;
pub mod k8s;
pub mod model;
pub mod net;
pub mod operator;
pub mod proxy;
pub mod wait;
pub mod witness;
