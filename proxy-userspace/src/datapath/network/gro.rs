//! VXLAN devices that carry nothing.
//!
//! The kernel merges the segments inside wrapped packets (GRO) only for a port that a tunnel's
//! socket has. On a proxy the programs take the merged packets first, and on a Pod's node they are
//! forwarded. A device filters by VNI and has none, so whatever does reach its socket is dropped.

use std::{fs::File, os::fd::AsRawFd};

use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    link::{InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage},
};
use proxy_common::tunnel;

use super::{Link, Netlink, new_netns};
use crate::datapath::error::{Doing, Error};

const NAME: &str = "outfall-gro";
const MAC: [u8; 6] = *b"\x02outfg";
/// Too small for IPv6, so the device gets no link-local address.
const MTU: u32 = 576;

pub(super) fn is_gro_device(link: &Link) -> bool {
    link.name == NAME && link.mac == MAC
}

fn device(port: u16, is_gpe: bool, attribute: LinkAttribute) -> Message {
    let mut vxlan = vec![
        InfoVxlan::Port(port),
        InfoVxlan::CollectMetadata(true),
        InfoVxlan::Vnifilter(true),
        InfoVxlan::Learning(false),
    ];
    vxlan.extend(is_gpe.then_some(InfoVxlan::Gpe));
    let mut link = LinkMessage::default();
    (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
    link.attributes = vec![
        LinkAttribute::IfName(NAME.into()),
        LinkAttribute::Mtu(MTU),
        LinkAttribute::LinkInfo(vec![
            LinkInfo::Kind(InfoKind::Vxlan),
            LinkInfo::Data(InfoData::Vxlan(vxlan)),
        ]),
        attribute,
    ];
    Message::NewLink(link)
}

impl Netlink {
    /// A proxy's device, on the tunnel's port. It also makes the cards know that port.
    pub fn add_gro_device(&mut self) -> Result<(), Error> {
        let mac = LinkAttribute::Address(MAC.into());
        (self.create(device(tunnel::PORT.get(), false, mac)))
            .doing(&format!("make the device {NAME}"))
    }

    pub fn remove_gro_device(&mut self) -> Result<(), Error> {
        let Some(device) = self.link_named(NAME)?.filter(is_gro_device) else {
            return Ok(());
        };
        let mut link = LinkMessage::default();
        link.header.index = device.index;
        let removal = self.request(Message::DelLink(link), 0);
        removal.map(drop).doing(&format!("remove {NAME}"))
    }
}

/// A tunnel's socket for replies, on one port of this namespace.
///
/// Its device is in a namespace that only this value holds. So the node shows no device, and the
/// socket goes when this is dropped or the process dies.
pub struct GroSocket {
    _netns: File,
}

impl GroSocket {
    /// It is one for VXLAN-GPE, whose ports few cards take note of. Some are reset whenever a port
    /// of plain VXLAN comes or goes.
    pub fn open(port: u16) -> Result<Self, Error> {
        let (netns, ()) = new_netns(|| ()).doing("make a network namespace")?;
        let place = LinkAttribute::NetNsFd(netns.as_raw_fd());
        (Netlink::open()?.create(device(port, true, place)))
            .doing(&format!("open a tunnel's socket on port {port}"))?;
        Ok(Self { _netns: netns })
    }
}
