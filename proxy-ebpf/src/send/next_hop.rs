//! Finds the link and the neighbour that a packet leaves by: see `proxy_common::next_hop`.

use core::hint::cold_path;

use aya_ebpf::maps::lpm_trie;
use proxy_common::{
    flow::{Direction, Handle, Slot},
    ipsec::Verdict,
    maps::{LOOPBACK, Settings},
    next_hop::{CachedHop, Hop, HopId, MAX_MULTIPATH, NetworkKey, Route, RouteKey},
    reason::{Reason, Step},
    time::Tick,
};

use super::ipsec;
use crate::{
    kernel::{self, Skb},
    maps::{self, CLIENT_ROUTES, FLOWS, HOPS, LINKS, Lookup, NETWORKS, ROUTE_MISSES},
    packet::{Packet, parse},
};

/// The answer, and the keys of the search for it.
#[repr(C)]
pub struct NextHop {
    pub hop: Hop,
    route: RouteKey,
    network: lpm_trie::Key<NetworkKey>,
    verdict: Verdict,
}

/// Notes the interface that the client's packets come by. Replies to a client on the node itself
/// must go back through it.
#[inline(always)]
pub fn follow_client(skb: Skb, slot: &mut Slot, handle: &Handle) -> Step {
    let (interface, local) = (skb.interface(), &mut slot.local);
    if handle.direction != Direction::ORIGINAL || interface == local.client_interface {
        return Ok(());
    }
    cold_path();
    if interface == LOOPBACK
        || local.client_interface == LOOPBACK
        || slot.flow.state.generation() != handle.generation
    {
        return Err(Reason::NotOurs);
    }
    local.client_interface = interface;
    local.next_hop[Direction::REPLY.index()] = CachedHop::default();
    Ok(())
}

impl NextHop {
    /// For a packet of a flow.
    #[inline(always)]
    pub fn find(&mut self, slot: &mut Slot, handle: &Handle, settings: &Settings, now: Tick) {
        let cached = kernel::load(&slot.local.next_hop[handle.direction.index()]);
        if cached.is_of(settings.routing.generation) {
            self.copy(cached.id());
            if settings.has_lease(now) {
                return;
            }
        } else {
            cold_path();
            self.look_up(slot, handle, handle.direction);
        }
        self.leave_neighbour_to_kernel();
    }

    /// Gives a new flow both of its hops, if they are cached and no IPsec policy is in force. Its
    /// first packet looks up any others.
    #[inline(never)]
    pub fn prime(&mut self, skb: Skb, packet: &Packet, slot: &mut Slot, handle: &Handle) {
        let Some(settings) = maps::settings() else {
            return;
        };
        let generation = kernel::load(&settings.routing.generation);
        self.route = slot.client_route(&Default::default());
        let routes = (
            CLIENT_ROUTES.lookup(&self.route),
            maps::backend(slot.local.backend),
        );
        let ((Some(back), Some(backend)), 0) = (routes, settings.routing.policies) else {
            return self.look_up(slot, handle, Direction::REPLY);
        };
        let (onward, back) = (choose(&backend.route, slot), choose(back, slot));
        // The client's address may have passed to another machine an instant ago, which the kernel
        // learns before the cache does. Then the first reply goes by the kernel's neighbour table.
        let is_doubtful =
            |hop: &Hop| hop.kind == Hop::CACHED && !parse::is_from(skb, packet, &hop.macs);
        let is_doubtful = HOPS.get(back.0.into()).is_some_and(is_doubtful);
        let back = CachedHop::new(back, if is_doubtful { 0 } else { generation });
        slot.local.next_hop = [CachedHop::new(onward, generation), back];
        forget_if_reused(slot, handle);
    }

