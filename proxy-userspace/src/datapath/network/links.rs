//! Interfaces and their addresses.

use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{DefaultNla, Nla};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
    link::{
        AfSpecInet, AfSpecUnspec, InetDevConf, InfoKind, LinkAttribute, LinkExtentMask, LinkFlags,
        LinkInfo, LinkLayerType, LinkMessage,
    },
};

use super::{Netlink, gro::is_gro_device};
use crate::datapath::{
    error::{Doing, Error},
    kernel::Framing,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    /// For people: bytes that are not UTF-8 are escaped. Ask the kernel by `index`.
    pub name: String,
    pub mtu: u32,
    pub mac: [u8; 6],
    pub framing: Framing,
    /// Up, and with a carrier.
    pub running: bool,
    /// Neighbours need no link address here.
    pub no_arp: bool,
    /// Whether it carries traffic in its own right. Loopback does not, nor a port of a bridge or
    /// bond, nor the stand-in that the kernel keeps for each kind of IP tunnel.
    pub ordinary: bool,
    /// A veth or a bridge, as network plugins make them.
    pub may_lead_to_pods: bool,
    pub alias: String,
    /// Its settings under `net.ipv4.conf`.
    pub ipv4: InetDevConf,
}

pub struct LinkAddress {
    pub interface: u32,
    pub address: IpAddr,
    pub prefix: u8,
    pub global: bool,
    /// Not yet checked for duplicates, or found to be one.
    pub tentative: bool,
}

impl LinkAddress {
    pub fn network(&self) -> IpNet {
        IpNet::new(self.address, self.prefix).unwrap_or(self.address.into())
    }
}

/// The addresses of all interfaces. glibc's `getifaddrs` lists the links too, and never returns
/// when one of them is too large for its request.
pub fn assigned_addresses() -> Result<Vec<IpAddr>, Error> {
    let assigned = Netlink::open()?.addresses()?;
    Ok(assigned.iter().map(|entry| entry.address).collect())
}

impl Netlink {
    /// Those that can carry packets.
    pub fn links(&mut self) -> Result<Vec<Link>, Error> {
        let mut request = LinkMessage::default();
        // Only with a mask does the kernel make room for its largest link.
        request.attributes = vec![LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats])];
        let replies = self
            .dump(&Message::GetLink(request))
            .doing("list interfaces")?;
        Ok(links(replies).filter(|link| !is_gro_device(link)).collect())
    }

    pub(super) fn link_named(&mut self, name: &str) -> Result<Option<Link>, Error> {
        let mut request = LinkMessage::default();
        request.attributes = vec![LinkAttribute::IfName(name.into())];
        match self.request(Message::GetLink(request), 0) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            replies => Ok(links(replies.doing(&format!("look for {name}"))?).next()),
        }
    }

    pub fn addresses(&mut self) -> Result<Vec<LinkAddress>, Error> {
        let replies = self
            .dump(&Message::GetAddress(AddressMessage::default()))
            .doing("list addresses")?;
        let addresses = replies.into_iter().filter_map(|reply| match reply {
            Message::NewAddress(message) => address(&message),
            _ => None,
        });
        Ok(addresses.collect())
    }
}

fn links(replies: Vec<Message>) -> impl Iterator<Item = Link> {
    replies.into_iter().filter_map(|reply| match reply {
        Message::NewLink(message) => Some(link(message)),
        _ => None,
    })
}

fn link(message: LinkMessage) -> Link {
    let (flags, kind) = (message.header.flags, message.header.link_layer_type);
    let framed = matches!(kind, LinkLayerType::Ether | LinkLayerType::Loopback);
    let mut link = Link {
        index: message.header.index,
        name: String::new(),
        mtu: 0,
        mac: [0; 6],
        framing: if framed {
            Framing::Ethernet
        } else {
            Framing::Bare
        },
        running: flags.contains(LinkFlags::Up | LinkFlags::LowerUp),
        no_arp: flags.contains(LinkFlags::Noarp),
        ordinary: match kind {
            LinkLayerType::Loopback => false,
            LinkLayerType::Ether | LinkLayerType::None => true,
            _ => flags.contains(LinkFlags::Up),
        },
        may_lead_to_pods: false,
        alias: String::new(),
        ipv4: InetDevConf::default(),
    };
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Other(raw) if raw.kind() == libc::IFLA_IFNAME => {
                link.name = escaped(&raw)
            }
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Address(bytes) => link.mac = bytes.try_into().unwrap_or_default(),
            LinkAttribute::Controller(_) => link.ordinary = false,
            LinkAttribute::IfAlias(alias) => link.alias = alias,
            LinkAttribute::LinkInfo(infos) => {
                let is_virtual =
                    |info| matches!(info, LinkInfo::Kind(InfoKind::Veth | InfoKind::Bridge));
                link.may_lead_to_pods = infos.into_iter().any(is_virtual);
            }
            LinkAttribute::AfSpecUnspec(specs) => link.ipv4 = ipv4(&specs).unwrap_or_default(),
            _ => {}
        }
    }
    link
}

fn escaped(text: &DefaultNla) -> String {
    let mut bytes = vec![0; text.value_len()];
    text.emit_value(&mut bytes);
    bytes.pop_if(|last| *last == 0);
    bytes.escape_ascii().to_string()
}

fn ipv4(specs: &[AfSpecUnspec]) -> Option<InetDevConf> {
    specs.iter().find_map(|spec| match spec {
        AfSpecUnspec::Inet(parts) => parts.iter().find_map(|part| match part {
            AfSpecInet::DevConf(settings) => Some(*settings),
            _ => None,
        }),
        _ => None,
    })
}

fn address(message: &AddressMessage) -> Option<LinkAddress> {
    let mut found = None;
    for attribute in &message.attributes {
        match attribute {
            // On a point-to-point link `Address` is the peer's, and `Local` ours.
            AddressAttribute::Local(address) => found = Some(*address),
            AddressAttribute::Address(address) => found = found.or(Some(*address)),
            _ => {}
        }
    }
    Some(LinkAddress {
        interface: message.header.index,
        address: found?,
        prefix: message.header.prefix_len,
        global: message.header.scope == AddressScope::Universe,
        tentative: message.header.flags.contains(AddressHeaderFlags::Tentative),
    })
}
