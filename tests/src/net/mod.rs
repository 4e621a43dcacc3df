//! Namespaces, and the wiring between them.

mod balancer;
mod host;
mod inspect;
mod netns;
mod node;
mod sockets;

pub use balancer::{Balancer, Scope};
pub use host::Host;
pub use netns::Netns;
pub use node::Wiring;
pub(crate) use node::{Node, Role};
pub(crate) use sockets::{anywhere, be_patient, dial};
