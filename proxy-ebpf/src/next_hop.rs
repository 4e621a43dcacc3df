//! Finds where a packet goes next: see `proxy_common::next_hop`.

use aya_ebpf::maps::lpm_trie;
use proxy_common::{
    address::Address,
    flow::{Flow, Key, Side},
    ipsec::Verdict,
    next_hop::{CachedHop, Hop, HopId, MAX_MULTIPATH, NetworkKey, Route, RouteKey},
    tables::{LOOPBACK, Settings},
};

use crate::{
    kernel::{self, Round, Skb},
    maps,
    work::Work,
};

/// A search for a hop.
#[repr(C)]
pub struct Lookup {
    route: RouteKey,
    network: lpm_trie::Key<NetworkKey>,
    /// The tuple that the IPsec policies are asked about.
    key: Key,
    local: Address,
    verdict: Verdict,
}

/// The hop that the flow remembers for packets to this side, unless some answer has changed since.
#[inline(always)]
pub fn cached(flow: &Flow, to: Side, settings: &Settings) -> Option<&'static Hop> {
    let cached = kernel::load(&flow.next_hop[to.index()]);
    (cached.is_of(settings.routing.generation)).then(|| maps::hop(cached.id()))?
}

/// Leaves in `work` the hop for a packet of the flow to this side.
#[inline(always)]
pub fn towards(flow: &mut Flow, to: Side, settings: &Settings, work: &mut Work) {
    let mut is_trusted = settings.vouches(work.now);
    if let Some(hop) = cached(flow, to, settings) {
        work.hop = *hop;
    } else {
        look_up(flow, to, settings, work);
        is_trusted = false;
    }
    if work.hop.kind == Hop::CACHED && !is_trusted {
        work.hop.kind = Hop::UNRESOLVED;
    }
}

/// Gives a new flow both of its hops, if they are cached and no IPsec policy is in force. Its
/// first packet looks up any others.
#[inline(always)]
pub fn prime(flow: &mut Flow, settings: &Settings, work: &mut Work) {
    let generation = kernel::load(&settings.routing.generation);
    work.lookup.route = flow.client_route();
    let routes = (
        maps::client_route(&work.lookup.route),
        maps::path(flow.path),
    );
    let ((Some(back), Some(path)), 0) = (routes, settings.routing.policies) else {
        return look_up(flow, Side::CLIENT, settings, work);
    };
    let (to_client, to_target) = (choose(back, flow), choose(&path.route, flow));
    flow.next_hop = [to_client, to_target].map(|id| CachedHop::new(id, generation));
    // The address may have passed to another machine an instant ago, which the kernel learns
    // before the cache does. So the first reply goes by the kernel's own neighbour table.
    let is_doubtful = |hop: &Hop| hop.kind == Hop::CACHED && !hop.macs.answers(&work.packet.macs);
    if maps::hop(to_client).is_some_and(is_doubtful) {
        flow.next_hop[Side::CLIENT.index()] = CachedHop::new(to_client, 0);
    }
}

#[inline(always)]
fn choose(route: &Route, flow: &Flow) -> HopId {
    let place = route.place(flow.client_port.0, flow.source_port.0);
    route.hops[kernel::opaque(place) % MAX_MULTIPATH]
}

/// The MTU towards one side, as last looked up. Zero if there is no route.
#[inline(always)]
pub fn mtu(flow: &Flow, to: Side, work: &mut Work) -> u32 {
    let id = flow.next_hop[to.index()].id();
    if to == Side::CLIENT && id == HopId::NONE {
        return work.recent.mtu(flow.client_interface);
    }
    maps::hop(id).map_or(0, |hop| hop.mtu)
}

/// Leaves in `work` the hop for an answer to the packet in hand.
#[inline(never)]
pub fn to_sender(skb: Skb, settings: &Settings, work: &mut Work) {
    if work.has_flow != 0
        && work.handle.side == Side::TARGET
        && let Some(flow) = maps::flow(work.handle.slot)
    {
        look_up(flow, Side::TARGET, settings, work);
    } else {
        to_client(skb, settings, work);
    }
    let is_trusted = settings.vouches(work.now) && work.hop.macs.answers(&work.packet.macs);
    if work.hop.kind == Hop::CACHED && !is_trusted {
        work.hop.kind = Hop::UNRESOLVED;
    }
}

