//! Asks the kernel how it would reach an address.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    route::{
        RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHopFlags,
        RouteType, RouteVia,
    },
};

use super::{Link, LinkAddress, Netlink, netlink::family};
use crate::{
    datapath::error::{Doing, Error},
    model::settings::Service,
};

/// What a route is asked for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    pub target: IpAddr,
    /// The only interface that may lead there.
    pub via: Option<String>,
    /// The source address, if the route is not to choose it.
    pub from: Option<IpAddr>,
}

impl Destination {
    /// The way of a Service to one of its targets, in a namespace that has `assigned`. A floating
    /// source is none of those, and plays no part in the route.
    pub fn of(
        service: &Service,
        target: IpAddr,
        assigned: &[LinkAddress],
        is_floating: bool,
    ) -> Result<Self, NoRoute> {
        let from = service.source_for(target).filter(|_| !is_floating);
        let is_usable = |own: &LinkAddress| Some(own.address) == from && !own.tentative;
        match from {
            None if !is_floating && !service.source_addresses.is_empty() => {
                Err(NoRoute::SourceFamily(target))
            }
            Some(source) if !assigned.iter().any(is_usable) => Err(NoRoute::SourceAbsent(source)),
            _ => Ok(Self {
                target,
                via: service.via.clone(),
                from,
            }),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// That of the first next hop.
    pub link: Link,
    pub source: IpAddr,
    /// Several if the kernel spreads flows over a multipath route.
    pub next_hops: Vec<NextHop>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub interface: u32,
    /// The gateway, or the destination itself.
    pub neighbour: IpAddr,
    pub mtu: u32,
    pub weight: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRoute {
    #[error("the interface {0} is missing or down")]
    Interface(String),
    #[error("no route to {0}: {1}")]
    Refused(IpAddr, String),
    #[error("{0} is an address of the proxy itself")]
    Own(IpAddr),
    #[error("the proxy has no address from which to reach {0}")]
    Source(IpAddr),
    #[error("its sourceAddress {0} is not an address of the proxy")]
    SourceAbsent(IpAddr),
    #[error("it has no sourceAddress of the family of {0}")]
    SourceFamily(IpAddr),
}

impl Netlink {
    /// The route to a target.
    pub fn route(&mut self, to: &Destination, links: &[Link]) -> Result<Route, NoRoute> {
        let named = |name: &String| {
            let link = links.iter().find(|link| link.name == *name && link.running);
            link.ok_or_else(|| NoRoute::Interface(name.clone()))
        };
        let via = to.via.as_ref().map(named).transpose()?;
        let route = self.look_up(to.target, to.from, via, links)?;
        if !is_routable(route.source) {
            return Err(NoRoute::Source(to.target));
        }
        Ok(route)
    }

    /// The route to any address. Its source is unspecified if the kernel has none to offer.
    pub fn look_up(
        &mut self,
        to: IpAddr,
        from: Option<IpAddr>,
        via: Option<&Link>,
        links: &[Link],
    ) -> Result<Route, NoRoute> {
        let mut request = route_request(to, from, via);
        let mut reply = self.get_route(to, request.clone());
        // IPv4 routes nothing from an address that the namespace lacks, such as a floating one.
        if reply.is_err() && from.is_some_and(|from| !self.is_own(from)) {
            request = route_request(to, None, via);
            reply = self.get_route(to, request.clone());
        }
        let reply = reply?;

        let refused = |cause: &str| NoRoute::Refused(to, cause.to_owned());
        let (mut interface, mut source, mut mtu) = (0, from, u32::MAX);
        for attribute in &reply.attributes {
            match attribute {
                RouteAttribute::Oif(index) => interface = *index,
                RouteAttribute::PrefSource(address) => source = source.or(ip(address)),
                RouteAttribute::Metrics(metrics) => mtu = route_mtu(metrics),
                _ => {}
            }
        }
        let mut ways = Vec::new();
        if via.is_none() && hashes_ports(to) {
            request.header.flags = RouteFlags::FibMatch;
            ways = multipath(self.get_route(to, request)?);
            ways.retain(|way| links.iter().any(|link| link.index == way.0 && link.running));
        }
        if ways.is_empty() {
            ways.push((interface, 1, reply.attributes));
        }

        let (mut first, mut next_hops) = (None, Vec::new());
        for (interface, weight, attributes) in ways {
            let link = links.iter().find(|link| link.index == interface);
            let link = link.ok_or_else(|| refused("its interface has gone"))?;
            if via.is_some_and(|via| via.index != link.index) {
                return Err(refused("the route leaves by another interface than `via`"));
            } else if !link.running {
                return Err(NoRoute::Interface(link.name.clone()));
            } else if attributes
                .iter()
                .any(|attribute| matches!(attribute, RouteAttribute::EncapType(_)))
            {
                return Err(refused(
                    "the route has an `encap`, which Outfall cannot apply",
                ));
            }
            first.get_or_insert(link);
            next_hops.push(NextHop {
                interface,
                neighbour: gateway(&attributes).unwrap_or(to),
                mtu: mtu.min(link.mtu),
                weight,
            });
        }
        Ok(Route {
            link: first.ok_or_else(|| refused("it has no next hop"))?.clone(),
            source: source.unwrap_or(Ipv4Addr::UNSPECIFIED.into()),
            next_hops,
        })
    }

    fn is_own(&mut self, address: IpAddr) -> bool {
        let reply = self.get_route(address, route_request(address, None, None));
        matches!(reply, Err(NoRoute::Own(_)))
    }

    pub(super) fn get_route(
        &mut self,
        to: IpAddr,
        request: RouteMessage,
    ) -> Result<RouteMessage, NoRoute> {
        let refused = |cause: &str| NoRoute::Refused(to, cause.to_owned());
        let replies = self.request(Message::GetRoute(request), 0);
        match replies.map_err(|error| refused(&error.to_string()))?.pop() {
            Some(Message::NewRoute(reply)) => match reply.header.kind {
                RouteType::Unicast => Ok(reply),
                RouteType::Local => Err(NoRoute::Own(to)),
                _ => Err(refused("it is not a unicast address")),
            },
            _ => Err(refused("the kernel gave no answer")),
        }
    }

    /// The destinations of the routes in all tables, but for the default routes.
    pub fn routed_networks(&mut self) -> Result<Vec<IpNet>, Error> {
        let routes = self.dump(&Message::GetRoute(RouteMessage::default()));
        let network = |message| {
            let Message::NewRoute(RouteMessage {
                header, attributes, ..
            }) = message
            else {
                return None;
            };
            attributes.iter().find_map(|attribute| match attribute {
                RouteAttribute::Destination(to) => {
                    IpNet::new(ip(to)?, header.destination_prefix_length).ok()
                }
                _ => None,
            })
        };
        Ok(routes
            .doing("list routes")?
            .into_iter()
            .filter_map(network)
            .collect())
    }

    /// The global addresses of the default route's interface, or of all if there is no such route.
    pub fn default_addresses(&mut self) -> Result<Vec<IpAddr>, Error> {
        let routes = self
            .dump(&Message::GetRoute(RouteMessage::default()))
            .doing("list routes")?;
        let interface = routes.iter().find_map(|route| match route {
            Message::NewRoute(route) => default_interface(route),
            _ => None,
        });
        let addresses = self.addresses()?.into_iter();
        let chosen = addresses
            .filter(|entry| entry.global && interface.is_none_or(|index| index == entry.interface));
        Ok(chosen.map(|entry| entry.address).collect())
    }
}

pub(super) fn route_request(to: IpAddr, from: Option<IpAddr>, via: Option<&Link>) -> RouteMessage {
    let mut request = RouteMessage::default();
    request.header.address_family = family(to);
    request.header.destination_prefix_length = if to.is_ipv4() { 32 } else { 128 };
    (request.attributes).push(RouteAttribute::Destination(to.into()));
    if let Some(source) = from {
        request.header.source_prefix_length = request.header.destination_prefix_length;
        (request.attributes).push(RouteAttribute::Source(source.into()));
    }
    (request.attributes).extend(via.map(|link| RouteAttribute::Oif(link.index)));
    request
}

/// Whether the kernel spreads the flows to one address over the next hops of a multipath route.
fn hashes_ports(to: IpAddr) -> bool {
    let family = if to.is_ipv4() { "ipv4" } else { "ipv6" };
    let policy = fs::read_to_string(format!("/proc/sys/net/{family}/fib_multipath_hash_policy"));
    // Policies 0 and 2 go by the addresses alone.
    policy.is_ok_and(|policy| matches!(policy.trim(), "1" | "3"))
}

/// The interface, weight and attributes of each live next hop, if the route has several.
fn multipath(route: RouteMessage) -> Vec<(u32, u32, Vec<RouteAttribute>)> {
    let hops = route
        .attributes
        .into_iter()
        .flat_map(|attribute| match attribute {
            RouteAttribute::MultiPath(hops) => hops,
            _ => Vec::new(),
        });
    hops.filter(|hop| !hop.flags.contains(RouteNextHopFlags::Dead))
        .map(|hop| (hop.interface_index, u32::from(hop.hops) + 1, hop.attributes))
        .collect()
}

pub(super) fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip(address),
        RouteAttribute::Via(RouteVia::Inet6(address)) => Some((*address).into()),
        _ => None,
    })
}

fn default_interface(route: &RouteMessage) -> Option<u32> {
    let header = &route.header;
    if header.destination_prefix_length != 0
        || header.kind != RouteType::Unicast
        || header.table != libc::RT_TABLE_MAIN
    {
        return None;
    }
    route
        .attributes
        .iter()
        .find_map(|attribute| match attribute {
            RouteAttribute::Oif(index) => Some(*index),
            _ => None,
        })
}

fn route_mtu(metrics: &[RouteMetric]) -> u32 {
    let mtu = metrics.iter().find_map(|metric| match metric {
        RouteMetric::Mtu(mtu) if *mtu != 0 => Some(*mtu),
        _ => None,
    });
    mtu.unwrap_or(u32::MAX)
}

/// With nothing better, the kernel offers a source that no reply could reach.
fn is_routable(source: IpAddr) -> bool {
    let link_local = matches!(source, IpAddr::V6(address) if address.is_unicast_link_local());
    !(source.is_unspecified() || source.is_loopback() || link_local)
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}
