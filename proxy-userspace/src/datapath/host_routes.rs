//! Host routes for a routing daemon to export, which must not outlive this process.
//!
//! A route goes with its device. A tun device would go with the process, but a container has no
//! `/dev/net/tun`. So the device is a veth, whose peer lies in a network namespace that only this
//! process holds open. When the process dies, the kernel removes namespace, pair and routes.

use std::{fs::File, io, net::IpAddr, os::fd::AsRawFd};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    link::{
        AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoKind, InfoVeth, LinkAttribute,
        LinkFlags, LinkInfo, LinkMessage,
    },
    route::{RouteAttribute, RouteMessage, RouteProtocol, RouteScope, RouteType},
};

use super::{
    error::{Doing, Error},
    network::{Netlink, family, new_netns},
};

/// The name of both ends.
pub(super) const DEVICE: &str = "outfall-route";
/// The largest, so that nothing takes the device for the node's narrowest link.
const MTU: u32 = 65_535;

/// Calls block, and so does dropping it, which removes the routes.
#[derive(Default)]
pub struct HostRoutes {
    pair: Option<Pair>,
}

impl HostRoutes {
    /// Makes these the only routes, and leaves alone those that are in place.
    pub fn set(&mut self, table: u32, addresses: &[IpAddr]) -> Result<(), Error> {
        let pair = match &mut self.pair {
            Some(pair) => pair,
            none => none.insert(Pair::open()?),
        };
        pair.ensure()?;
        let route = |address: &IpAddr| route(table, *address, pair.index);
        pair.set_routes(addresses.iter().map(route).collect())
    }
}

struct Pair {
    node: Netlink,
    /// In the peer's namespace.
    peer: Netlink,
    peer_namespace: File,
    /// Of the node's end, once it has been made.
    index: u32,
    routes: Vec<RouteMessage>,
}

impl Pair {
    fn open() -> Result<Self, Error> {
        let (peer_namespace, peer) =
            new_netns(Netlink::open).doing("make a network namespace for the host routes")?;
        Ok(Self {
            node: Netlink::open()?,
            peer: peer?,
            peer_namespace,
            index: 0,
            routes: Vec::new(),
        })
    }

    /// Asks the peer, which exists and has a carrier only while the node's end is there and up.
    fn ensure(&mut self) -> Result<(), Error> {
        let links = self.peer.links()?;
        match links.iter().find(|link| link.name == DEVICE) {
            Some(peer) if peer.running => return Ok(()),
            Some(_) => {}
            None => self.create().doing(&format!("make the device {DEVICE}"))?,
        }
        let action = format!("set up {DEVICE}");
        self.index = nix::net::if_::if_nametoindex(DEVICE).doing(&action)?;
        set_up(&mut self.peer).doing(&action)?;
        set_up(&mut self.node).doing(&action)
    }

    fn create(&mut self) -> io::Result<()> {
        let namespace = LinkAttribute::NetNsFd(self.peer_namespace.as_raw_fd());
        let peer = device([LinkAttribute::Mtu(MTU), namespace]);
        let veth = LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Veth),
            LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer))),
        ]);
        let request = Message::NewLink(device([LinkAttribute::Mtu(MTU), veth]));
        match self.node.request(request, NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(io::Error::other(
                "the name is taken, as it is for a moment after an earlier process has ended",
            )),
            result => result.map(drop),
        }
    }

    fn set_routes(&mut self, wanted: Vec<RouteMessage>) -> Result<(), Error> {
        for old in self.routes.iter().filter(|old| !wanted.contains(old)) {
            match self.node.request(Message::DelRoute(old.clone()), 0) {
                Err(error) if !matches!(error.raw_os_error(), Some(libc::ESRCH | libc::ENODEV)) => {
                    return Err(error).doing("remove a host route");
                }
                _ => {}
            }
        }
        self.routes = wanted;
        for route in &self.routes {
            // Without NLM_F_EXCL only the very same route counts as being there, and not another's.
            match (self.node).request(Message::NewRoute(route.clone()), NLM_F_CREATE) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                    return Err(error).doing("add a host route");
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// The kernel takes its time over a namespace, and tells a daemon nothing of the IPv4 routes that
/// go with a device. So the routes are removed first.
impl Drop for Pair {
    fn drop(&mut self) {
        if let Err(error) = self.set_routes(Vec::new()) {
            tracing::warn!("{error}");
        }
        // By the peer, which is certainly ours. If this fails, the pair goes with the namespace.
        let _ = self.peer.request(Message::DelLink(device([])), 0);
    }
}

fn device(attributes: impl Into<Vec<LinkAttribute>>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes = attributes.into();
    (message.attributes).push(LinkAttribute::IfName(DEVICE.into()));
    message
}

fn set_up(netlink: &mut Netlink) -> io::Result<()> {
    let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
    let request = device([LinkAttribute::AfSpecUnspec(vec![no_address])]);
    // Refused by a kernel without IPv6, which then makes no link-local address either.
    let _ = netlink.request(Message::SetLink(request), 0);

    let (mut request, flags) = (device([]), LinkFlags::Up | LinkFlags::Noarp);
    (request.header.flags, request.header.change_mask) = (flags, flags);
    netlink.request(Message::SetLink(request), 0).map(drop)
}

/// Daemons pass over routes of the protocol `kernel`, and take `static` ones.
fn route(table: u32, to: IpAddr, interface: u32) -> RouteMessage {
    let mut route = RouteMessage::default();
    let header = &mut route.header;
    header.address_family = family(to);
    header.destination_prefix_length = if to.is_ipv4() { 32 } else { 128 };
    (header.kind, header.scope) = (RouteType::Unicast, RouteScope::Link);
    header.protocol = RouteProtocol::Static;
    route.attributes = vec![
        RouteAttribute::Table(table),
        RouteAttribute::Destination(to.into()),
        RouteAttribute::Oif(interface),
    ];
    route
}
