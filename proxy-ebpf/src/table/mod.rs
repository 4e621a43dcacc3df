//! No operation takes a lock: see `proxy_common::flow::State`.

pub mod health;
pub mod index;
pub mod lifecycle;
pub mod log;
pub mod port_bitmap;
pub mod slots;
