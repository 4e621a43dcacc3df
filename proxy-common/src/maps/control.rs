//! Requests from the gateway to the `control` program, which it runs by hand. Flows change only
//! inside eBPF, by the same atomic steps whoever asks.

use bytemuck::{Pod, Zeroable};

use crate::{flow::Tuple, time::Tick};

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Request {
    /// The kernel takes the input for an Ethernet frame, and reads a header here.
    pub frame: [u32; 4],
    pub operation: u32,
    pub slot: u32,
    pub count: u32,
    pub generation: u32,
    pub last_payload: Tick,
    pub zero: u32,
    pub tuple: Tuple,
}

impl Request {
    /// Expires what is due among `count` slots from `slot` on.
    pub const GC: u32 = 1;
    /// Ends the flow of that `slot` and `generation`. The answer is 1 if this request ended it.
    pub const CUT: u32 = 2;
    /// As [`Self::CUT`], unless the flow has carried payload since `last_payload`.
    pub const CUT_IF_IDLE: u32 = 3;
    /// Changes nothing. The answer is 1 if `tuple` is in the index.
    pub const FIND: u32 = 4;
    /// Takes the RST that is held under `tuple` to its flow. If that ends the flow, the answer is one
    /// more than its slot.
    pub const APPLY_RESET: u32 = 5;
    /// Takes in the `count` flows of `IMPORTS` from `slot` on. The answer is the first that failed, or
    /// else the end.
    pub const IMPORT: u32 = 6;
    /// As [`Self::IMPORT`], for the owner's flows, which displace any that have their tuples.
    pub const IMPORT_OVERRIDING: u32 = 7;
    /// Doubts each floating flow among `count` slots from `slot` on, until it is next imported.
    pub const DOUBT: u32 = 8;
    /// Forgets those that are still doubted.
    pub const FORGET_DOUBTED: u32 = 9;
    /// Adds the destination port of `tuple` to the [filter](crate::host::Filter).
    pub const FILTER_PORT: u32 = 10;
    /// Adds its two addresses.
    pub const FILTER_PAIR: u32 = 11;
}
