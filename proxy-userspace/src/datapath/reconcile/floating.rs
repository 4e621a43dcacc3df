//! Finds each floating address its link, and the ids for another member's flows.

use std::{collections::HashSet, net::IpAddr, sync::Arc};

use proxy_common::{
    address::Address,
    floating::FloatingLink,
    maps::{BackendId, ServiceId},
    next_hop::RouteKey,
};

use super::{Reconciler, network::Network};
use crate::{
    datapath::{
        BackendName, Error, Options, Plan,
        kernel::{CachedMap, Object},
        local_clients::End,
        network::{Destination, Link},
        services::TOO_MANY_REMOVED,
    },
    model::floating::{AddressLink, Announce, Floating},
};

/// What the network offers a member.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FloatingLinks {
    /// The address that it is listed by, or last was.
    pub member: Option<IpAddr>,
    pub links: Vec<AddressLink>,
    /// Why it could not serve the addresses.
    pub fault: Option<String>,
}

pub struct FloatingMap {
    map: CachedMap<Address, FloatingLink>,
    pub found: Arc<FloatingLinks>,
}

impl FloatingMap {
    pub fn open(object: &Object) -> Result<Self, Error> {
        Ok(Self {
            map: CachedMap::new(object.typed("FLOATING")?)?,
            found: Arc::default(),
        })
    }

    pub fn follow(
        &mut self,
        plan: &Plan,
        network: &mut Network,
        options: &Options,
    ) -> Result<(), Error> {
        let found = (plan.floating.as_ref()).map(|floating| self.find(floating, network, options));
        self.found = Arc::new(found.unwrap_or_default());
        let is_l2 = (plan.floating.iter()).any(|floating| floating.announce == Announce::L2);
        let pair = End::Far.find(&network.links).map_or(0, |link| link.index);
        let entry = |address: &IpAddr| {
            let mut links = self.found.links.iter();
            let link = links.find(|link| link.address == *address && is_l2);
            let value = FloatingLink {
                interface: link.map_or(0, |link| link.interface),
                mac: bytemuck::cast(link.map_or([0; 6], |link| link.mac)),
                pair,
                is_faulty: self.found.fault.is_some().into(),
            };
            ((*address).into(), value)
        };
        let wanted = plan.floating_addresses().iter().map(entry).collect();
        self.map.sync(&wanted)
    }

    fn find(&self, floating: &Floating, network: &mut Network, options: &Options) -> FloatingLinks {
        let mut members = floating.members.iter().copied();
        let listed = members.find(|member| network.link_with(*member).is_some());
        let mut found = FloatingLinks {
            member: listed.or(self.found.member),
            ..FloatingLinks::default()
        };
        let own = found.member.and_then(|member| network.link_with(member));
        let (own, mut faults) = (own.cloned(), Vec::new());
        match (found.member, &own) {
            (Some(member), None) => faults.push(format!("no interface has {member}")),
            (_, Some(link)) if !link.running => faults.push(format!("{} is down", link.name)),
            _ => {}
        }
        for &address in &floating.addresses {
            if let Some(Link { name, .. }) = network.link_with(address) {
                faults.push(format!("{address} is assigned to {name}; remove it there"));
            }
            let Some(link) = self.link_for(address, network).or_else(|| own.clone()) else {
                faults.push(format!("no link leads to {address}"));
                continue;
            };
            let name = &link.name;
            if !link.running {
                faults.push(format!("{name} is down"));
            } else if !options.covers(&link) {
                faults.push(format!("{address} is on {name}; add `--interface {name}`"));
            }
            found.links.push(AddressLink {
                address,
                interface: link.index,
                mac: link.mac,
            });
        }
        found.fault = faults.into_iter().next();
        found
    }

    /// The link whose network holds the address, or else the one that it is routed by.
    fn link_for(&self, address: IpAddr, network: &mut Network) -> Option<Link> {
        let Network {
            netlink,
            links,
            addresses,
            ..
        } = network;
        let link = |index: u32| links.iter().find(|link| link.index == index).cloned();
        let holding = (addresses.iter()).filter(|own| own.network().contains(&address));
        if let Some(own) = holding.max_by_key(|own| own.prefix) {
            return link(own.interface);
        }
        // A link that is down has lost its routes, and perhaps its addresses.
        let mut before = self.found.links.iter();
        let before = before.find(|before| before.address == address);
        let down = before.and_then(|before| link(before.interface).filter(|link| !link.running));
        down.or_else(|| Some(netlink.look_up(address, None, None, links).ok()?.link))
    }
}

impl Reconciler {
    /// The ids that a backend has here. One that this member's config does not lead to gets them
    /// too. They are good for [`super::GRACE`], and then for as long as a flow has them.
    pub fn adopt_backend(&mut self, name: &BackendName) -> Result<(ServiceId, BackendId), Error> {
        let service = self.services.assign(&mut self.maps, &name.service)?;
        let to = Destination {
            target: name.target,
            via: name.via.clone(),
            from: None,
        };
        let Network { netlink, links, .. } = &mut self.network;
        let backends = &mut self.router.backends;
        let backend = if name.target.is_unspecified() {
            backends.assign_open(name.source, name.service.namespace())
        } else {
            let route = backends.route(netlink, links, &to).as_ref();
            let source = route.map_or(name.source, |route| route.source);
            backends.assign(&to, source, Some(name.source), name.service.namespace())
        };
        self.router.route_backends(netlink, links)?;
        Ok((
            service.ok_or(Error::Limit(TOO_MANY_REMOVED))?,
            backend.ok_or(Error::Limit("the 65,535 target addresses are taken"))?,
        ))
    }

    /// The interface that a client's packets would come by. It also caches the way back, since a
    /// target may speak first.
    pub fn adopt_client(&mut self, peer: Address, local: Address) -> Result<u32, Error> {
        let Network { netlink, links, .. } = &mut self.network;
        let routed = netlink.look_up(peer.into(), None, None, links).ok();
        let routed = routed.map(|route| route.link);
        // The node's own clients, and its Pods, come through the pair.
        let interface = (routed.as_ref().filter(|link| self.options.covers(link)))
            .or(End::Far.find(links))
            .map_or(0, |link| link.index);
        let key = RouteKey {
            peer,
            local,
            interface,
        };
        self.add_client_routes(&HashSet::from([key]))?;
        Ok(interface)
    }
}
