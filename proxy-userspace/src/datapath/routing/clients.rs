//! The routes back to clients, and on to the destinations of policies. They are looked up when the
//! programs first miss them.

use std::{
    collections::HashSet,
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use aya::maps::{MapData, RingBuf};
use ipnet::IpNet;
use proxy_common::{
    flow::Slot,
    next_hop::{MAX_CLIENT_ROUTES, Route, RouteKey},
    tunnel::Tunnel,
};

use super::hops::{Hops, is_way_back};
use crate::datapath::{
    error::Error,
    kernel::{CachedMap, FlowTable, Object},
    network::{Link, Netlink, NextHop},
};

/// How often the routes of clients with no flow are dropped, unless the cache is filling up.
const EVICTION: Duration = Duration::from_secs(300);

/// The programs' requests for routes. It is readable while there are any.
pub struct Misses(RingBuf<MapData>);

impl Misses {
    /// Bounds the time for which one batch keeps the gateway from other work.
    const BATCH: usize = 512;

    pub fn open(object: &Object) -> Result<Self, Error> {
        object.typed("ROUTE_MISSES").map(Self)
    }

    pub fn take(&mut self) -> HashSet<RouteKey> {
        let next = || Some(bytemuck::pod_read_unaligned(&self.0.next()?));
        std::iter::from_fn(next).take(Self::BATCH).collect()
    }
}

impl AsFd for Misses {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The routes that live flows need.
pub fn in_use(table: &FlowTable) -> Result<HashSet<RouteKey>, Error> {
    let (tunnel, mut keys) = (table.tunnel()?, HashSet::new());
    table.scan(|_, slot| keys.extend(routes_of(slot, &tunnel)))?;
    Ok(keys)
}

/// Those that a flow needs. A closed one needs none.
pub fn routes_of(slot: &Slot, tunnel: &Tunnel) -> impl Iterator<Item = RouteKey> {
    let keys = [Some(slot.client_route(tunnel)), destination_route(slot)];
    (keys.into_iter().flatten()).filter(|_| slot.flow.state.is_live())
}

/// Only a policy's flow has one. It is known by keeping its destination, since it may outlast the
/// policy.
pub fn destination_route(slot @ Slot { flow, .. }: &Slot) -> Option<RouteKey> {
    let is_kept = flow.is_wrapped() && flow.original().destination == flow.reply().source;
    is_kept.then(|| slot.target_route())
}

pub struct Clients {
    routes: CachedMap<RouteKey, Route>,
    evicted: Instant,
}

impl Clients {
    pub fn open(object: &Object) -> Result<Self, Error> {
        Ok(Self {
            routes: CachedMap::new(object.typed("CLIENT_ROUTES")?)?,
            evicted: Instant::now(),
        })
    }

    pub fn routes(&self) -> impl Iterator<Item = &Route> {
        self.routes.values()
    }

    pub fn add(
        &mut self,
        hops: &mut Hops,
        netlink: &mut Netlink,
        links: &[Link],
        key: &RouteKey,
    ) -> Result<(), Error> {
        if self.routes.get(key).is_none() && self.routes.len() < MAX_CLIENT_ROUTES as usize {
            self.routes.set(key, &look_up(hops, netlink, links, key)?)?;
        }
        Ok(())
    }

    /// True if any route has changed.
    pub fn refresh(
        &mut self,
        hops: &mut Hops,
        netlink: &mut Netlink,
        links: &[Link],
        within: Option<&[IpNet]>,
    ) -> Result<bool, Error> {
        let is_affected = |key: &&RouteKey| {
            let client = IpAddr::from(key.peer);
            within.is_none_or(|networks| networks.iter().any(|network| network.contains(&client)))
        };
        let keys: Vec<RouteKey> = self.routes.keys().filter(is_affected).copied().collect();
        let mut has_changed = false;
        for key in &keys {
            has_changed |= self.routes.set(key, &look_up(hops, netlink, links, key)?)?;
        }
        Ok(has_changed)
    }

    pub fn are_due_for_eviction(&self) -> bool {
        self.routes.len() > MAX_CLIENT_ROUTES as usize / 4 || self.evicted.elapsed() > EVICTION
    }

    /// True if any route was dropped.
    pub fn evict(&mut self, in_use: &HashSet<RouteKey>) -> Result<bool, Error> {
        self.evicted = Instant::now();
        self.routes.retain(|key| in_use.contains(key))
    }
}

fn look_up(
    hops: &mut Hops,
    netlink: &mut Netlink,
    links: &[Link],
    key: &RouteKey,
) -> Result<Route, Error> {
    match way_back(netlink, links, key) {
        WayBack::Through(link) => hops.route_through(link),
        WayBack::Routed(next_hops) => hops.route(netlink, key.peer.into(), &next_hops),
    }
}

pub enum WayBack<'a> {
    Through(&'a Link),
    /// Empty if there is no route.
    Routed(Vec<NextHop>),
}

pub fn way_back<'a>(netlink: &mut Netlink, links: &'a [Link], key: &RouteKey) -> WayBack<'a> {
    let client = IpAddr::from(key.peer);
    let arrival = links.iter().find(|link| link.index == key.interface);
    if let Some(link) = arrival.filter(|link| is_way_back(link)) {
        return WayBack::Through(link);
    }
    let is_link_local = matches!(client, IpAddr::V6(address) if address.is_unicast_link_local());
    let via = arrival.filter(|_| is_link_local);
    let found = netlink.look_up(client, Some(key.local.into()), via, links);
    WayBack::Routed(found.map(|route| route.next_hops).unwrap_or_default())
}
