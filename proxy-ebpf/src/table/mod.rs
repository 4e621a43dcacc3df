//! No operation takes a lock: see `proxy_common::flow::State`.

pub mod changes;
pub mod health;
pub mod import;
pub mod index;
pub mod lease;
pub mod lifecycle;
pub mod log;
pub mod port_bitmap;
pub mod slots;
