//! The link that leads to each routed network. A client's first replies go by this, in the instant
//! before its own route is cached, and all of them do while no gateway runs.
//!
//! It matters only where the way back is not the way in, and so is empty with a single link.
//! But a policy's destination has no way in, so the SNAT addresses of policies always have entries.

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use aya::maps::{LpmTrie, MapData, lpm_trie::Key};
use ipnet::IpNet;
use proxy_common::{
    maps::LOOPBACK,
    next_hop::{Hop, MAX_NETWORKS, NetworkKey},
};

use super::hops::Hops;
use crate::datapath::{
    error::{Doing, Error},
    kernel::{Object, Raw},
    network::{Link, Netlink},
};

/// The addresses of a network that are tried for one which no narrower network has.
const SAMPLES: u128 = 8;

pub struct Networks {
    map: LpmTrie<MapData, Raw<NetworkKey>, Raw<Hop>>,
    /// The addresses that replies come from, which rules may go by.
    locals: Vec<IpAddr>,
    /// The addresses that clients dial, and the SNAT addresses of policies, as last given.
    pub served: Vec<IpAddr>,
    pub open_sources: BTreeSet<IpAddr>,
    /// It may hold some whose route has gone. The kernel's answer for those is as true as any.
    routed: BTreeSet<IpNet>,
    written: HashMap<(u32, NetworkKey), Hop>,
}

impl Networks {
    pub fn open(object: &Object) -> Result<Self, Error> {
        let map: LpmTrie<_, Raw<NetworkKey>, Raw<Hop>> = object.typed("NETWORKS")?;
        let entries = map
            .iter()
            .map(|entry| entry.map(|(key, Raw(hop))| ((key.prefix_len(), key.data().0), hop)));
        Ok(Self {
            written: entries.collect::<Result<_, _>>().doing("read a map")?,
            map,
            locals: Vec::new(),
            served: Vec::new(),
            open_sources: BTreeSet::new(),
            routed: BTreeSet::new(),
        })
    }

    /// Begins anew, from the routes of all tables.
    pub fn follow_network(
        &mut self,
        hops: &Hops,
        netlink: &mut Netlink,
        links: &[Link],
    ) -> Result<(), Error> {
        let running = links
            .iter()
            .filter(|link| link.running && link.index != LOOPBACK);
        self.locals = Vec::from_iter(self.open_sources.iter().copied());
        if running.count() > 1 {
            let others = (self.served.iter()).filter(|local| !self.open_sources.contains(local));
            (self.locals).extend(others.filter(|local| is_global(**local)));
        }
        self.routed.clear();
        if !self.locals.is_empty() {
            self.routed.extend(netlink.routed_networks()?);
        }
        let everywhere = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        self.follow_routes(
            hops,
            netlink,
            links,
            &everywhere.map(|address| IpNet::new_assert(address, 0)),
        )
    }

    /// Asks again for these networks and those within them.
    pub fn follow_routes(
        &mut self,
        hops: &Hops,
        netlink: &mut Netlink,
        links: &[Link],
        changed: &[IpNet],
    ) -> Result<(), Error> {
        if !self.locals.is_empty() {
            self.routed.extend(changed);
        }
        if self.routed.len() * self.locals.len() > MAX_NETWORKS as usize {
            self.locals
                .retain(|local| self.open_sources.contains(local));
        }
        // If that is still too many, the widest networks lead to the most destinations.
        let mut widest = Vec::from_iter(&self.routed);
        widest.sort_by_key(|network| network.prefix_len());
        widest.truncate(
            (MAX_NETWORKS as usize)
                .checked_div(self.locals.len())
                .unwrap_or(0),
        );
        let mut wanted = HashMap::new();
        for (network, local) in widest.into_iter().flat_map(|network| {
            let locals = self
                .locals
                .iter()
                .filter(|local| local.is_ipv4() == network.addr().is_ipv4());
            locals.map(move |local| (network, *local))
        }) {
            let key = NetworkKey::of(local, network.network(), network.prefix_len());
            let hop = if changed.iter().any(|outer| outer.contains(network)) {
                let route = self
                    .sample(network)
                    .map(|to| netlink.look_up(to, Some(local), None, links));
                route
                    .and_then(Result::ok)
                    .map(|route| hops.by_route(&route.next_hops[0]))
            } else {
                self.written.get(&key).copied()
            };
            wanted.extend(hop.map(|hop| (key, hop)));
        }
        self.write(wanted)
    }

    /// An address that has this network's own route.
    fn sample(&self, network: &IpNet) -> Option<IpAddr> {
        let number = |address| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        let (first, last): (u128, u128) = (number(network.network()), number(network.broadcast()));
        let spread = (1..=SAMPLES).map(|step| first + (last - first) / (SAMPLES + 1) * step);
        let samples =
            spread
                .chain((first..=last).take(SAMPLES as usize))
                .map(|bits| match network {
                    IpNet::V4(_) => IpAddr::from(Ipv4Addr::from_bits(bits as u32)),
                    IpNet::V6(_) => Ipv6Addr::from_bits(bits).into(),
                });
        let is_covered = |address: IpAddr| {
            let mut longer = network.prefix_len() + 1..=network.max_prefix_len();
            longer.any(|bits| {
                self.routed
                    .contains(&IpNet::new_assert(address, bits).trunc())
            })
        };
        samples
            .filter(|address| is_global(*address))
            .find(|address| !is_covered(*address))
    }

    fn write(&mut self, wanted: HashMap<(u32, NetworkKey), Hop>) -> Result<(), Error> {
        let key = |(bits, key): (u32, NetworkKey)| Key::new(bits, Raw(key));
        let stale = self.written.keys().filter(|key| !wanted.contains_key(key));
        for entry in Vec::from_iter(stale.copied()) {
            self.map.remove(&key(entry)).doing("delete from a map")?;
            self.written.remove(&entry);
        }
        for (entry, hop) in wanted {
            if self.written.get(&entry) != Some(&hop) {
                self.map
                    .insert(&key(entry), Raw(hop), 0)
                    .doing("write a map")?;
                self.written.insert(entry, hop);
            }
        }
        Ok(())
    }
}

fn is_global(address: IpAddr) -> bool {
    let is_link_local = matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    !(address.is_loopback() || address.is_multicast() || is_link_local)
}
