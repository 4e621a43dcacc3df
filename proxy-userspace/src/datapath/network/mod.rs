//! The namespace's links, addresses, routes and neighbours, through rtnetlink.

mod changes;
mod decode;
mod gro;
mod links;
mod neighbours;
mod netlink;
mod netns;
mod port_rules;
mod routes;
pub mod xfrm;

pub use changes::{Change, Changes};
pub use gro::GroSocket;
pub use links::{Link, LinkAddress, assigned_addresses};
pub use neighbours::Neighbours;
pub use netlink::{Netlink, family, frames};
pub use netns::new_netns;
pub use routes::{Destination, NextHop, NoRoute, Route};
