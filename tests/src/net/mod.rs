//! Namespaces, and the wiring between them.

mod balancer;
mod filters;
mod host;
mod inspect;
mod link;
mod netns;
mod node;
mod sockets;
mod tunnel;

pub use balancer::{Balancer, Scope};
pub use filters::PacketCounter;
pub use host::Host;
pub use link::Link;
pub use netns::Netns;
pub use node::Wiring;
pub(crate) use node::{Node, Role};
pub(crate) use sockets::{anywhere, be_patient, dial};
pub use tunnel::Tunnel;
