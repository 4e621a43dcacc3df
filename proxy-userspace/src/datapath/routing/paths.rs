//! The ways to the targets.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    time::Instant,
};

use ipnet::IpNet;
use proxy_common::{
    address::Family,
    tables::{Listener, MAX_PATHS, Path, PathId, ServiceId},
};

use super::hops::Hops;
use crate::datapath::{
    error::Error,
    ids::Ids,
    kernel::{Array, Maps, Object},
    network::{Destination, Link, Netlink, NoRoute, Route},
};

pub struct Paths {
    map: Array<Path>,
    /// By destination and source address. Flows keep their path when the source changes.
    ids: Ids<Destination>,
    /// The paths whose source a Service has chosen.
    pinned: HashSet<PathId>,
    written: HashMap<PathId, Path>,
    /// The paths whose route is yet to be written.
    unrouted: HashSet<PathId>,
    routes: HashMap<Destination, Result<Route, NoRoute>>,
}

impl Paths {
    pub fn open(object: &Object) -> Result<Self, Error> {
        let written = object.entries("PATHS", |path: &Path| path.family != Family::default())?;
        let keys = written.iter().map(|(id, path)| (destination(path), *id));
        Ok(Self {
            map: object.array("PATHS")?,
            ids: Ids::new(MAX_PATHS, keys),
            pinned: HashSet::new(),
            written: (written.iter().map(|(id, path)| (PathId(*id), *path))).collect(),
            unrouted: HashSet::new(),
            routes: HashMap::new(),
        })
    }

    pub fn all(&self) -> &HashMap<PathId, Path> {
        &self.written
    }

    /// The addresses that each Service's listeners lead to now.
    pub fn targets(&self, maps: &Maps) -> HashMap<ServiceId, Vec<IpAddr>> {
        let targets = |listener: &Listener| {
            let ids = (0..2).flat_map(|family| listener.all_paths(family));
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
        self.unrouted.extend(self.written.keys());
    }

    /// Whether the route to some target, usable or not, may depend on one to these networks.
    pub fn lead_into(&self, networks: &[IpNet]) -> bool {
        let is_inside = |to: &Destination| networks.iter().any(|it| it.contains(&to.target));
        self.routes.keys().any(is_inside)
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

    /// The path to `to` from `source`, or `None` if the map is full. A new one has no route until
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
            self.unrouted.insert(PathId(id));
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

    /// Writes the routes that are due, also of paths that only old flows use. True if one has changed.
    pub(super) fn refresh(
        &mut self,
        hops: &mut Hops,
        netlink: &mut Netlink,
        links: &[Link],
    ) -> Result<bool, Error> {
        let mut has_changed = false;
        for id in self.unrouted.clone() {
            let path = self.written[&id];
            let is_pinned = self.pinned.contains(&id);
            let mut look_up = |from| {
                let to = Destination {
                    from,
                    ..destination(&path)
                };
                let route = self.route(netlink, links, &to).as_ref().ok()?;
                Some((route.source, route.next_hops.clone()))
            };
            let source = IpAddr::from(path.source);
            // An adopted path may have been pinned, which shows in a source that is not the usual.
            let found = match (!is_pinned).then(|| look_up(None)).flatten() {
                Some(usual) if usual.0 == source => Some(usual),
                usual => look_up(Some(source)).or(usual),
            };
            let next_hops = found.map(|(_, next_hops)| next_hops).unwrap_or_default();
            let route = hops.route(netlink, path.target.into(), &next_hops)?;
            self.map.set(id.0, &Path { route, ..path })?;
            self.written.insert(id, Path { route, ..path });
            self.unrouted.remove(&id);
            has_changed |= route != path.route;
        }
        Ok(has_changed)
    }

    pub fn retire(&mut self, wanted: &HashSet<PathId>) {
        self.ids
            .retire(Instant::now(), |id| wanted.contains(&PathId(id)));
    }

    /// Frees the paths that were retired before `cutoff` and that no slot refers to.
    pub(super) fn collect(
        &mut self,
        cutoff: Instant,
        used: &HashSet<PathId>,
    ) -> Result<bool, Error> {
        let freed = self.ids.collect(cutoff, |id| used.contains(&PathId(id)));
        for id in &freed {
            self.map.set(*id, &Path::default())?;
            self.written.remove(&PathId(*id));
            self.pinned.remove(&PathId(*id));
            self.unrouted.remove(&PathId(*id));
        }
        if !freed.is_empty() {
            // The next placement asks again for those that have no path.
            let targets: HashSet<IpAddr> =
                self.written.values().map(|it| it.target.into()).collect();
            self.routes.retain(|to, _| targets.contains(&to.target));
        }
        Ok(!freed.is_empty())
    }
}

/// The only interface that the path may use.
pub fn via(path: &Path) -> Option<String> {
    let name = path.via.split(|byte| *byte == 0).next()?;
    (!name.is_empty()).then(|| String::from_utf8_lossy(name).into_owned())
}

pub(super) fn destination(path: &Path) -> Destination {
    Destination {
        target: path.target.into(),
        via: via(path),
        from: Some(path.source.into()),
    }
}
