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
    network::{Destination, Link, Neighbours, Netlink, NoRoute, Route},
};

pub struct Paths {
    /// By destination and source address. Flows keep their path when the source changes.
    ids: Ids<Destination>,
    /// The paths whose source a Service has chosen.
    pinned: HashSet<PathId>,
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
        let keys = written.iter().map(|(id, path)| (destination(path), id.0));
        Ok(Self {
            ids: Ids::new(MAX_PATHS, keys),
            pinned: HashSet::new(),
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
            .or_insert_with(|| netlink.route(to, links))
    }

    /// The path to `to` from `source`, or `None` if the map is full. A new one has no hop until
    /// [`Self::refresh`].
    pub fn assign(&mut self, to: &Destination, source: IpAddr) -> Option<PathId> {
        let prepare = |id: u16| {
            let mut path = Path {
                target: to.target.into(),
                source: source.into(),
                family: Family::of(to.target),
                ..Path::default()
            };
            let name = to.via.as_deref().unwrap_or_default().bytes();
            path.via
                .iter_mut()
                .zip(name)
                .for_each(|(slot, byte)| *slot = byte);
            self.written.insert(PathId(id), path);
            Ok::<(), std::convert::Infallible>(())
        };
        let key = Destination {
            from: Some(source),
            ..to.clone()
        };
        let Ok(id) = self.ids.assign(&key, prepare);
        let id = id.map(PathId);
        self.pinned.extend(id.filter(|_| to.from.is_some()));
        id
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
            let mut look_up = |from| {
                let entry = self.routes.entry(Destination {
                    from,
                    ..destination(path)
                });
                let route = entry
                    .or_insert_with_key(|to| netlink.route(to, links))
                    .as_ref();
                route
                    .ok()
                    .map(|route| (route.source, hop(route, &neighbours)))
            };
            let source = IpAddr::from(path.source);
            // An adopted path may have been pinned, which shows in a source that is not the usual.
            let found = match (!self.pinned.contains(id)).then(|| look_up(None)).flatten() {
                Some(usual) if usual.0 == source => Some(usual),
                usual => look_up(Some(source)).or(usual),
            };
            let hop = found.map_or(Hop::default(), |(_, hop)| hop);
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
                let to = destination(&path);
                self.routes.remove(&to);
                self.routes.remove(&Destination { from: None, ..to });
                self.pinned.remove(&PathId(*id));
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
    Destination {
        target: path.target.into(),
        via: name.map(|name| String::from_utf8_lossy(name).into_owned()),
        from: Some(path.source.into()),
    }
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
