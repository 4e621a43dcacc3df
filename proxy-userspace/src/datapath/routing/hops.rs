//! The links and neighbours by which packets leave.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    time::Instant,
};

use proxy_common::{
    address::{Family, Macs},
    maps::LOOPBACK,
    next_hop::{Hop, HopId, MAX_HOPS, Route},
};

use crate::datapath::{
    error::Error,
    ids::Ids,
    kernel::{Array, CachedMap, Framing, Object},
    local_clients::End,
    network::{Link, Neighbours, Netlink, NextHop},
};

/// Past these counts the kernel routes each packet: first to hosts on a link, and then to routers.
const MOST_FOR_HOSTS: usize = MAX_HOPS as usize * 3 / 4;
const MOST_FOR_ROUTERS: usize = MAX_HOPS as usize * 7 / 8;

/// What tells one hop from another.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct HopKey {
    interface: u32,
    /// `None` where none is needed, or the kernel is to find it.
    neighbour: Option<IpAddr>,
    mtu: u32,
}

pub struct Hops {
    map: Array<Hop>,
    fallbacks: CachedMap<u32, Hop>,
    ids: Ids<HopKey>,
    written: HashMap<HopId, Hop>,
    links: HashMap<u32, Link>,
    neighbours: Neighbours,
}

/// Whether replies to a client must go back through the link that it came by, whatever the routes
/// say. That is so for the clients on this very machine.
pub fn is_way_back(link: &Link) -> bool {
    link.index == LOOPBACK || End::of(link).is_some()
}

impl Hops {
    pub fn open(object: &Object) -> Result<Self, Error> {
        let written = object.entries("HOPS", |hop: &Hop| hop.interface != 0)?;
        let key = |hop: &Hop| HopKey {
            interface: hop.interface,
            neighbour: (hop.neighbour_family != Family::default()).then(|| hop.neighbour.into()),
            mtu: hop.mtu,
        };
        let keys = written.iter().map(|(id, hop)| (key(hop), *id));
        Ok(Self {
            map: object.array("HOPS")?,
            fallbacks: CachedMap::new(object.typed("LINKS")?)?,
            ids: Ids::new(MAX_HOPS, keys.chain([(HopKey::default(), HopId::NONE.0)])),
            written: (written.iter().map(|(id, hop)| (HopId(*id), *hop))).collect(),
            links: HashMap::new(),
            neighbours: Neighbours::new(),
        })
    }

    pub fn follow_links(&mut self, links: &[Link]) -> Result<(), Error> {
        self.links = (links.iter().map(|link| (link.index, link.clone()))).collect();
        let fallback = |link: &Link| (link.index, self.hop(&HopKey::through(link)));
        let fallbacks = links.iter().map(fallback).collect();
        self.fallbacks.sync(&fallbacks)
    }

    /// Writes each hop whose link addresses have changed.
    pub fn follow_neighbours(&mut self, netlink: &mut Netlink) -> Result<(), Error> {
        self.neighbours = netlink.neighbours()?;
        let keys: Vec<_> = self.ids.iter().map(|(key, id)| (*key, HopId(id))).collect();
        for (key, id) in keys {
            self.write(id, &key)?;
            self.revalidate(netlink, &key);
        }
        Ok(())
    }

    /// The route that leads to `destination` by these next hops.
    pub fn route(
        &mut self,
        netlink: &mut Netlink,
        destination: IpAddr,
        next_hops: &[NextHop],
    ) -> Result<Route, Error> {
        let mut weighted = Vec::new();
        for next in next_hops {
            let mut key = HopKey {
                interface: next.interface,
                neighbour: Some(next.neighbour),
                mtu: next.mtu,
            };
            let most = if next.neighbour == destination {
                MOST_FOR_HOSTS
            } else {
                MOST_FOR_ROUTERS
            };
            let is_bare =
                (self.links.get(&key.interface)).is_some_and(|link| link.framing == Framing::Bare);
            if is_bare || (self.ids.len() >= most && !self.ids.has(&key)) {
                key.neighbour = None;
            }
            if !self.ids.has(&key) {
                self.revalidate(netlink, &key);
            }
            weighted.push((self.assign(&key)?, next.weight));
        }
        Ok(Route::weighted(&weighted))
    }

    /// The route back through a link for which [`is_way_back`] holds.
    pub fn route_through(&mut self, link: &Link) -> Result<Route, Error> {
        Ok(Route::weighted(&[(
            self.assign(&HopKey::through(link))?,
            1,
        )]))
    }

    /// A hop that leaves it to the kernel to find this next hop again.
    pub fn by_route(&self, next: &NextHop) -> Hop {
        self.hop(&HopKey {
            interface: next.interface,
            neighbour: None,
            mtu: next.mtu,
        })
    }

    /// Frees the hops that no route has named since `cutoff`.
    pub fn collect(&mut self, cutoff: Instant, wanted: &HashSet<HopId>) -> Result<(), Error> {
        let is_wanted = |id| HopId(id) == HopId::NONE || wanted.contains(&HopId(id));
        self.ids.retire(Instant::now(), is_wanted);
        for id in self.ids.collect(cutoff, is_wanted) {
            self.map.set(id, &Hop::default())?;
            self.written.remove(&HopId(id));
        }
        Ok(())
    }

    fn assign(&mut self, key: &HopKey) -> Result<HopId, Error> {
        let Some(id) = self.ids.assign(key, |_| Ok::<(), Error>(()))? else {
            return Ok(HopId::NONE);
        };
        self.write(HopId(id), key).map(|()| HopId(id))
    }

    fn write(&mut self, id: HopId, key: &HopKey) -> Result<(), Error> {
        let hop = self.hop(key);
        if self.written.get(&id) != Some(&hop) {
            self.map.set(id.0, &hop)?;
            self.written.insert(id, hop);
        }
        Ok(())
    }

    /// Our packets bypass the neighbour table, so the kernel would never check a stale entry.
    fn revalidate(&self, netlink: &mut Netlink, key: &HopKey) {
        if let Some(address) = key.neighbour
            && (self.neighbours.get(&(key.interface, address))).is_some_and(|entry| entry.stale)
            && let Err(error) = netlink.revalidate(key.interface, address)
        {
            tracing::debug!("cannot have the neighbour {address} checked: {error}");
        }
    }

    fn hop(&self, key: &HopKey) -> Hop {
        let Some(link) = self.links.get(&key.interface) else {
            return Hop::default();
        };
        let known = |address| self.neighbours.get(&(link.index, address));
        let (kind, destination) = match key.neighbour.map(known) {
            _ if link.framing == Framing::Bare => (Hop::DIRECT, [0; 6]),
            Some(Some(neighbour)) => (Hop::CACHED, neighbour.mac),
            Some(None) if link.no_arp => (Hop::DIRECT, link.mac),
            Some(None) => (Hop::UNRESOLVED, [0; 6]),
            None if is_way_back(link) => (Hop::DIRECT, link.mac),
            None => (Hop::BY_ROUTE, [0; 6]),
        };
        Hop {
            interface: link.index,
            mtu: key.mtu,
            macs: Macs::new(destination, link.mac),
            kind,
            neighbour_family: key.neighbour.map(Family::of).unwrap_or_default(),
            is_way_back: is_way_back(link).into(),
            neighbour: key.neighbour.map(Into::into).unwrap_or_default(),
        }
    }
}

impl HopKey {
    fn through(link: &Link) -> Self {
        Self {
            interface: link.index,
            neighbour: None,
            mtu: link.mtu,
        }
    }
}
