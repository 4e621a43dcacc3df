//! The ways to the targets: routes, and the next hops cached for the programs.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    time::Instant,
};

use proxy_common::{
    address::{Family, Macs},
    tables::{Hop, Listener, MAX_PATHS, Path, PathId, ServiceId},
};

use super::{
    error::Error,
    ids::Ids,
    kernel::{Framing, Maps},
    network::{Link, Neighbours, Netlink, NoRoute, Route},
};

/// A target address, and the only interface that may lead to it.
type Destination = (IpAddr, Option<String>);

pub struct Paths {
    /// By destination and source address. Flows keep their path when the source changes.
    ids: Ids<(Destination, IpAddr)>,
    written: HashMap<PathId, Path>,
    routes: HashMap<Destination, Result<Route, NoRoute>>,
}

impl Paths {
    pub fn open(maps: &Maps, adopted: bool) -> Result<Self, Error> {
        let mut written = HashMap::new();
        for id in 0..if adopted { MAX_PATHS as u16 } else { 0 } {
            let path = maps.paths.get(id)?;
            if path.family != Family::default() {
                written.insert(PathId(id), path);
            }
        }
        let keys = written
            .iter()
            .map(|(id, path)| ((destination(path), path.source.into()), id.0));
        Ok(Self {
            ids: Ids::new(MAX_PATHS, keys),
            written,
            routes: HashMap::new(),
        })
    }

    pub fn all(&self) -> &HashMap<PathId, Path> {
        &self.written
    }

    /// The addresses that each Service's listeners lead to now.
    pub fn targets(&self, maps: &Maps) -> HashMap<ServiceId, Vec<IpAddr>> {
        let targets = |listener: &Listener| {
            let ids = (0..2).flat_map(|family| {
                listener.paths[family]
                    .iter()
                    .take(listener.path_count[family].into())
            });
            let addresses: BTreeSet<IpAddr> = ids
                .filter_map(|id| self.written.get(id))
                .map(|path| path.target.into())
                .collect();
            (listener.service, addresses.into_iter().collect())
        };
        maps.listeners.values().map(targets).collect()
    }

    pub fn forget_routes(&mut self) {
        self.routes.clear();
    }

    pub fn route(
        &mut self,
        netlink: &mut Netlink,
        links: &[Link],
        to: &Destination,
    ) -> &Result<Route, NoRoute> {
        self.routes
            .entry(to.clone())
            .or_insert_with(|| netlink.route(to.0, to.1.as_deref(), links))
    }

    /// The path to `to` from `source`, or `None` if the map is full. A new one has no hop until
    /// [`Self::refresh`].
    pub fn assign(&mut self, to: &Destination, source: IpAddr) -> Option<PathId> {
        let prepare = |id: u16| {
            let mut path = Path {
                target: to.0.into(),
                source: source.into(),
                family: Family::of(to.0),
                ..Path::default()
            };
            let name = to.1.as_deref().unwrap_or_default().bytes();
            path.via
                .iter_mut()
                .zip(name)
                .for_each(|(slot, byte)| *slot = byte);
            self.written.insert(PathId(id), path);
            Ok::<(), std::convert::Infallible>(())
        };
        let Ok(id) = self.ids.assign(&(to.clone(), source), prepare);
        id.map(PathId)
    }

    /// Writes each hop that has changed, also of paths that only old flows use.
    pub fn refresh(
        &mut self,
        maps: &mut Maps,
        netlink: &mut Netlink,
        links: &[Link],
    ) -> Result<(), Error> {
        let neighbours = netlink.neighbours()?;
        let mut stale = HashSet::new();
        for (id, path) in &mut self.written {
            let to = destination(path);
            let route = self
                .routes
                .entry(to)
                .or_insert_with_key(|to| netlink.route(to.0, to.1.as_deref(), links));
            let hop = route
                .as_ref()
                .map_or(Hop::default(), |route| hop(route, &neighbours));
            if hop != path.hop {
                maps.paths.set(id.0, &Path { hop, ..*path })?;
                path.hop = hop;
            }
            let neighbour = (hop.interface, hop.neighbour.into());
            if neighbours.get(&neighbour).is_some_and(|entry| entry.stale) {
                stale.insert(neighbour);
            }
        }
        for (interface, address) in stale {
            if let Err(error) = netlink.revalidate(interface, address) {
                tracing::debug!("cannot have the neighbour {address} checked: {error}");
            }
        }
        Ok(())
    }

    pub fn retire(&mut self, wanted: &HashSet<PathId>) {
        self.ids
            .retire(Instant::now(), |id| wanted.contains(&PathId(id)));
    }

    /// Frees the paths that were retired before `cutoff` and that no slot refers to.
    pub fn collect(
        &mut self,
        maps: &mut Maps,
        cutoff: Instant,
        used: &HashSet<PathId>,
    ) -> Result<bool, Error> {
        let freed = self.ids.collect(cutoff, |id| used.contains(&PathId(id)));
        for id in &freed {
            if let Some(path) = self.written.remove(&PathId(*id)) {
                self.routes.remove(&destination(&path));
            }
            maps.paths.set(*id, &Path::default())?;
        }
        Ok(!freed.is_empty())
    }
}

fn destination(path: &Path) -> Destination {
    let name = path
        .via
        .split(|byte| *byte == 0)
        .next()
        .filter(|name| !name.is_empty());
    (
        path.target.into(),
        name.map(|name| String::from_utf8_lossy(name).into_owned()),
    )
}

fn hop(route: &Route, neighbours: &Neighbours) -> Hop {
    let link = &route.link;
    let (kind, destination) = match neighbours.get(&(link.index, route.neighbour)) {
        _ if link.framing == Framing::Bare => (Hop::DIRECT, [0; 6]),
        Some(neighbour) => (Hop::CACHED, neighbour.mac),
        None if link.no_arp => (Hop::DIRECT, link.mac),
        None => (Hop::UNRESOLVED, [0; 6]),
    };
    Hop {
        interface: link.index,
        mtu: route.mtu,
        macs: Macs::new(destination, link.mac),
        kind,
        neighbour_family: Family::of(route.neighbour),
        zero: 0,
        neighbour: route.neighbour.into(),
    }
}
