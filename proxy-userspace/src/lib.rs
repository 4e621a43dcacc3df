//! The `outfall` program. A module imports only from the layers below its own:
//!
//! ```text
//! cli
//! api_proxy  gateway  wait  witness
//! drainer  health  operator
//! dataplane  cluster  evidence
//! drain  config  net
//! model
//! ```

pub mod api_proxy;
pub mod cli;
pub mod cluster;
pub mod config;
pub mod dataplane;
pub mod drain;
pub mod drainer;
pub mod evidence;
pub mod gateway;
pub mod health;
pub mod model;
pub mod net;
pub mod operator;
pub mod wait;
pub mod witness;
