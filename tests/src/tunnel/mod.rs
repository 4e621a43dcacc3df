//! Pods whose flows an agent wraps for a floating group.
//!
//! ```text
//! pod ── node ──┐                      ┌── member 0
//!               ├── router ── bridge ──┤
//!      target ──┘                      └── member 1
//! ```
//!
//! Start from [`Rig`]. Its [`Agent`] is `outfall capture`, which takes its plans from the test.

mod agent;
mod rig;

pub use agent::{Agent, Plan, entry};
pub use rig::Rig;

/// Where a floating address takes wrapped packets.
pub const TUNNEL_PORT: u16 = 9008;
/// Matches a wrapped packet that is only a primer, in nftables.
pub const IS_PRIMER: &str = "@th,96,8 & 16 != 0";
