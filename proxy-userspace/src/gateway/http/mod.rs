//! The gateway's HTTP server.
//!
//! Any workload can reach it, and kubelet must always get through. So `seats` bounds the
//! connections, the checks are answered from memory, and all that reads the data plane waits in a
//! `lane` and runs on another thread.

mod answer;
mod health;
mod lane;
mod listener;
mod routes;
mod seats;
mod server;

pub use listener::bind;
pub use routes::Routes;
pub use server::serve;
