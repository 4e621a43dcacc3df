//! The gateway's HTTP routes.
//!
//! Any workload can reach them, and kubelet must always get through. So the checks are answered
//! from memory, and all that reads the data plane waits in a `lane` and runs on another thread.

mod checks;
mod lane;
mod routes;
mod status_key;

pub use checks::Checks;
pub use routes::Routes;

pub use crate::net::server::{bind, serve};
