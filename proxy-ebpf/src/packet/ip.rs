//! What the fixed IP headers of both families have in common.

use proxy_common::{
    address::{Address, Family, Protocol},
    checksum::Sum,
};

use super::headers::{Ipv4, Ipv6};
use crate::kernel::{self, Skb};

pub trait Ip: 'static {
    const FAMILY: Family;

    /// Well-formed, whole, with no options, and with a hop left.
    fn is_plain(&self) -> bool;
    fn protocol(&self) -> Protocol;
    /// From this header on, as it says itself.
    fn length(&self) -> u32;
    fn source(&self) -> Address;
    fn destination(&self) -> Address;
    /// Both addresses must be of this family.
    fn is_between(&self, source: &Address, destination: &Address) -> bool;
    /// Also takes a hop off. Returns the change to the pseudo-header.
    fn readdress(&mut self, skb: Skb, source: &Address, destination: &Address) -> Sum;
}

impl Ip for Ipv4 {
    const FAMILY: Family = Family::V4;

    #[inline(always)]
    fn is_plain(&self) -> bool {
        self.version_and_len == 0x45
            && self.fragment & (Self::MORE_FRAGMENTS | Self::OFFSET).to_be() == 0
            && self.ttl > 1
    }

    #[inline(always)]
    fn protocol(&self) -> Protocol {
        self.protocol
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        u16::from_be(self.total_len).into()
    }

    #[inline(always)]
    fn source(&self) -> Address {
        Address::from_v4(self.source)
    }

    #[inline(always)]
    fn destination(&self) -> Address {
        Address::from_v4(self.destination)
    }

    #[inline(always)]
    fn is_between(&self, source: &Address, destination: &Address) -> bool {
        self.source == source.v4() && self.destination == destination.v4()
    }

    #[inline(always)]
    fn readdress(&mut self, _: Skb, source: &Address, destination: &Address) -> Sum {
        let change = Sum::ZERO
            .replace(self.source, source.v4())
            .replace(self.destination, destination.v4());
        (self.source, self.destination) = (source.v4(), destination.v4());
        self.ttl -= 1;
        self.checksum = change.minus(0x0100_u16.to_be().into()).apply(self.checksum);
        change
    }
}

impl Ip for Ipv6 {
    const FAMILY: Family = Family::V6;

    #[inline(always)]
    fn is_plain(&self) -> bool {
        u32::from_be(self.version_and_flow) >> 28 == 6 && self.hop_limit > 1
    }

    #[inline(always)]
    fn protocol(&self) -> Protocol {
        self.next
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        u32::from(u16::from_be(self.payload_len)) + Family::V6.header_len()
    }

    #[inline(always)]
    fn source(&self) -> Address {
        self.source
    }

    #[inline(always)]
    fn destination(&self) -> Address {
        self.destination
    }

    #[inline(always)]
    fn is_between(&self, source: &Address, destination: &Address) -> bool {
        self.source == *source && self.destination == *destination
    }

    #[inline(always)]
    fn readdress(&mut self, skb: Skb, source: &Address, destination: &Address) -> Sum {
        let change = overwrite(&mut self.source, source, Sum::ZERO);
        let change = overwrite(&mut self.destination, destination, change);
        self.hop_limit -= 1;
        // No header checksum offsets these changes.
        skb.note_change(change.minus(1_u16.to_be().into()));
        change
    }
}

/// Word by word. Left to itself the compiler reads all of them first, onto a stack that has no room.
#[inline(always)]
fn overwrite(field: &mut Address, new: &Address, mut change: Sum) -> Sum {
    for (word, new) in field.0.iter_mut().zip(&new.0) {
        change = change.replace(*word, *new);
        *word = *new;
        kernel::barrier();
    }
    change
}
