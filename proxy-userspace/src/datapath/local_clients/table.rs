//! The two routing tables. A lookup for any address but the Pod's misses, and goes on to the next
//! rule. The routes go when the pair does.

use std::net::IpAddr;

use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    route::{RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType},
};

use crate::datapath::{
    error::{Doing, Error},
    network::{Link, Netlink, family},
};

/// Leads into the pair.
pub const INTO_PAIR: u32 = 0x0fa1_0001;
/// Delivers what the program at the far end has left to the node's own sockets.
pub const BACK_TO_NODE: u32 = 0x0fa1_0002;

pub fn fill(
    netlink: &mut Netlink,
    addresses: &[IpAddr],
    near: &Link,
    far: &Link,
) -> Result<(), Error> {
    for &address in addresses {
        let back = route(
            BACK_TO_NODE,
            address,
            far,
            RouteType::Local,
            RouteScope::Host,
        );
        let mut into = route(
            INTO_PAIR,
            address,
            near,
            RouteType::Unicast,
            RouteScope::Link,
        );
        // IPv6 prefers the destination as the source by itself.
        let source = RouteAttribute::PrefSource(address.into());
        into.attributes.extend(address.is_ipv4().then_some(source));
        for route in [back, into] {
            let added = netlink.create(Message::NewRoute(route));
            added.doing(&format!("route {address} through {}", near.name))?;
        }
    }
    Ok(())
}

/// Removes the routes for other addresses.
pub fn keep_only(netlink: &mut Netlink, addresses: &[IpAddr]) -> Result<(), Error> {
    let request = Message::GetRoute(RouteMessage::default());
    for reply in netlink.dump(&request).doing("list routes")? {
        let Message::NewRoute(route) = reply else {
            continue;
        };
        let has = |attribute| route.attributes.contains(&attribute);
        let is_ours =
            has(RouteAttribute::Table(INTO_PAIR)) || has(RouteAttribute::Table(BACK_TO_NODE));
        let is_for = |address: &IpAddr| has(RouteAttribute::Destination((*address).into()));
        if is_ours && !addresses.iter().any(is_for) {
            let removal = netlink.request(Message::DelRoute(route), 0);
            removal.doing("remove a route into the veth pair")?;
        }
    }
    Ok(())
}

fn route(table: u32, to: IpAddr, by: &Link, kind: RouteType, scope: RouteScope) -> RouteMessage {
    let mut route = RouteMessage::default();
    let header = &mut route.header;
    header.address_family = family(to);
    header.destination_prefix_length = if to.is_ipv4() { 32 } else { 128 };
    (header.kind, header.scope, header.protocol) = (kind, scope, RouteProtocol::Kernel);
    route.attributes = vec![
        RouteAttribute::Table(table),
        RouteAttribute::Destination(to.into()),
        RouteAttribute::Oif(by.index),
    ];
    route
}
