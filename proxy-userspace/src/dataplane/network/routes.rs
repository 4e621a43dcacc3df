//! Asks the kernel how it would reach an address.

use std::net::IpAddr;

use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteType, RouteVia},
};

use super::{Link, LinkAddress, Netlink, netlink::family};
use crate::{
    dataplane::error::{Doing, Error},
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
    /// The way of a Service to one of its targets, in a namespace that has `assigned`.
    pub fn of(
        service: &Service,
        target: IpAddr,
        assigned: &[LinkAddress],
    ) -> Result<Self, NoRoute> {
        let from = service.source_for(target);
        let is_usable = |it: &LinkAddress| Some(it.address) == from && !it.tentative;
        match from {
            None if !service.source_addresses.is_empty() => Err(NoRoute::SourceFamily(target)),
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
    pub link: Link,
    pub source: IpAddr,
    /// The gateway, or the target itself.
    pub neighbour: IpAddr,
    pub mtu: u32,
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
    pub fn route(&mut self, to: &Destination, links: &[Link]) -> Result<Route, NoRoute> {
        let (target, via) = (to.target, to.via.as_deref());
        let mut request = RouteMessage::default();
        request.header.address_family = family(target);
        request.header.destination_prefix_length = if target.is_ipv4() { 32 } else { 128 };
        request
            .attributes
            .push(RouteAttribute::Destination(target.into()));
        if let Some(source) = to.from {
            request.header.source_prefix_length = request.header.destination_prefix_length;
            request
                .attributes
                .push(RouteAttribute::Source(source.into()));
        }
        if let Some(name) = via {
            let link = links.iter().find(|link| link.name == name && link.running);
            let link = link.ok_or_else(|| NoRoute::Interface(name.to_owned()))?;
            request.attributes.push(RouteAttribute::Oif(link.index));
        }
        let refused = |cause: &str| NoRoute::Refused(target, cause.to_owned());
        let reply = match self
            .request(Message::GetRoute(request), 0)
            .map(|mut replies| replies.pop())
        {
            Ok(Some(Message::NewRoute(reply))) => reply,
            Ok(_) => return Err(refused("the kernel gave no answer")),
            Err(error) => return Err(refused(&error.to_string())),
        };
        match reply.header.kind {
            RouteType::Unicast => {}
            RouteType::Local => return Err(NoRoute::Own(target)),
            _ => return Err(refused("it is not a unicast address")),
        }

        let (mut link, mut source, mut neighbour, mut mtu) = (None, None, target, u32::MAX);
        for attribute in reply.attributes {
            match attribute {
                RouteAttribute::Oif(index) => link = links.iter().find(|link| link.index == index),
                RouteAttribute::PrefSource(address) => source = ip(&address),
                RouteAttribute::Gateway(address) => neighbour = ip(&address).unwrap_or(target),
                RouteAttribute::Via(RouteVia::Inet6(address)) => neighbour = address.into(),
                RouteAttribute::Metrics(metrics) => mtu = route_mtu(&metrics),
                _ => {}
            }
        }
        let link = link.ok_or_else(|| refused("its interface has gone"))?;
        if via.is_some_and(|name| name != link.name) {
            return Err(refused("the route leaves by another interface than `via`"));
        }
        if !link.running {
            return Err(NoRoute::Interface(link.name.clone()));
        }
        let source = (to.from.or(source))
            .filter(|source| is_routable(*source))
            .ok_or(NoRoute::Source(target))?;
        Ok(Route {
            link: link.clone(),
            source,
            neighbour,
            mtu: mtu.min(link.mtu),
        })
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