#[inline(always)]
fn to_client(skb: Skb, settings: &Settings, work: &mut Work) {
    let (packet, lookup) = (&work.packet, &mut work.lookup);
    (lookup.key, lookup.local) = (packet.key, packet.destination);
    if skb.interface() != LOOPBACK && is_protected(settings, lookup) {
        work.hop.interface = 0;
        return;
    }
    lookup.route = RouteKey {
        peer: packet.key.remote,
        local: packet.destination,
        interface: skb.interface(),
    };
    if let Some(route) = client_route(lookup, &mut work.hop) {
        copy(route.hops[0], &mut work.hop);
    }
}

#[inline(never)]
fn look_up(flow: &mut Flow, to: Side, settings: &Settings, work: &mut Work) {
    // Read first, since the gateway raises it after it has written the answers.
    let generation = kernel::load(&settings.routing.generation);
    if settings.routing.policies != 0 && is_flow_protected(flow, settings, &mut work.lookup) {
        (work.hop.interface, work.hop.kind) = (0, Hop::PROTECTED);
        return;
    }
    let route = if to == Side::TARGET {
        work.hop.interface = 0;
        maps::path(flow.path).map(|path| &path.route)
    } else {
        work.lookup.route = flow.client_route();
        client_route(&mut work.lookup, &mut work.hop)
    };
    let Some(route) = route else { return };
    let id = choose(route, flow);
    copy(id, &mut work.hop);
    let remembered = &mut flow.next_hop[to.index()];
    *remembered = CachedHop::new(id, generation);
    // The slot may have passed to another flow meanwhile, which must not keep this one's hop.
    if kernel::load(&flow.state).generation() != work.handle.generation {
        *remembered = CachedHop::default();
    }
}

#[inline(always)]
fn copy(id: HopId, hop: &mut Hop) {
    match maps::hop(id) {
        Some(found) => *hop = *found,
        None => hop.interface = 0,
    }
}

/// If the route is not cached, this asks the gateway for it, and leaves a hop in `fallback`.
#[inline(always)]
fn client_route(lookup: &mut Lookup, fallback: &mut Hop) -> Option<&'static Route> {
    let route = maps::client_route(&lookup.route);
    if route.is_none() {
        miss(lookup, fallback);
    }
    route
}

/// The kernel routes the packet, but must be told the link: that of the client's network, or else
/// the one that the client came by.
#[inline(never)]
fn miss(lookup: &mut Lookup, fallback: &mut Hop) {
    let RouteKey {
        peer,
        local,
        interface,
    } = &lookup.route;
    let _ = maps::ROUTE_MISSES.output::<RouteKey>(&lookup.route, 0);
    let Some(arrival) = maps::link(*interface) else {
        (fallback.interface, fallback.kind) = (0, Hop::BY_ROUTE);
        return;
    };
    let (local, peer) = (*local, *peer);
    lookup.network = lpm_trie::Key::new(NetworkKey::BITS, NetworkKey { local, peer });
    let routed = (arrival.is_way_back == 0).then(|| maps::NETWORKS.get(&lookup.network));
    *fallback = *routed.flatten().unwrap_or(arrival);
}

#[inline(never)]
fn is_flow_protected(flow: &Flow, settings: &Settings, lookup: &mut Lookup) -> bool {
    (lookup.key, lookup.local) = (flow.client_key(), flow.local);
    // The kernel applies no policy on loopback.
    if flow.client_interface != LOOPBACK && is_protected(settings, lookup) {
        return true;
    }
    maps::path(flow.path).is_none_or(|path| {
        (lookup.key, lookup.local) = (flow.target_key(path), path.source);
        is_protected(settings, lookup)
    })
}

#[inline(always)]
fn is_protected(settings: &Settings, lookup: &mut Lookup) -> bool {
    extern "C" fn consider(round: u32, (first, lookup): &mut (u32, &mut Lookup)) -> Round {
        if let Some(policy) = maps::policy(*first + round) {
            (lookup.verdict).consider(policy, &lookup.key, &lookup.local);
        }
        Round::Again
    }
    let list = settings.routing;
    if list.policies == 0 {
        return false;
    }
    lookup.verdict = Verdict::default();
    let context = (list.first_policy.into(), &mut *lookup);
    kernel::repeat(list.policies.into(), context, consider);
    kernel::load(&lookup.verdict).is_protected()
}
