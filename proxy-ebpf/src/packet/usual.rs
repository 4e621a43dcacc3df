//! The two runs of TCP options that nearly all segments have, edited in place. Any other goes
//! through [`super::options`].

use proxy_common::checksum::Sum;

use super::{Packet, headers::Tcp};
use crate::kernel::Skb;

/// Two NOPs and the timestamps.
const BEFORE_STAMPS: u32 = 0x0101_080a_u32.to_be();
/// Linux's SYN: MSS; SACK permitted and the timestamps; a NOP and the window scale.
const MSS: u16 = 0x0204_u16.to_be();
const BEFORE_SYN_STAMPS: u32 = 0x0402_080a_u32.to_be();
const BEFORE_SCALE: [u8; 3] = [1, 3, 3];

#[repr(C)]
pub struct Stamps {
    lead: u32,
    pub own: u32,
    pub echoed: u32,
}

#[repr(C)]
pub struct Syn {
    mss_lead: u16,
    mss: u16,
    pub stamps: Stamps,
    scale_lead: [u8; 3],
    pub scale: u8,
}

#[inline(always)]
fn options<T>(skb: Skb, packet: &Packet) -> Option<&'static mut T> {
    let start = packet.l4 + size_of::<Tcp>() as u32;
    if packet.data - start == size_of::<T>() as u32 {
        skb.header(start)
    } else {
        None
    }
}

#[inline(always)]
pub fn stamps(skb: Skb, packet: &Packet) -> Option<&'static mut Stamps> {
    options::<Stamps>(skb, packet).filter(|stamps| stamps.are_usual())
}

#[inline(always)]
pub fn syn(skb: Skb, packet: &Packet) -> Option<&'static mut Syn> {
    options::<Syn>(skb, packet).filter(|syn| syn.is_usual())
}

impl Stamps {
    #[inline(always)]
    pub fn are_usual(&self) -> bool {
        self.lead == BEFORE_STAMPS
    }
}

impl Syn {
    #[inline(always)]
    pub fn is_usual(&self) -> bool {
        let ([a, b, c], [x, y, z]) = (self.scale_lead, BEFORE_SCALE);
        self.mss_lead == MSS && self.stamps.lead == BEFORE_SYN_STAMPS && (a, b, c) == (x, y, z)
    }

    /// Returns the change to the checksum.
    #[inline(always)]
    pub fn clamp(&mut self, largest: u32) -> Sum {
        let old = self.mss;
        self.mss = (u32::from(u16::from_be(old)).min(largest) as u16).to_be();
        Sum::ZERO.replace(old.into(), self.mss.into())
    }
}
