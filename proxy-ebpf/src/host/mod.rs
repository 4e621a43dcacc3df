//! Keeps flows and host connections off each other's tuples: see `proxy_common::host`.
//!
//! Each side inserts its tuple in its own map and then looks in the other's, so of two that want
//! one tuple at the same instant at least one steps back.
//!
//! `neighbours` and `local_clients` do for a floating address what the stack does for its own.

pub mod connections;
pub mod egress;
pub mod filter;
pub mod ingress;
pub mod local_clients;
pub mod marks;
pub mod neighbours;
mod port_field;
pub mod remap;
