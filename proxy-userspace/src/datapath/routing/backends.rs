//! The backends: the addresses of the targets, each with its SNAT address and its route.
//! A policy's backend is *open*: it has only a SNAT address.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Instant,
};

use ipnet::IpNet;
use proxy_common::{
    address::{Address, Family},
    maps::{Backend, BackendId, Frontend, MAX_BACKENDS, ServiceId},
};

use super::{hops::Hops, shares::Shares};
use crate::datapath::{
    error::Error,
    ids::Ids,
    kernel::{Array, Maps, Object},
    network::{Destination, Link, Netlink, NoRoute, Route},
};

pub struct Backends {
    map: Array<Backend>,
    /// By destination, source address and floating source. Flows keep their backend when a source changes.
    ids: Ids<(Destination, Address)>,
    shares: Shares,
    /// The backends whose source a Service has chosen.
    pinned: HashSet<BackendId>,
    written: HashMap<BackendId, Backend>,
    /// The backends whose route is yet to be written.
    unrouted: HashSet<BackendId>,
    routes: HashMap<Destination, Result<Route, NoRoute>>,
    /// The SNAT addresses of the open backends.
    open_sources: BTreeSet<IpAddr>,
}

impl Backends {
    pub fn open(object: &Object) -> Result<Self, Error> {
        let written = object.entries("BACKENDS", |backend: &Backend| {
            backend.family != Family::default()
        })?;
        let keys = written
            .iter()
            .map(|(id, backend)| ((destination(backend), backend.floating), *id));
        let open = written.iter().filter(|(_, backend)| backend.is_open());
        Ok(Self {
            open_sources: open.map(|(_, backend)| backend.floating.into()).collect(),
            map: object.array("BACKENDS")?,
            ids: Ids::new(MAX_BACKENDS, keys),
            shares: Shares::default(),
            pinned: HashSet::new(),
            written: (written
                .iter()
                .map(|(id, backend)| (BackendId(*id), *backend)))
            .collect(),
            unrouted: HashSet::new(),
            routes: HashMap::new(),
        })
    }

    pub fn all(&self) -> &HashMap<BackendId, Backend> {
        &self.written
    }

    pub(super) fn open_sources(&self) -> &BTreeSet<IpAddr> {
        &self.open_sources
    }

    /// The addresses that each Service's frontends lead to now.
    pub fn targets(&self, maps: &Maps) -> HashMap<ServiceId, Vec<IpAddr>> {
        let targets = |frontend: &Frontend| {
            let ids = (0..2).flat_map(|family| frontend.all_backends(family));
            let addresses: BTreeSet<IpAddr> = ids
                .filter_map(|id| self.written.get(id))
                .filter(|backend| !backend.is_open())
                .map(|backend| backend.target.into())
                .collect();
            (frontend.service, addresses.into_iter().collect())
        };
        maps.frontends.values().map(targets).collect()
    }

    pub fn forget_routes(&mut self) {
        self.routes.clear();
        self.unrouted.extend(self.written.keys());
    }

