//! The veth pair.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressMessage, AddressScope},
    link::{
        AfSpecInet, AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InetDevConf, InfoData, InfoKind,
        InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
    },
};

use crate::datapath::{
    error::{Doing, Error},
    network::{Link, LinkAddress, Netlink},
};

/// Without ARP a device sends to its own address, so both ends have the same.
const MAC: [u8; 6] = *b"\x02outfa";
const ALIAS: &str = "Outfall: brings this node's clients to the gateway";
/// `rp_filter` is strict on a device with no address, whatever its setting. Strict would do for
/// TCP and UDP, whose reverse lookup meets our rule, but would drop our ICMP errors.
pub const TOKEN_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 15, 161, 1));
/// The higher of a device's setting and the one for all applies, and loose is the highest.
const LOOSE: i32 = 2;
/// With less, the kernel takes IPv6 off the device.
const SMALLEST_MTU: u32 = 1280;
const LARGEST_MTU: u32 = 65_535;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// Where the node's routes lead, and where replies reach its stack.
    Near,
    /// Where the program is.
    Far,
}

impl End {
    pub(super) const BOTH: [Self; 2] = [Self::Near, Self::Far];

    pub fn name(self) -> &'static str {
        match self {
            Self::Near => "outfall-node",
            Self::Far => "outfall-hook",
        }
    }

    /// A name alone proves nothing. The link address is there from the first instant, and the
    /// alias stays if someone changes it.
    pub fn of(link: &Link) -> Option<Self> {
        let end = Self::BOTH.into_iter().find(|end| end.name() == link.name);
        end.filter(|_| link.mac == MAC || link.alias == ALIAS)
    }

    pub fn find(self, links: &[Link]) -> Option<&Link> {
        links.iter().find(|link| Self::of(link) == Some(self))
    }
}

/// True if it changed anything.
pub fn ensure(
    netlink: &mut Netlink,
    links: &[Link],
    assigned: &[LinkAddress],
) -> Result<bool, Error> {
    let mtu = mtu(links);
    let is_missing = End::BOTH.iter().any(|end| end.find(links).is_none());
    let renewed;
    let links = if is_missing {
        remove(netlink)?;
        create(netlink)?;
        renewed = netlink.links()?;
        &renewed
    } else {
        links
    };
    let mut changed = false;
    for link in links.iter().filter(|link| End::of(link).is_some()) {
        let action = format!("set up {}", link.name);
        let is_token =
            |own: &LinkAddress| (own.interface, own.address) == (link.index, TOKEN_ADDRESS);
        if !assigned.iter().any(is_token) {
            add_token(netlink, link).doing(&action)?;
        }
        if !is_set_up(link, mtu) {
            set_up(netlink, link, mtu).doing(&action)?;
            changed = true;
        }
    }
    Ok(changed)
}

pub fn remove(netlink: &mut Netlink) -> Result<bool, Error> {
    let links = netlink.links()?;
    let Some(link) = links.iter().find(|link| End::of(link).is_some()) else {
        return Ok(false);
    };
    let removal = netlink.request(Message::DelLink(message(link.index, [])), 0);
    removal.doing(&format!("remove {}", link.name))?;
    Ok(true)
}

/// That of the narrowest link, since the programs never see the ICMP error that the node itself
/// raises for a reply which does not fit a Pod's link.
fn mtu(links: &[Link]) -> u32 {
    let others = links
        .iter()
        .filter(|link| link.running && End::of(link).is_none());
    let narrowest = others.map(|link| link.mtu).min().unwrap_or(LARGEST_MTU);
    narrowest.clamp(SMALLEST_MTU, LARGEST_MTU)
}

fn message(index: u32, attributes: impl Into<Vec<LinkAttribute>>) -> LinkMessage {
    let mut message = LinkMessage::default();
    (message.header.index, message.attributes) = (index, attributes.into());
    message
}

fn create(netlink: &mut Netlink) -> Result<(), Error> {
    let [mut near, far] = End::BOTH.map(|end| {
        let name = LinkAttribute::IfName(end.name().into());
        message(0, [name, LinkAttribute::Address(MAC.into())])
    });
    near.attributes.push(LinkAttribute::LinkInfo(vec![
        LinkInfo::Kind(InfoKind::Veth),
        LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(far))),
    ]));
    let [near_name, far_name] = End::BOTH.map(End::name);
    match netlink.request(Message::NewLink(near), NLM_F_CREATE | NLM_F_EXCL) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(Error::HostNetwork(
            format!("another's interface is named {near_name} or {far_name}; rename it"),
        )),
        result => result.map(drop).doing("make a veth pair"),
    }
}

fn is_set_up(link: &Link, mtu: u32) -> bool {
    let ipv4 = link.ipv4;
    (link.running && link.no_arp)
        && (link.mtu, link.mac, link.alias.as_str()) == (mtu, MAC, ALIAS)
        && (ipv4.accept_local, ipv4.forwarding, ipv4.rp_filter) == (1, 1, LOOSE)
}

/// By netlink, since a container's `/proc/sys` is read-only.
fn set_up(netlink: &mut Netlink, link: &Link, mtu: u32) -> io::Result<()> {
    let mut set = |spec| {
        let request = message(link.index, [LinkAttribute::AfSpecUnspec(vec![spec])]);
        netlink.request(Message::SetLink(request), 0)
    };
    let mut ipv4 = InetDevConf::default();
    (ipv4.accept_local, ipv4.forwarding, ipv4.rp_filter) = (1, 1, LOOSE);
    set(AfSpecUnspec::Inet(vec![AfSpecInet::DevConfRequest(ipv4)]))?;
    // Refused by a kernel without IPv6, which then makes no link-local address either.
    let no_address = AfSpecInet6::AddrGenMode(In6AddrGenMode::None);
    let _ = set(AfSpecUnspec::Inet6(vec![no_address]));

    let mut attributes = vec![
        LinkAttribute::Mtu(mtu),
        LinkAttribute::IfAlias(ALIAS.into()),
    ];
    attributes.extend((link.mac != MAC).then(|| LinkAttribute::Address(MAC.into())));
    let mut request = message(link.index, attributes);
    let flags = LinkFlags::Up | LinkFlags::Noarp;
    (request.header.flags, request.header.change_mask) = (flags, flags);
    netlink.request(Message::SetLink(request), 0).map(drop)
}

fn add_token(netlink: &mut Netlink, link: &Link) -> io::Result<()> {
    let mut request = AddressMessage::default();
    let header = &mut request.header;
    (header.family, header.prefix_len) = (AddressFamily::Inet, 32);
    (header.index, header.scope) = (link.index, AddressScope::Host);
    request.attributes = vec![AddressAttribute::Local(TOKEN_ADDRESS)];
    netlink.create(Message::NewAddress(request))
}