    /// For an answer to the packet in hand. `handle` matters only if the packet is a flow's reply.
    #[inline(never)]
    pub fn find_sender(&mut self, skb: Skb, packet: &Packet, handle: &Handle) {
        let interface = skb.interface();
        self.hop.interface = 0;
        if handle.direction == Direction::REPLY {
            if let Some(slot) = FLOWS.lookup(handle.slot) {
                self.look_up(slot, handle, Direction::ORIGINAL);
            }
        } else if interface == LOOPBACK || !ipsec::covers(&packet.tuple, &mut self.verdict) {
            self.route = RouteKey::back_to(&packet.tuple, interface);
            if let Some(route) = self.client_route() {
                self.copy(route.hops[0]);
            }
        }
        let has_lease = maps::settings().is_some_and(|settings| settings.has_lease(packet.now));
        if !has_lease || !parse::is_from(skb, packet, &self.hop.macs) {
            self.leave_neighbour_to_kernel();
        }
    }

    /// Asks the cache, and has the flow remember the answer for this direction.
    #[inline(never)]
    fn look_up(&mut self, slot: &mut Slot, handle: &Handle, direction: Direction) {
        (self.hop.interface, self.hop.kind) = (0, Hop::BY_ROUTE);
        let Some(settings) = maps::settings() else {
            return;
        };
        // Read first, since the gateway raises it after it has written the answers.
        let generation = kernel::load(&settings.routing.generation);
        if settings.routing.policies != 0 && ipsec::covers_flow(slot, &mut self.verdict) {
            self.hop.kind = Hop::PROTECTED;
            return;
        }
        let route = if direction == Direction::ORIGINAL {
            maps::backend(slot.local.backend).map(|backend| &backend.route)
        } else {
            self.route = slot.client_route(&Default::default());
            self.client_route()
        };
        let Some(route) = route else { return };
        let id = choose(route, slot);
        self.copy(id);
        slot.local.next_hop[direction.index()] = CachedHop::new(id, generation);
        forget_if_reused(slot, handle);
    }

    /// The cache's answer for `route`. On a miss, `hop` is left with a fallback.
    #[inline(always)]
    fn client_route(&mut self) -> Option<&'static Route> {
        let route = CLIENT_ROUTES.lookup(&self.route);
        if route.is_none() {
            self.miss();
        }
        Some(route?)
    }

    /// Asks the gateway. Meanwhile the kernel routes the packet, but must be told the link: that of
    /// the client's network, or else the one that the client came by.
    #[inline(never)]
    fn miss(&mut self) {
        let _ = ROUTE_MISSES.output::<RouteKey>(&self.route, 0);
        let Some(arrival) = LINKS.lookup(&self.route.interface) else {
            return;
        };
        let (local, peer) = (self.route.local, self.route.peer);
        self.network = lpm_trie::Key::new(NetworkKey::BITS, NetworkKey { local, peer });
        let routed = (arrival.is_way_back == 0).then(|| NETWORKS.get(&self.network));
        self.hop = *routed.flatten().unwrap_or(arrival);
    }

    #[inline(always)]
    fn copy(&mut self, id: HopId) {
        match HOPS.get(id.0.into()) {
            Some(hop) => self.hop = *hop,
            None => self.hop.interface = 0,
        }
    }

    #[inline(always)]
    fn leave_neighbour_to_kernel(&mut self) {
        if self.hop.kind == Hop::CACHED {
            self.hop.kind = Hop::UNRESOLVED;
        }
    }
}

/// Picks among the hops of a multipath route, the same each time for one flow.
#[inline(always)]
fn choose(route: &Route, slot: &Slot) -> HopId {
    let (original, reply) = (slot.flow.original(), slot.flow.reply());
    let place = route.place(original.source_port.0, reply.destination_port.0);
    route.hops[kernel::opaque(place) % MAX_MULTIPATH]
}

/// The slot may have passed to another flow meanwhile, which must not keep this one's hops.
#[inline(always)]
fn forget_if_reused(slot: &mut Slot, handle: &Handle) {
    kernel::barrier();
    if kernel::load(&slot.flow.state).generation() != handle.generation {
        slot.local.next_hop = Default::default();
    }
}
