//! The flow table is an array of slots, with an [index](crate::index) that leads to them.

use bytemuck::{Pod, Zeroable};

use super::{Direction, Flow, State};
use crate::{
    health::BackendPort,
    maps::BackendId,
    next_hop::{CachedHop, RouteKey},
};

/// An entry of `FLOWS`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Slot {
    pub flow: Flow,
    pub local: Local,
    /// Fills the third cache line.
    pub zero: [u32; 4],
}

/// What holds for a flow on this node only.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Local {
    /// Where the client's packets arrive.
    pub client_interface: u32,
    /// By direction.
    pub next_hop: [CachedHop; 2],
    /// It has the route to the target.
    pub backend: BackendId,
    /// The SNAT port's bit in a [`crate::quota::PortBitmap`].
    pub port_group: u16,
    /// Non-zero if the Service had other backends, so that this one's health is worth noting.
    pub is_balanced: u32,
    /// Non-zero for a floating flow that the owner's table has yet to confirm.
    pub is_doubted: u32,
}

impl Slot {
    #[inline(always)]
    pub const fn backend_port(&self) -> BackendPort {
        let reply = self.flow.reply();
        BackendPort::new(self.local.backend, reply.source_port, reply.protocol)
    }

    #[inline(always)]
    pub const fn client_route(&self) -> RouteKey {
        RouteKey::back_to(self.flow.original(), self.local.client_interface)
    }
}

/// What a tuple leads to: one direction of the flow that a slot held in one generation.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Handle {
    pub slot: u32,
    pub generation: u16,
    pub direction: Direction,
}

impl Handle {
    /// Of the client's side of the flow that was seen in slot `number` in this state.
    #[inline(always)]
    pub const fn of(number: u32, state: State) -> Self {
        Self {
            slot: number,
            generation: state.generation(),
            direction: Direction::ORIGINAL,
        }
    }

    #[inline(always)]
    #[must_use]
    pub const fn in_direction(self, direction: Direction) -> Self {
        Self { direction, ..self }
    }
}

const _: () = assert!(size_of::<Slot>().is_multiple_of(64));
