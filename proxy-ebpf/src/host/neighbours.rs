//! Answers ARP and neighbour solicitations for the floating addresses, which no interface has.
//!
//! It writes by helpers alone, since the egress program uses it too: see `port_field`.

use proxy_common::{
    address::{Address, Macs, Protocol},
    checksum::Sum,
    floating::{FloatingLink, Lease},
    reason::{
        Reason::{self, NotOurs},
        Step,
    },
    time::Tick,
};

use crate::{
    kernel::{self, Skb},
    maps,
    packet::headers::{ETHERNET_LEN, ETHERTYPE_V6, Icmp, Ipv6},
    table::lease,
};

const ETHERTYPE_ARP: u16 = 0x0806_u16.to_be();
const ALL_NODES: Address = Address([0xff02_0000_u32.to_be(), 0, 0, 1_u32.to_be()]);

/// For Ethernet and IPv4.
#[repr(C, align(4))]
#[derive(Default)]
struct Arp {
    formats: [u16; 3],
    operation: u16,
    sender_mac: [u16; 3],
    sender: [u16; 2],
    target_mac: [u16; 3],
    target: [u16; 2],
}

impl Arp {
    const REQUEST: u16 = 1_u16.to_be();
    const REPLY: u16 = 2_u16.to_be();
}

/// A solicitation, or an advertisement (RFC 4861, section 4).
#[repr(C)]
struct Discovery {
    ip: Ipv6,
    message: Message,
}

#[repr(C)]
struct Message {
    header: Icmp,
    target: Address,
    option: u16,
    mac: [u16; 3],
}

impl Discovery {
    const SOLICITATION: u8 = 135;
    const ADVERTISEMENT: u8 = 136;
    const SOLICITED: u32 = 1 << 30;
    const OVERRIDE: u32 = 1 << 29;
    const TARGET_MAC_OPTION: u16 = 0x0201_u16.to_be();
    /// Only a neighbour's packet still has this hop limit.
    const ON_LINK: u8 = 255;
}

/// Turns a request for an address that this member answers for into its reply.
#[inline(never)]
pub fn answer(skb: Skb, now: Tick, solicitation: &mut Solicitation) -> Step {
    if skb.has_vlan_tag() != 0 {
        return Err(NotOurs);
    }
    let link = match skb.ethertype() as u16 {
        ETHERTYPE_ARP => arp(skb, now)?,
        ETHERTYPE_V6 => advertise(skb, now, &mut solicitation.0)?,
        _ => return Err(NotOurs),
    };
    let mut macs = Macs::default();
    skb.load(0, &mut macs, size_of::<Macs>() as u32)?;
    (macs.destination, macs.source) = (macs.source, link.mac);
    skb.store(0, &macs, size_of::<Macs>() as u32)
}

/// Room in the scratch space for the one in hand.
#[repr(C)]
pub struct Solicitation(Discovery);

#[inline(always)]
fn link_of(skb: Skb, address: &Address, now: Tick) -> Result<&'static FloatingLink, Reason> {
    let link = maps::floating(address).filter(|link| link.interface == skb.interface());
    (link.filter(|_| lease::grants(Lease::ANSWERS, now))).ok_or(NotOurs)
}

#[inline(always)]
fn arp(skb: Skb, now: Tick) -> Result<&'static FloatingLink, Reason> {
    let (mut arp, len) = (Arp::default(), size_of::<Arp>() as u32);
    skb.load(ETHERNET_LEN, &mut arp, len).map_err(|_| NotOurs)?;
    let [sender, target]: [u32; 2] = bytemuck::must_cast([arp.sender, arp.target]);
    // One that asks for its own address is the next owner's announcement.
    if arp.operation != Arp::REQUEST || sender == target {
        return Err(NotOurs);
    }
    let link = link_of(skb, &Address::from_v4(target), now)?;
    arp.operation = Arp::REPLY;
    (arp.target_mac, arp.sender_mac) = (arp.sender_mac, link.mac);
    (arp.target, arp.sender) = (arp.sender, arp.target);
    skb.overwrite(ETHERNET_LEN, &arp, len).map(|()| link)
}

#[inline(always)]
fn advertise(skb: Skb, now: Tick, packet: &mut Discovery) -> Result<&'static FloatingLink, Reason> {
    let len = size_of::<Discovery>() as u32;
    // A solicitation need not have the option.
    (skb.load(ETHERNET_LEN, packet, len - 8)).map_err(|_| NotOurs)?;
    let Discovery { ip, message } = &mut *packet;
    if ip.next != Protocol::ICMP6
        || ip.hop_limit != Discovery::ON_LINK
        || message.header.kind != Discovery::SOLICITATION
    {
        return Err(NotOurs);
    }
    let link = link_of(skb, &message.target, now)?;
    // A host that checks whether the address is free has none to be answered at.
    let mut flags = Discovery::OVERRIDE;
    if ip.source == Address::default() {
        ip.destination = ALL_NODES;
    } else {
        ip.destination = ip.source;
        flags |= Discovery::SOLICITED;
    }
    let payload = size_of::<Message>() as u32;
    (ip.source, ip.payload_len) = (message.target, (payload as u16).to_be());
    message.header = Icmp {
        kind: Discovery::ADVERTISEMENT,
        code: 0,
        checksum: 0,
        detail: flags.to_be(),
    };
    (message.option, message.mac) = (Discovery::TARGET_MAC_OPTION, link.mac);
    let sum = Sum::pseudo_header(&ip.source, &ip.destination, Protocol::ICMP6, payload);
    message.header.checksum = kernel::settled(sum)
        .plus(kernel::sum(message).word())
        .field();
    skb.resize(ETHERNET_LEN + len)?;
    skb.overwrite(ETHERNET_LEN, packet, len).map(|()| link)
}
