//! Fills the next-hop cache with the kernel's answers: see `proxy_common::next_hop`.
//!
//! - `backends`: the routes to targets, which are known ahead of any packet
//! - `shares`: how many of those each namespace may have
//! - `clients`: the routes back to clients and on to the destinations of policies, which the programs ask for
//! - `networks`: the links to whole networks, for the clients that are not cached yet
//! - `hops`: the links and neighbours that those routes share
//! - `exits`: the same answers for the RSTs that the gateway sends itself
//! - `policies`: the IPsec policies, under which nothing is sent

mod backends;
mod clients;
mod exits;
mod hops;
mod networks;
mod policies;
mod shares;

use std::{collections::HashSet, net::IpAddr, time::Instant};

pub use backends::{Backends, via};
pub use clients::{Misses, destination_route, in_use as clients_in_use, routes_of};
pub use exits::Exits;
use ipnet::IpNet;
use proxy_common::{
    maps::{BackendId, Routing, Settings},
    next_hop::{CachedHop, RouteKey},
};

use self::{clients::Clients, hops::Hops, networks::Networks, policies::Policies};
use super::{
    error::Error,
    kernel::Object,
    network::{Link, Netlink},
};

/// What it writes is in force once [`Router::routing`] has been put into the settings.
pub struct Router {
    pub backends: Backends,
    pub policies: Policies,
    clients: Clients,
    networks: Networks,
    hops: Hops,
    generation: u32,
}

impl Router {
    /// Takes over whatever the maps hold.
    pub fn open(object: &Object) -> Result<Self, Error> {
        let routing = object.array::<Settings>("SETTINGS")?.get(0_u32)?.routing;
        Ok(Self {
            backends: Backends::open(object)?,
            policies: Policies::open(object, routing)?,
            clients: Clients::open(object)?,
            networks: Networks::open(object)?,
            hops: Hops::open(object)?,
            generation: CachedHop::generation_after(routing.generation),
        })
    }

    pub fn routing(&self) -> Routing {
        let (first_policy, policies) = self.policies.place();
        Routing {
            generation: self.generation,
            first_policy,
            policies,
        }
    }

    /// Has every flow look its hops up again.
    pub fn invalidate(&mut self) {
        self.generation = CachedHop::generation_after(self.generation);
    }

    fn invalidate_if(&mut self, has_changed: bool) {
        if has_changed {
            self.invalidate();
        }
    }

    /// Asks for everything again. `served` are the addresses that clients dial.
    pub fn follow_network(
        &mut self,
        netlink: &mut Netlink,
        links: &[Link],
        served: &[IpAddr],
    ) -> Result<(), Error> {
        self.hops.follow_links(links)?;
        self.hops.follow_neighbours(netlink)?;
        let has_changed = self.policies.follow()?;
        self.invalidate_if(has_changed);
        self.backends.forget_routes();
        self.refresh_backends(netlink, links)?;
        self.route_clients(netlink, links, None)?;
        self.networks.served = served.to_vec();
        self.route_networks(netlink, links)
    }

    fn route_networks(&mut self, netlink: &mut Netlink, links: &[Link]) -> Result<(), Error> {
        self.networks.open_sources = self.backends.open_sources().clone();
        // After a failure the sources count as new again.
        (self.networks.follow_network(&self.hops, netlink, links))
            .inspect_err(|_| self.networks.open_sources.clear())
    }

    /// Asks again for the clients that the routes to these networks can matter to.
    pub fn follow_routes(
        &mut self,
        netlink: &mut Netlink,
        links: &[Link],
        changed: &[IpNet],
    ) -> Result<(), Error> {
        self.route_clients(netlink, links, Some(changed))?;
        self.networks
            .follow_routes(&self.hops, netlink, links, changed)
    }

    pub fn follow_neighbours(&mut self, netlink: &mut Netlink) -> Result<(), Error> {
        self.hops.follow_neighbours(netlink)
    }

    /// Writes the routes of new backends, and of those whose route was forgotten.
    pub fn route_backends(&mut self, netlink: &mut Netlink, links: &[Link]) -> Result<(), Error> {
        self.refresh_backends(netlink, links)?;
        if *self.backends.open_sources() != self.networks.open_sources {
            self.route_networks(netlink, links)?;
        }
        Ok(())
    }

    fn refresh_backends(&mut self, netlink: &mut Netlink, links: &[Link]) -> Result<(), Error> {
        let routed = self.backends.refresh(&mut self.hops, netlink, links);
        self.invalidate_if(!matches!(routed, Ok(false)));
        routed.map(drop)
    }

    fn route_clients(
        &mut self,
        netlink: &mut Netlink,
        links: &[Link],
        within: Option<&[IpNet]>,
    ) -> Result<(), Error> {
        let routed = self.clients.refresh(&mut self.hops, netlink, links, within);
        self.invalidate_if(!matches!(routed, Ok(false)));
        routed.map(drop)
    }

    pub fn add_clients(
        &mut self,
        netlink: &mut Netlink,
        links: &[Link],
        keys: &HashSet<RouteKey>,
    ) -> Result<(), Error> {
        (keys.iter()).try_for_each(|key| self.clients.add(&mut self.hops, netlink, links, key))
    }

    pub fn are_clients_due_for_eviction(&self) -> bool {
        self.clients.are_due_for_eviction()
    }

    pub fn evict_clients(&mut self, in_use: &HashSet<RouteKey>) -> Result<(), Error> {
        // A flow that has opened since the scan must not keep a hop that is no longer followed.
        let evicted = self.clients.evict(in_use);
        self.invalidate_if(!matches!(evicted, Ok(false)));
        evicted.map(drop)
    }

    /// Frees the backends and hops that fell out of use before `cutoff`. True if any backend was freed.
    pub fn collect(&mut self, cutoff: Instant, used: &HashSet<BackendId>) -> Result<bool, Error> {
        let has_freed = self.backends.collect(cutoff, used)?;
        let routes = self.backends.all().values().map(|backend| &backend.route);
        let routes = routes.chain(self.clients.routes());
        let wanted = routes.flat_map(|route| route.hops()).copied().collect();
        self.hops.collect(cutoff, &wanted)?;
        Ok(has_freed)
    }
}
