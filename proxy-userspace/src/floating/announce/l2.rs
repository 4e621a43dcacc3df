//! After a move, the hosts and routers of a segment still have the old owner's MAC in their caches.
//!
//! A gratuitous ARP request (RFC 5227) or an unsolicited neighbour advertisement (RFC 4861, 7.2.6)
//! replaces it. The addresses are assigned to no interface, so the frames are built here.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use etherparse::{
    ArpEthIpv4Packet, ArpOperation, Icmpv6Type, PacketBuilder, icmpv6::NeighborAdvertisementHeader,
};
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};
use tokio::time::sleep;

use super::Outcome;
use crate::model::floating::AddressLink;

/// Before each repetition, in milliseconds. Nothing confirms a frame, and any may be lost.
const PAUSES: [u64; 6] = [50, 150, 300, 500, 1500, 2500];
const RETRY_AFTER: Duration = Duration::from_millis(100);

const BROADCAST_MAC: [u8; 6] = [0xff; 6];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const ALL_NODES_MAC: [u8; 6] = [0x33, 0x33, 0, 0, 0, 1];
const SOLICITED_NODE_PREFIX: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
/// Receivers ignore neighbour discovery with any other.
const HOP_LIMIT: u8 = 255;
/// The option's type, and its length in units of 8 bytes.
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

#[derive(Default)]
pub struct Segment {
    /// Kept once it is open, since closing a packet socket blocks for tens of milliseconds.
    sender: Option<Socket>,
    /// Holds the memberships of the solicited-node groups.
    groups: Option<Socket>,
}

impl Segment {
    pub async fn announce(
        &mut self,
        addresses: &[AddressLink],
        has_lease: &impl Fn() -> bool,
        report: &impl Fn(Outcome),
    ) {
        while let Err(problem) = self.send(addresses).and(self.join_groups(addresses)) {
            report(Err(problem));
            sleep(RETRY_AFTER).await;
        }
        report(Ok(()));
        for pause in PAUSES {
            sleep(Duration::from_millis(pause)).await;
            // A process that was paused wakes up here before it hears of its successor.
            if has_lease()
                && let Err(problem) = self.send(addresses)
            {
                tracing::debug!("{problem}");
            }
        }
    }

    pub fn withdraw(&mut self) {
        self.groups = None;
    }

    /// One address that fails holds up no other.
    fn send(&mut self, addresses: &[AddressLink]) -> Outcome {
        let mut outcome = Ok(());
        // A link with no MAC, such as a tunnel, has no neighbours to tell.
        for link in addresses.iter().filter(|link| link.mac != [0; 6]) {
            if let Err(cause) = self.send_one(link) {
                outcome = Err(format!("cannot announce {}: {cause}", link.address));
            }
        }
        outcome
    }

    fn send_one(&mut self, link: &AddressLink) -> io::Result<()> {
        let sender = match &mut self.sender {
            Some(sender) => sender,
            // With no protocol it receives nothing.
            none => none.insert(Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?),
        };
        sender.send_to(&frame(link)?, &way_out(link)).map(drop)
    }

    /// Without this, the card and any switch that snoops MLD would keep solicitations from us.
    fn join_groups(&mut self, addresses: &[AddressLink]) -> Outcome {
        let groups = BTreeSet::from_iter(addresses.iter().filter_map(|link| match link.address {
            IpAddr::V4(_) => None,
            IpAddr::V6(address) => Some((solicited_node_group(address), link.interface)),
        }));
        let join = || {
            let socket = Socket::new(Domain::IPV6, Type::DGRAM, None)?;
            for (group, interface) in &groups {
                socket.join_multicast_v6(group, *interface)?;
            }
            io::Result::Ok(socket)
        };
        let joined = (!groups.is_empty()).then(join).transpose();
        self.groups = joined
            .map_err(|cause| format!("cannot listen for neighbour solicitations: {cause}"))?;
        Ok(())
    }
}

fn solicited_node_group(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(SOLICITED_NODE_PREFIX.to_bits() | (address.to_bits() & 0xff_ffff))
}

fn frame(link: &AddressLink) -> io::Result<Vec<u8>> {
    let mut frame = Vec::new();
    let written = match link.address {
        IpAddr::V4(address) => {
            let request = ArpEthIpv4Packet {
                operation: ArpOperation::REQUEST,
                sender_mac: link.mac,
                sender_ipv4: address.octets(),
                target_mac: [0; 6],
                target_ipv4: address.octets(),
            };
            PacketBuilder::ethernet2(link.mac, BROADCAST_MAC)
                .arp(request.into())
                .write(&mut frame)
        }
        IpAddr::V6(address) => {
            let flags = NeighborAdvertisementHeader {
                router: false,
                solicited: false,
                r#override: true,
            };
            let body = [&address.octets()[..], &TARGET_MAC_OPTION, &link.mac].concat();
            PacketBuilder::ethernet2(link.mac, ALL_NODES_MAC)
                .ipv6(address.octets(), ALL_NODES.octets(), HOP_LIMIT)
                .icmpv6(Icmpv6Type::NeighborAdvertisement(flags))
                .write(&mut frame, &body)
        }
    };
    written.map_err(io::Error::other)?;
    Ok(frame)
}

/// The interface to send by, as a packet socket takes it.
fn way_out(link: &AddressLink) -> SockAddr {
    let protocol = match link.address {
        IpAddr::V4(_) => libc::ETH_P_ARP,
        IpAddr::V6(_) => libc::ETH_P_IPV6,
    };
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is one of the platform's address types, and all zeros are valid for it.
    let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    address.sll_family = libc::AF_PACKET as u16;
    address.sll_protocol = (protocol as u16).to_be();
    address.sll_ifindex = link.interface.cast_signed();
    // SAFETY: The storage holds a `sockaddr_ll`, as its family and this length say.
    unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as libc::socklen_t) }
}

#[cfg(test)]
mod tests {
    use etherparse::{SlicedPacket, TransportSlice};

    use super::*;

    const MAC: [u8; 6] = [2, 0, 0, 0, 0, 7];

    fn frame_for(address: IpAddr) -> Vec<u8> {
        let link = AddressLink {
            address,
            interface: 1,
            mac: MAC,
        };
        frame(&link).unwrap()
    }

    #[test]
    fn a_gratuitous_arp_is_a_broadcast_request_for_the_senders_own_address() {
        let (ip, arp_request) = ([192, 0, 2, 50], [8, 6, 0, 1, 8, 0, 6, 4, 0, 1]);
        let expected = [&[0xff; 6][..], &MAC, &arp_request, &MAC, &ip, &[0; 6], &ip];
        assert_eq!(frame_for(ip.into()), expected.concat());
    }

    #[test]
    fn an_advertisement_overrides_and_carries_the_mac() {
        let ip: Ipv6Addr = "2001:db8::12:3456:789a".parse().unwrap();
        let frame = frame_for(ip.into());
        let packet = SlicedPacket::from_ethernet(&frame).unwrap();
        let Some(TransportSlice::Icmpv6(message)) = packet.transport else {
            panic!("{packet:?}");
        };
        assert!(message.is_checksum_valid(ip.octets(), ALL_NODES.octets()));
        assert_eq!((message.type_u8(), message.bytes5to8()[0]), (136, 0x20));
        assert_eq!(
            message.payload(),
            [&ip.octets()[..], &[2, 1], &MAC].concat()
        );
        assert_eq!(solicited_node_group(ip).to_string(), "ff02::1:ff56:789a");
    }
}
