//! The wrapper on the wire: VXLAN with a group policy id, and the Ethernet header that follows it.
//!
//! Nobody delivers the inner frame by its addresses, so they carry the seal. A reply has neither a
//! seal nor a group policy id, and is VXLAN-GPE.

use bytemuck::{Pod, Zeroable};

use super::{Peer, PodId, Stamp};
use crate::{
    address::{Family, Port, Protocol},
    maps::FrontendKey,
};

/// What follows the outer UDP header. Numbers are big-endian.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Header {
    vxlan_flags: u16,
    /// In the group policy id. A reply has GPE's next protocol here.
    number: u16,
    /// These two are the VNI.
    pub flags: u8,
    mtu: [u8; 2],
    reserved: u8,
    /// In the destination address. A reply has its outer destination port here.
    pub(super) tag: [u16; 3],
    /// These two are the source address.
    pod: [u16; 2],
    stamp: u16,
    ethertype: u16,
}

/// Under what a Pod opens a flow: a policy, or the listen port of a Service.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Rule {
    pub number: u16,
    /// Of [`Header::SERVICE`] and [`Header::ADMITTED`].
    pub flags: u8,
    pub zero: u8,
}

impl Header {
    /// A valid VNI, and a group policy id.
    const VXLAN_FLAGS: u16 = 0x8800_u16.to_be();
    /// A valid VNI, and a next protocol.
    const GPE_FLAGS: u16 = 0x0c00_u16.to_be();
    const GPE_ETHERNET: u16 = 3_u16.to_be();

    /// Bits of `flags`. The rule's number is a listen port, and not a policy's number.
    pub const SERVICE: u8 = 1;
    /// The agent has found the Pod in the Service's `allowFrom`.
    pub const ADMITTED: u8 = 2;
    /// From the agent: the flow is to end. The inner packet only names it.
    pub const CLOSE: u8 = 4;
    /// From the proxy, with no inner packet.
    pub const KEEPALIVE: u8 = 8;
    /// From the Pod: a copy of its next packet, which only makes the node's conntrack entry.
    pub const PRIMER: u8 = 16;

    /// Without a seal. `mtu` is that of the Pod's interface.
    #[inline(always)]
    pub const fn new(family: Family, pod: PodId, rule: Rule, mtu: u16) -> Self {
        Self {
            vxlan_flags: Self::VXLAN_FLAGS,
            number: rule.number.to_be(),
            flags: rule.flags,
            mtu: mtu.to_be_bytes(),
            reserved: 0,
            tag: [0; 3],
            pod: [((pod.0 >> 16) as u16).to_be(), (pod.0 as u16).to_be()],
            stamp: 0,
            ethertype: family.ethertype(),
        }
    }

    /// For a packet that goes back to `peer`.
    #[inline(always)]
    pub const fn reply(family: Family, peer: &Peer, mtu: u16) -> Self {
        let rule = Rule {
            number: 0,
            flags: 0,
            zero: 0,
        };
        Self {
            vxlan_flags: Self::GPE_FLAGS,
            number: Self::GPE_ETHERNET,
            tag: [peer.port.0, 0, 0],
            ..Self::new(family, peer.pod, rule, mtu)
        }
    }

    /// Of a reply, the port that the proxy has sent it to. Behind a masquerade that is the node's.
    #[inline(always)]
    pub const fn peer_port(&self) -> Port {
        Port(self.tag[0])
    }

    /// Whether it is a wrapper around a packet of this family.
    #[inline(always)]
    pub const fn is_sound(&self, family: Family) -> bool {
        matches!(self.vxlan_flags, Self::VXLAN_FLAGS | Self::GPE_FLAGS)
            && self.ethertype == family.ethertype()
            && self.mtu() >= 576
    }

    #[inline(always)]
    pub const fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub const fn rule(&self) -> Rule {
        Rule {
            number: u16::from_be(self.number),
            flags: self.flags & (Self::SERVICE | Self::ADMITTED),
            zero: 0,
        }
    }

    #[inline(always)]
    pub const fn pod(&self) -> PodId {
        PodId((u16::from_be(self.pod[0]) as u32) << 16 | u16::from_be(self.pod[1]) as u32)
    }

    #[inline(always)]
    pub const fn mtu(&self) -> u16 {
        u16::from_be_bytes(self.mtu)
    }

    /// The [`Stamp::short`] of its seal.
    #[inline(always)]
    pub const fn stamp(&self) -> u16 {
        u16::from_be(self.stamp)
    }

    #[inline(always)]
    pub(super) const fn set_stamp(&mut self, stamp: Stamp) {
        self.stamp = stamp.short().to_be();
    }

    /// Of the frontend that takes a new flow of this protocol.
    #[inline(always)]
    pub const fn frontend(&self, protocol: Protocol) -> FrontendKey {
        if self.has(Self::SERVICE) {
            FrontendKey::listening(Port(self.number), protocol)
        } else {
            FrontendKey::of_policy(u16::from_be(self.number))
        }
    }
}

const _: () = assert!(size_of::<Header>() == 22, "other releases read these bytes");
