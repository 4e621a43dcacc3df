//! The gateway's HTTP routes.
//!
//! Any workload can reach them, and kubelet must always get through. So the checks are answered
//! from memory, and all that reads the data plane waits for a `limit` and runs on another thread.

mod checks;
mod limit;
mod routes;
mod status_key;

pub use checks::Checks;
pub use routes::Routes;

pub use crate::net::server::{bind, serve};
