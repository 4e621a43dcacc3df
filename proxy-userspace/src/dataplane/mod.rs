//! The eBPF programs and their maps, seen from userspace.

mod plan;

pub use plan::{Options, Plan, PlannedService};
