//! The interfaces by which a flow's packets leave. It asks the kernel and reads no map, so that it
//! serves a data plane of any layout.

use std::collections::HashMap;

use proxy_common::{
    flow::{Slot, Tuple},
    next_hop::RouteKey,
    tunnel::Tunnel,
};

use super::clients::{WayBack, way_back};
use crate::datapath::network::{Destination, Link, Netlink};

#[derive(Default)]
pub struct Exits {
    network: Option<(Netlink, Vec<Link>)>,
    clients: HashMap<RouteKey, u32>,
    targets: HashMap<Destination, Option<u32>>,
}

impl Exits {
    /// With no route, the interface that the client came by.
    pub fn towards_client(&mut self, slot: &Slot, tunnel: &Tunnel) -> u32 {
        *(self.clients.entry(slot.client_route(tunnel))).or_insert_with_key(|key| {
            let way = open(&mut self.network).map(|(netlink, links)| way_back(netlink, links, key));
            match way {
                Some(WayBack::Routed(hops)) if !hops.is_empty() => hops[0].interface,
                _ => key.interface,
            }
        })
    }

    pub fn towards_target(&mut self, reply: &Tuple, via: Option<String>) -> Option<u32> {
        let to = Destination {
            target: reply.source.into(),
            via,
            from: Some(reply.destination.into()),
        };
        *(self.targets.entry(to)).or_insert_with_key(|to| {
            let (netlink, links) = open(&mut self.network)?;
            Some(netlink.route(to, links).ok()?.link.index)
        })
    }
}

fn open(network: &mut Option<(Netlink, Vec<Link>)>) -> Option<&mut (Netlink, Vec<Link>)> {
    if network.is_none() {
        let mut netlink = Netlink::open().ok()?;
        let links = netlink.links().ok()?;
        *network = Some((netlink, links));
    }
    network.as_mut()
}
