//! The flow table is an array of slots, with an [index](crate::index) that leads to them.

use bytemuck::{Pod, Zeroable};

use super::{Direction, Flow, State};
use crate::{
    health::BackendPort,
    maps::BackendId,
    next_hop::{CachedHop, RouteKey},
    quota::PortBitmap,
    tunnel::Tunnel,
};

/// An entry of `FLOWS`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Slot {
    pub flow: Flow,
    pub local: Local,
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
    pub notes: Notes,
}

/// Two flags, and below them the SNAT port's bit in a [`PortBitmap`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Notes(u16);

impl Notes {
    /// The Service had other backends, so this one's health is worth noting.
    pub const BALANCED: u16 = 1 << 15;
    /// It is a floating flow that the owner's table has yet to confirm.
    pub const DOUBTED: u16 = 1 << 14;
    const GROUP: u16 = PortBitmap::GROUPS as u16 - 1;

    #[inline(always)]
    pub const fn has(self, flag: u16) -> bool {
        self.0 & flag != 0
    }

    #[inline(always)]
    pub const fn set(&mut self, flag: u16, is_on: bool) {
        self.0 = self.0 & !flag | (is_on as u16 * flag);
    }

    #[inline(always)]
    pub const fn port_group(self) -> u16 {
        self.0 & Self::GROUP
    }

    #[inline(always)]
    pub const fn set_port_group(&mut self, group: u16) {
        self.0 = self.0 & !Self::GROUP | group & Self::GROUP;
    }
}

impl Slot {
    #[inline(always)]
    pub const fn backend_port(&self) -> BackendPort {
        let reply = self.flow.reply();
        BackendPort::new(self.local.backend, reply.source_port, reply.protocol)
    }

    /// The key of the route to the client. That of a wrapped flow leads to its peer, from the
    /// address of `tunnel`.
    #[inline(always)]
    pub const fn client_route(&self, tunnel: &Tunnel) -> RouteKey {
        let original = self.flow.original();
        let mut key = RouteKey::back_to(original, self.local.client_interface);
        if self.flow.is_wrapped() {
            key.peer = self.flow.peer.address;
            key.local = tunnel.addresses[original.family.index()];
        }
        key
    }

    /// The key of the route to the target, for a flow whose backend
    /// [is open](crate::maps::Backend::is_open). It has no interface.
    #[inline(always)]
    pub const fn target_route(&self) -> RouteKey {
        RouteKey::back_to(self.flow.reply(), 0)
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

const _: () = assert!(size_of::<Slot>() == 3 * 64);
