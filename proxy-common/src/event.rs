//! A record of the flow log.

use bytemuck::{Pod, Zeroable};

use crate::flow::Flow;

/// A flow that has just opened if its state is live, and else one that has just closed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Event {
    /// By the monotonic clock.
    pub nanos: u64,
    pub flow: Flow,
}
