//! The `outfall` program. A module imports only from the layers below its own:
//!
//! ```text
//! cli
//! api_proxy  proxy  wait  witness
//! drainer  health  operator
//! datapath  k8s  evidence
//! drain  config  net
//! model
//! ```

pub mod api_proxy;
pub mod cli;
pub mod config;
pub mod datapath;
pub mod drain;
pub mod health;
pub mod k8s;
pub mod model;
pub mod net;
pub mod operator;
pub mod proxy;
pub mod wait;
pub mod witness;
