//! A VXLAN device on the tunnel's port, which carries nothing.
//!
//! The kernel merges the segments inside wrapped packets (GRO) only for a port that a tunnel's
//! socket has, and only then tells the cards of it. The programs take the merged packets first.
//! The device filters by VNI and has none, so whatever does reach its socket is dropped.

use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    link::{InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage},
};
use proxy_common::tunnel;

use super::{Link, Netlink};
use crate::datapath::error::{Doing, Error};

const NAME: &str = "outfall-gro";
const MAC: [u8; 6] = *b"\x02outfg";
/// Too small for IPv6, so the device gets no link-local address.
const MTU: u32 = 576;

pub(super) fn is_gro_device(link: &Link) -> bool {
    link.name == NAME && link.mac == MAC
}

impl Netlink {
    pub fn add_gro_device(&mut self) -> Result<(), Error> {
        let mut link = LinkMessage::default();
        (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        link.attributes = vec![
            LinkAttribute::IfName(NAME.into()),
            LinkAttribute::Address(MAC.into()),
            LinkAttribute::Mtu(MTU),
            LinkAttribute::LinkInfo(vec![
                LinkInfo::Kind(InfoKind::Vxlan),
                LinkInfo::Data(InfoData::Vxlan(vec![
                    InfoVxlan::Port(tunnel::PORT.get()),
                    InfoVxlan::CollectMetadata(true),
                    InfoVxlan::Vnifilter(true),
                    InfoVxlan::Learning(false),
                ])),
            ]),
        ];
        (self.create(Message::NewLink(link))).doing(&format!("make the device {NAME}"))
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
