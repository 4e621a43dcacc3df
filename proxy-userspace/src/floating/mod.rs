//! Floating addresses, which move among the members together with their flows.

pub mod announce;
pub mod keys;
pub mod occupancy;
