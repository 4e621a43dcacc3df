//! The namespace's IPsec policies, through the kernel's XFRM netlink family.

use std::{io, net::IpAddr};

use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NlasIterator};
use netlink_sys::{Socket, protocols::NETLINK_XFRM};
use proxy_common::{
    address::{Address, Family, Port, Protocol},
    ipsec::{Policy, Selector},
};

use super::frames;
use crate::datapath::error::{Doing, Error};

const GET_POLICY: u16 = 0x15;
const GET_DEFAULT: u16 = 0x28;
/// The groups that hear of a policy's expiry, and of any other change to one.
const GROUPS: [u32; 2] = [2, 4];
const TEMPLATES: u16 = 5;
const MARK: u16 = 21;
const INTERFACE_ID: u16 = 31;
const OUT: u8 = 1;
const FORWARD: u8 = 2;
/// A policy's action, and a direction's default.
const BLOCK: u8 = 1;
/// The size of `xfrm_user_tmpl`, and the offset of its field `optional`.
const TEMPLATE: (usize, usize) = (64, 50);
const HEADER_LEN: usize = 16;

/// `xfrm_userpolicy_info`, which begins with its selector.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Info {
    destination: [u8; 16],
    source: [u8; 16],
    destination_port: [Port; 2],
    source_port: [Port; 2],
    family: u16,
    destination_prefix: u8,
    source_prefix: u8,
    protocol: Protocol,
    padding: [u8; 3],
    interface: u32,
    user: u32,
    lifetimes: [u64; 12],
    priority: u32,
    index: u32,
    direction: u8,
    action: u8,
    rest: [u8; 6],
}

/// `None` on a kernel that has no IPsec.
fn open() -> io::Result<Option<Socket>> {
    match Socket::new(NETLINK_XFRM) {
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => Ok(None),
        socket => {
            let mut socket = socket?;
            socket.bind_auto()?;
            Ok(Some(socket))
        }
    }
}

/// A socket that is readable when a policy has changed.
pub fn subscribe() -> io::Result<Option<Socket>> {
    let socket = open()?;
    if let Some(socket) = &socket {
        socket.set_non_blocking(true)?;
        (GROUPS.iter()).try_for_each(|group| socket.add_membership(*group))?;
    }
    Ok(socket)
}

/// A policy that protects everything in these directions.
pub fn catch_all(directions: u8) -> Policy {
    Policy {
        directions,
        protects: 1,
        ..Policy::default()
    }
}

/// Holds its socket, so that a process with no descriptor to spare still follows the policies.
pub struct Xfrm(Option<Socket>);

impl Xfrm {
    pub fn open() -> Result<Self, Error> {
        open().map(Self).doing("open a netlink socket for IPsec")
    }

    /// The policies that can apply to forwarded packets, by precedence. Empty if none protects anything.
    pub fn policies(&self) -> Result<Vec<Policy>, Error> {
        let listed = self.0.as_ref().map_or(Ok(Vec::new()), policies);
        listed.doing("list the IPsec policies")
    }
}

fn policies(socket: &Socket) -> io::Result<Vec<Policy>> {
    let listed = ask(socket, GET_POLICY, NLM_F_DUMP)?;
    let mut ranked: Vec<_> = listed.iter().filter_map(|body| parse(body)).collect();
    // Among equals the kernel goes by age. Here the stricter wins.
    ranked.sort_by_key(|(priority, policy)| (*priority, policy.protects == 0));
    let mut list: Vec<Policy> = ranked.into_iter().map(|(_, policy)| policy).collect();
    // The defaults come in the order `in`, `fwd`, `out`.
    for defaults in ask(socket, GET_DEFAULT, 0)? {
        let blocked = (defaults.iter().zip([0, FORWARD, OUT])).filter(|(it, _)| **it == BLOCK);
        list.extend(blocked.map(|(_, direction)| catch_all(1 << direction)));
    }
    let needed = list.iter().rposition(|policy| policy.protects != 0);
    list.truncate(needed.map_or(0, |last| last + 1));
    Ok(list)
}

/// The bodies of the replies to a request that has no arguments.
fn ask(socket: &Socket, kind: u16, flags: u16) -> io::Result<Vec<Vec<u8>>> {
    let kind_and_flags: u32 = bytemuck::cast([kind, NLM_F_REQUEST | flags]);
    let request = [HEADER_LEN as u32 + 4, kind_and_flags, 0, 0, 0];
    socket.send(bytemuck::cast_slice(&request), 0)?;
    let mut bodies = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        for frame in frames(&datagram) {
            let body = &frame[HEADER_LEN..];
            match u16::from_ne_bytes([frame[4], frame[5]]) {
                NLMSG_DONE => return Ok(bodies),
                NLMSG_ERROR => {
                    let code = body
                        .first_chunk()
                        .map_or(0, |code| i32::from_ne_bytes(*code));
                    return Err(io::Error::from_raw_os_error(-code));
                }
                _ => bodies.push(body.to_vec()),
            }
        }
        if flags & NLM_F_DUMP == 0 {
            return Ok(bodies);
        }
    }
}

/// A policy and its priority, unless it is for one socket, an XFRM interface or marked packets.
fn parse(body: &[u8]) -> Option<(u32, Policy)> {
    let (info, attributes) = body.split_at_checked(size_of::<Info>())?;
    let info: Info = pod_read_unaligned(info);
    let mut protects = info.action == BLOCK;
    for attribute in NlasIterator::new(attributes).flatten() {
        let value = attribute.value();
        match attribute.kind() {
            MARK | INTERFACE_ID if value.get(..4) != Some(&[0; 4]) => return None,
            // An optional template lets clear packets in, but still encrypts those that leave.
            TEMPLATES => {
                let mut templates = value.chunks_exact(TEMPLATE.0);
                protects |=
                    templates.any(|template| info.direction == OUT || template[TEMPLATE.1] == 0);
            }
            _ => {}
        }
    }
    // The programs do not go by a policy's interface, so it may forbid and may not allow.
    if info.direction > FORWARD || (info.interface != 0 && !protects) {
        return None;
    }
    let family = match i32::from(info.family) {
        libc::AF_INET => Family::V4,
        libc::AF_INET6 => Family::V6,
        _ => Family::default(),
    };
    let source = selector(family, info.source, info.source_prefix, info.source_port);
    let (address, prefix) = (info.destination, info.destination_prefix);
    let destination = selector(family, address, prefix, info.destination_port);
    let (peer, local) = if info.direction == OUT {
        (destination, source)
    } else {
        (source, destination)
    };
    let policy = Policy {
        peer,
        local,
        protocol: info.protocol,
        family,
        directions: 1 << info.direction,
        protects: protects.into(),
    };
    Some((info.priority, policy))
}

fn selector(family: Family, bytes: [u8; 16], prefix: u8, [port, port_mask]: [Port; 2]) -> Selector {
    let address = if family == Family::V4 {
        IpAddr::from([bytes[0], bytes[1], bytes[2], bytes[3]])
    } else {
        IpAddr::from(bytes)
    };
    let mask = IpNet::new(address, prefix).map(|network| network.netmask().into());
    Selector {
        address: address.into(),
        mask: mask.unwrap_or(Address([u32::MAX; 4])),
        port,
        port_mask,
    }
}

const _: () = assert!(size_of::<Info>() == 168);
