//! Word from the kernel that the network has changed.

use std::{
    io,
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd},
};

use ipnet::IpNet;
use netlink_packet_core::NlasIterator;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

use super::{netlink::frames, xfrm};
use crate::datapath::error::{Doing, Error};

const GROUPS: [u32; 10] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_NEXTHOP,
];
/// Past so many changed routes, it is quicker to ask for everything than to see what they cover.
const MOST_ROUTES: usize = 256;

/// What must be read again.
#[derive(Debug, Default)]
pub struct Change {
    pub everything: bool,
    pub neighbours: bool,
    /// The destinations of the routes that came or went.
    pub routes: Vec<IpNet>,
}

pub struct Changes {
    network: Socket,
    ipsec: Option<Socket>,
}

impl Changes {
    pub fn subscribe() -> Result<Self, Error> {
        let subscribe = || -> io::Result<Self> {
            let mut network = Socket::new(NETLINK_ROUTE)?;
            network.bind_auto()?;
            network.set_non_blocking(true)?;
            GROUPS
                .iter()
                .try_for_each(|group| network.add_membership(*group))?;
            let ipsec = xfrm::subscribe()?;
            Ok(Self { network, ipsec })
        };
        subscribe().doing("subscribe to network changes")
    }

    /// One of them is readable while an event is pending.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        (self.ipsec.iter().chain([&self.network])).map(AsFd::as_fd)
    }

    /// Adds all pending events to `change`.
    pub fn take(&self, change: &mut Change) {
        change.everything |= !drain(&self.network, |frame| change.note(frame));
        if let Some(socket) = &self.ipsec {
            change.everything |= !drain(socket, |_| change.everything = true);
        }
    }
}

/// False if events were lost.
fn drain(socket: &Socket, mut note: impl FnMut(&[u8])) -> bool {
    let mut buffer = Vec::with_capacity(1 << 14);
    loop {
        buffer.clear();
        match socket.recv(&mut buffer, 0) {
            // It was longer than the buffer.
            Ok(_) if frames(&buffer).next().is_none() => return false,
            Ok(_) => frames(&buffer).for_each(&mut note),
            Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
        }
    }
}

impl Change {
    pub fn is_empty(&self) -> bool {
        !self.everything && !self.neighbours && self.routes.is_empty()
    }

    fn note(&mut self, frame: &[u8]) {
        match u16::from_ne_bytes([frame[4], frame[5]]) {
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH | libc::RTM_GETNEIGH => self.neighbours = true,
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => match destination(frame) {
                Some(network) if self.routes.len() < MOST_ROUTES => self.routes.push(network),
                _ => self.everything = true,
            },
            _ => self.everything = true,
        }
    }
}

/// `None` for a default route.
fn destination(frame: &[u8]) -> Option<IpNet> {
    // The netlink header, and `rtmsg` with the prefix length as its second byte.
    let (headers, attributes) = frame.split_at_checked(16 + 12)?;
    let mut attributes = NlasIterator::new(attributes).map_while(Result::ok);
    let found = attributes.find(|attribute| attribute.kind() == libc::RTA_DST)?;
    let address = (<[u8; 4]>::try_from(found.value()).map(IpAddr::from))
        .or_else(|_| <[u8; 16]>::try_from(found.value()).map(IpAddr::from));
    IpNet::new(address.ok()?, headers[17]).ok()
}
