//! The kernel's ARP and neighbour discovery tables.

use std::{collections::HashMap, io, net::IpAddr};

use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    neighbour::{
        NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
    },
};

use super::{Netlink, netlink::family};
use crate::datapath::error::{Doing, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub mac: [u8; 6],
    /// The kernel would check the address at its next use.
    pub stale: bool,
}

/// The neighbours whose link address is known, by interface and IP address.
pub type Neighbours = HashMap<(u32, IpAddr), Neighbour>;

impl Netlink {
    pub fn neighbours(&mut self) -> Result<Neighbours, Error> {
        let replies = self
            .dump(&Message::GetNeighbour(NeighbourMessage::default()))
            .doing("list neighbours")?;
        let entries = replies.into_iter().filter_map(|reply| match reply {
            Message::NewNeighbour(message) => entry(message),
            _ => None,
        });
        Ok(entries.collect())
    }

    /// Has the kernel check a neighbour as if it had sent a packet there, which ours bypass.
    pub fn revalidate(&mut self, interface: u32, address: IpAddr) -> io::Result<()> {
        let mut message = NeighbourMessage::default();
        message.header.family = family(address);
        message.header.ifindex = interface;
        message.header.flags = NeighbourFlags::Use;
        message
            .attributes
            .push(NeighbourAttribute::Destination(match address {
                IpAddr::V4(address) => NeighbourAddress::Inet(address),
                IpAddr::V6(address) => NeighbourAddress::Inet6(address),
            }));
        self.request(Message::NewNeighbour(message), 0).map(drop)
    }
}

fn entry(message: NeighbourMessage) -> Option<((u32, IpAddr), Neighbour)> {
    let (mut address, mut mac) = (None, None);
    // The kernel leaves the link address out of an entry that is not valid.
    for attribute in message.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => {
                address = Some(ip.into())
            }
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => {
                address = Some(ip.into())
            }
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok(),
            _ => {}
        }
    }
    let stale = message.header.state == NeighbourState::Stale;
    Some((
        (message.header.ifindex, address?),
        Neighbour { mac: mac?, stale },
    ))
}
