//! Finds the link and the neighbour that a packet leaves by: see `proxy_common::next_hop`.

use core::hint::cold_path;

use aya_ebpf::maps::lpm_trie;
use proxy_common::{
    address::{Family, Protocol},
    flow::{Direction, Handle, Slot, Tuple},
    ipsec::Verdict,
    maps::{LOOPBACK, Settings},
    next_hop::{CachedHop, Hop, HopId, MAX_MULTIPATH, NetworkKey, Route, RouteKey},
    reason::{Reason, Step},
    time::Tick,
    tunnel::{self, Header, Peer},
};

use super::ipsec;
use crate::{
    kernel::{self, Skb},
    maps::{self, CLIENT_ROUTES, FLOWS, HOPS, LINKS, Lookup, NETWORKS, ROUTE_MISSES},
    packet::{Packet, parse, wrapper::Wrapper},
    table::slots,
};

/// The answer, and the keys of the search for it.
#[repr(C)]
pub struct NextHop {
    pub hop: Hop,
    /// Non-zero if the packet goes into the tunnel. `hop` then has the MTU that is left inside.
    pub is_wrapped: u32,
    pub wrapped_flow: Handle,
    pub wrapper: Wrapper,
    /// The wrapped packets that come from the peer, as IPsec policies see them.
    outer: Tuple,
    route: RouteKey,
    network: lpm_trie::Key<NetworkKey>,
    verdict: Verdict,
}

/// Notes the interface that the client's packets come by. Replies to a client on the node itself
/// must go back through it.
#[inline(always)]
pub fn follow_client(skb: Skb, slot: &mut Slot, handle: &Handle) -> Step {
    let (interface, local) = (skb.interface(), &mut slot.local);
    // One test for both, since a processor cannot foresee the direction.
    let is_from_client = handle.direction.opposite().index();
    if kernel::opaque(is_from_client * (interface ^ local.client_interface) as usize) == 0 {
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
        self.is_wrapped = 0;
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

    /// After [`Self::find`], for a packet to the client of a wrapped flow.
    #[inline(never)]
    pub fn wrap(&mut self, slot: &Slot, handle: &Handle) -> Step {
        let flow = &slot.flow;
        self.wrapped_flow = *handle;
        self.hop.mtu = flow.inner_mtu(self.hop.mtu);
        self.address_wrapper(&flow.peer, flow.original().family, flow.pod_mtu());
        slots::state_of(flow, handle).map(drop)
    }

    /// For another packet to the client of `wrapped_flow`.
    #[inline(always)]
    pub fn find_again(&mut self, now: Tick) -> Step {
        let handle = self.wrapped_flow;
        let (Some(slot), Some(settings)) = (FLOWS.lookup(handle.slot), maps::settings()) else {
            return Err(Reason::Kernel);
        };
        self.find(slot, &handle, settings, now);
        self.wrap(slot, &handle)
    }

    #[inline(never)]
    fn address_wrapper(&mut self, peer: &Peer, family: Family, pod_mtu: u16) {
        let Some(tunnel) = maps::tunnel() else {
            self.hop.interface = 0;
            return;
        };
        let from = (&tunnel.addresses[family.index()], tunnel::PORT);
        (self.wrapper).address(family, from, (&peer.address, peer.port));
        *self.wrapper.header() = Header::reply(family, peer, pod_mtu);
        self.is_wrapped = 1;
    }

    /// The tuple on the wire of a client's packets. `peer` matters if they come wrapped.
    #[inline(never)]
    fn set_outer(&mut self, tuple: &Tuple, peer: &Peer) {
        self.outer = *tuple;
        if let Some(tunnel) = maps::tunnel().filter(|_| tuple.zone != 0) {
            let outer = &mut self.outer;
            (outer.source, outer.source_port) = (peer.address, peer.port);
            outer.destination = tunnel.addresses[tuple.family.index()];
            (outer.destination_port, outer.protocol) = (tunnel::PORT, Protocol::UDP);
        }
    }

    /// Gives a new flow both of its hops, if they are cached and no IPsec policy is in force. Its
    /// first packet looks up any others.
    #[inline(never)]
    pub fn prime(&mut self, skb: Skb, packet: &Packet, slot: &mut Slot, handle: &Handle) {
        let Some(settings) = maps::settings() else {
            return;
        };
        let generation = kernel::load(&settings.routing.generation);
        let Some(tunnel) = maps::tunnel() else { return };
        self.route = slot.client_route(tunnel);
        let routes = (
            CLIENT_ROUTES.lookup(&self.route),
            maps::backend(slot.local.backend).filter(|backend| !backend.is_open()),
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
        (self.hop.interface, self.is_wrapped) = (0, 0);
        self.set_outer(&packet.tuple, &packet.peer);
        if handle.direction == Direction::REPLY {
            if let Some(slot) = FLOWS.lookup(handle.slot) {
                self.look_up(slot, handle, Direction::ORIGINAL);
            }
        } else if interface == LOOPBACK || !ipsec::covers(&self.outer, &mut self.verdict) {
            self.route = RouteKey::back_to(&self.outer, interface);
            if let Some(route) = self.cached_route(interface) {
                self.copy(route.hops[0]);
            }
        }
        if packet.is(Packet::UNWRAPPED) {
            self.address_wrapper(&packet.peer, packet.tuple.family, packet.tuple.zone);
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
        self.set_outer(slot.flow.original(), &slot.flow.peer);
        if settings.routing.policies != 0
            && ipsec::covers_flow(slot, &self.outer, &mut self.verdict)
        {
            self.hop.kind = Hop::PROTECTED;
            return;
        }
        let Some(backend) = maps::backend(slot.local.backend) else {
            return;
        };
        let route = if direction == Direction::ORIGINAL && !backend.is_open() {
            Some(&backend.route)
        } else {
            self.route = match direction {
                Direction::ORIGINAL => slot.target_route(),
                _ => RouteKey::back_to(&self.outer, slot.local.client_interface),
            };
            self.cached_route(slot.local.client_interface)
        };
        let Some(route) = route else { return };
        let id = choose(route, slot);
        self.copy(id);
        slot.local.next_hop[direction.index()] = CachedHop::new(id, generation);
        forget_if_reused(slot, handle);
    }

    /// The cache's answer for `route`. On a miss, `hop` is left with a fallback.
    #[inline(always)]
    fn cached_route(&mut self, client_interface: u32) -> Option<&'static Route> {
        let route = CLIENT_ROUTES.lookup(&self.route);
        if route.is_none() {
            self.miss(client_interface);
        }
        Some(route?)
    }

    /// Asks the gateway. Meanwhile the kernel routes the packet, but must be told the link: that of
    /// the peer's network, or else the one that the client came by.
    #[inline(never)]
    fn miss(&mut self, client_interface: u32) {
        let _ = ROUTE_MISSES.output::<RouteKey>(&self.route, 0);
        let Some(arrival) = LINKS.lookup(&client_interface) else {
            return;
        };
        let (local, peer) = (self.route.local, self.route.peer);
        self.network = lpm_trie::Key::new(NetworkKey::BITS, NetworkKey { local, peer });
        let is_way_back = arrival.is_way_back != 0 && self.route.interface != 0;
        let routed = (!is_way_back).then(|| NETWORKS.get(&self.network));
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
    if slots::state_of(&slot.flow, handle).is_err() {
        slot.local.next_hop = Default::default();
    }
}