    /// Whether the route to some target, usable or not, may depend on one to these networks.
    pub fn lead_into(&self, networks: &[IpNet]) -> bool {
        let is_inside =
            |to: &Destination| networks.iter().any(|network| network.contains(&to.target));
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

    /// The backend to `to` from `source`, and from `floating` for the clients of floating addresses.
    /// `None` if the namespace has had its share. A new one has no route until [`Self::refresh`].
    pub fn assign(
        &mut self,
        to: &Destination,
        source: IpAddr,
        floating: Option<IpAddr>,
        namespace: &str,
    ) -> Option<BackendId> {
        let floating = floating.map(Address::from).unwrap_or_default();
        let from = Some(source);
        let key = (Destination { from, ..to.clone() }, floating);
        let free = MAX_BACKENDS.saturating_sub(self.ids.len() as u32);
        if !self.ids.has(&key) && !self.shares.may_take(namespace, free) {
            return None;
        }
        let prepare = |id: u16| {
            let mut backend = Backend {
                target: to.target.into(),
                source: source.into(),
                floating,
                family: Family::of(to.target),
                ..Backend::default()
            };
            let name = to.via.as_deref().unwrap_or_default().bytes();
            backend
                .via
                .iter_mut()
                .zip(name)
                .for_each(|(slot, byte)| *slot = byte);
            self.written.insert(BackendId(id), backend);
            self.unrouted.insert(BackendId(id));
            Ok::<(), std::convert::Infallible>(())
        };
        let Ok(id) = self.ids.assign(&key, prepare);
        let id = BackendId(id?);
        self.shares.take(id, namespace);
        self.pinned.extend(to.from.map(|_| id));
        Some(id)
    }

    /// The open backend of a floating address. It too is written by [`Self::refresh`].
    pub fn assign_open(&mut self, source: IpAddr, namespace: &str) -> Option<BackendId> {
        let to = Destination {
            target: match source {
                IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
            },
            via: None,
            from: None,
        };
        let id = self.assign(&to, source, Some(source), namespace)?;
        self.open_sources.insert(source);
        Some(id)
    }

    /// Writes the routes that are due, also of backends that only old flows use. True if one has changed.
    pub(super) fn refresh(
        &mut self,
        hops: &mut Hops,
        netlink: &mut Netlink,
        links: &[Link],
    ) -> Result<bool, Error> {
        let mut has_changed = false;
        for id in self.unrouted.clone() {
            let backend = self.written[&id];
            if backend.is_open() {
                self.map.set(id.0, &backend)?;
                self.unrouted.remove(&id);
                continue;
            }
            let is_pinned = self.pinned.contains(&id);
            let mut look_up = |from| {
                let to = Destination {
                    from,
                    ..destination(&backend)
                };
                let route = self.route(netlink, links, &to).as_ref().ok()?;
                Some((route.source, route.next_hops.clone()))
            };
            let source = IpAddr::from(backend.source);
            // An adopted backend may have been pinned, which shows in a source that is not the usual.
            let found = match (!is_pinned).then(|| look_up(None)).flatten() {
                Some(usual) if usual.0 == source => Some(usual),
                usual => look_up(Some(source)).or(usual),
            };
            let next_hops = found.map(|(_, next_hops)| next_hops).unwrap_or_default();
            let route = hops.route(netlink, backend.target.into(), &next_hops)?;
            self.map.set(id.0, &Backend { route, ..backend })?;
            self.written.insert(id, Backend { route, ..backend });
            self.unrouted.remove(&id);
            has_changed |= route != backend.route;
        }
        Ok(has_changed)
    }

    pub fn retire(&mut self, wanted: &HashSet<BackendId>) {
        self.ids
            .retire(Instant::now(), |id| wanted.contains(&BackendId(id)));
    }

    /// Frees the backends that were retired before `cutoff` and that no slot refers to.
    pub(super) fn collect(
        &mut self,
        cutoff: Instant,
        used: &HashSet<BackendId>,
    ) -> Result<bool, Error> {
        let freed = self.ids.collect(cutoff, |id| used.contains(&BackendId(id)));
        for id in &freed {
            self.map.set(*id, &Backend::default())?;
            if let Some(open) = self
                .written
                .remove(&BackendId(*id))
                .filter(Backend::is_open)
            {
                self.open_sources.remove(&open.floating.into());
            }
            self.shares.release(BackendId(*id));
            self.pinned.remove(&BackendId(*id));
            self.unrouted.remove(&BackendId(*id));
        }
        if !freed.is_empty() {
            // The next placement asks again for those that have no backend.
            let targets: HashSet<IpAddr> = self
                .written
                .values()
                .map(|backend| backend.target.into())
                .collect();
            self.routes.retain(|to, _| targets.contains(&to.target));
        }
        Ok(!freed.is_empty())
    }
}

/// The only interface that the backend may use.
pub fn via(backend: &Backend) -> Option<String> {
    let name = backend.via.split(|byte| *byte == 0).next()?;
    (!name.is_empty()).then(|| String::from_utf8_lossy(name).into_owned())
}

fn destination(backend: &Backend) -> Destination {
    Destination {
        target: backend.target.into(),
        via: via(backend),
        from: Some(backend.source.into()),
    }
}
