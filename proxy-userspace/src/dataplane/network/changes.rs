//! Word from the kernel that the network has changed.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
};

use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

use super::netlink::frames;
use crate::dataplane::error::{Doing, Error};

const GROUPS: [u32; 9] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
];

/// How much must be read again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    Nothing,
    Neighbours,
    Everything,
}

pub struct Changes(Socket);

impl Changes {
    pub fn subscribe() -> Result<Self, Error> {
        let subscribe = || -> io::Result<Socket> {
            let mut socket = Socket::new(NETLINK_ROUTE)?;
            socket.bind_auto()?;
            socket.set_non_blocking(true)?;
            GROUPS
                .iter()
                .try_for_each(|group| socket.add_membership(*group))?;
            Ok(socket)
        };
        subscribe().map(Self).doing("subscribe to network changes")
    }

    /// Takes all pending events.
    pub fn take(&self) -> Change {
        let mut change = Change::Nothing;
        let mut buffer = Vec::with_capacity(1 << 14);
        loop {
            buffer.clear();
            match self.0.recv(&mut buffer, 0) {
                Ok(_) => change = frames(&buffer).map(kind).fold(change, Change::max),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return change,
                // Events were lost.
                Err(_) => return Change::Everything,
            }
        }
    }
}

fn kind(frame: &[u8]) -> Change {
    match u16::from_ne_bytes([frame[4], frame[5]]) {
        libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH | libc::RTM_GETNEIGH => Change::Neighbours,
        _ => Change::Everything,
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
