//! Routing rules that go by protocol or port. The next-hop cache has one route for an address, so a
//! target that such a rule leads elsewhere is refused.

use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    route::RouteAttribute,
    rule::{RuleAttribute, RuleMessage},
};

use super::{
    Destination, Link, Netlink, Route,
    routes::{gateway, route_request},
};
use crate::{
    datapath::error::{Doing, Error},
    model::{Protocol, settings::PortMapping},
};

impl Netlink {
    /// Whether there are any. Those of priority 0 lead a node's clients to the programs.
    pub fn has_port_rules(&mut self) -> Result<bool, Error> {
        let rules = self.dump(&Message::GetRule(RuleMessage::default()));
        let goes_by_port = |message: &Message| {
            use RuleAttribute::{DestinationPortRange, IpProtocol, Priority};
            let Message::NewRule(RuleMessage { attributes, .. }) = message else {
                return false;
            };
            let is_by_port =
                |it: &RuleAttribute| matches!(it, DestinationPortRange(_) | IpProtocol(_));
            attributes.iter().any(is_by_port)
                && attributes
                    .iter()
                    .any(|attribute| matches!(attribute, Priority(1..)))
        };
        Ok(rules.doing("list routing rules")?.iter().any(goes_by_port))
    }

    /// Whether the kernel would send to this port by the address's own `route`.
    pub fn routes_port_alike(
        &mut self,
        to: &Destination,
        port: &PortMapping,
        route: &Route,
    ) -> bool {
        let via: Option<&Link> = to.via.as_ref().map(|_| &route.link);
        let mut request = route_request(to.target, to.from, via);
        let protocol = match port.protocol {
            Protocol::Tcp => libc::IPPROTO_TCP,
            Protocol::Udp => libc::IPPROTO_UDP,
        };
        request.attributes.extend([
            RouteAttribute::IpProto(protocol as u8),
            RouteAttribute::Dport(port.target_port.get()),
        ]);
        self.get_route(to.target, request).is_ok_and(|reply| {
            let neighbour = gateway(&reply.attributes).unwrap_or(to.target);
            route.next_hops.iter().any(|hop| {
                hop.neighbour == neighbour
                    && reply
                        .attributes
                        .contains(&RouteAttribute::Oif(hop.interface))
            })
        })
    }
}
