//! Checksums over a whole payload, for the few packets where a patch will not do.

use proxy_common::{
    address::Family,
    checksum::Sum,
    reason::{Reason, Step},
};

use super::{headers::Udp, parsed::Packet};
use crate::kernel::{self, Round, Skb};

const CHUNK: u32 = 128;

#[repr(C)]
pub struct Checksummer {
    chunk: [u64; CHUNK as usize / 8],
    cursor: u32,
    end: u32,
    sum: u32,
}

impl Checksummer {
    /// The checksum field over `seed` and all that follows the IP headers.
    #[inline(always)]
    pub fn field(&mut self, skb: Skb, packet: &Packet, seed: Sum) -> Result<u16, Reason> {
        (self.cursor, self.end, self.sum) = (packet.l4, packet.l3 + packet.len, seed.word());
        kernel::repeat((1 << 16) / CHUNK + 1, (skb, &mut *self), Self::step);
        if kernel::load(&self.cursor) < self.end {
            return Err(Reason::Malformed);
        }
        Ok(Sum::ZERO.plus(kernel::load(&self.sum)).field())
    }

    extern "C" fn step(_: u32, (skb, sums): &mut (Skb, &mut Self)) -> Round {
        let len = (sums.end - sums.cursor).min(CHUNK);
        sums.chunk = [0; _];
        if skb.load(sums.cursor, &mut sums.chunk, len).is_err() {
            return Round::Done;
        }
        sums.sum = kernel::sum(&sums.chunk).plus(sums.sum).word();
        sums.cursor += len;
        Round::Again
    }

    /// For a packet whose IP header is made anew, which would hide any damage to the old one.
    #[inline(never)]
    pub fn check_header(&mut self, skb: Skb, packet: &Packet) -> Step {
        if packet.tuple.family == Family::V4 {
            self.chunk = [0; _];
            skb.load(packet.l3, &mut self.chunk, packet.l4 - packet.l3)?;
            if kernel::sum(&self.chunk).field() != 0 {
                return Err(Reason::Malformed);
            }
        }
        Ok(())
    }

    /// For a datagram that changes family. IPv6 demands a checksum, so one that lacks it gets it
    /// on the way there, and is refused on the way out.
    #[inline(never)]
    pub fn supply(&mut self, skb: Skb, packet: &Packet) -> Step {
        let udp = skb.header::<Udp>(packet.l4).ok_or(Reason::Malformed)?;
        if udp.checksum != 0 {
            return Ok(());
        }
        let len = packet.transport_len();
        if packet.tuple.family == Family::V6
            || packet.is(Packet::FRAGMENT)
            || skb.segment_size() != 0
            || u32::from(u16::from_be(udp.len)) != len
        {
            return Err(Reason::Malformed);
        }
        self.fill(
            skb,
            packet,
            Sum::pseudo_header(
                &packet.tuple.source,
                &packet.tuple.destination,
                packet.tuple.protocol,
                len,
            ),
        )
    }

    /// Finishes a checksum that the sender left to a device, which could not do that for a fragment.
    #[inline(never)]
    pub fn finish(&mut self, skb: Skb, packet: &Packet) -> Step {
        let read = || {
            skb.header::<u16>(packet.checksum())
                .map(|field| *field)
                .ok_or(Reason::Malformed)
        };
        // Nothing says whether it is finished, but only a finished one follows a patch.
        let before = read()?;
        skb.patch_checksum(packet.checksum(), Sum::ZERO.plus(1), 0)?;
        if read()? != before {
            return skb.store(packet.checksum(), &before, 2);
        }
        // The field holds the pseudo-header's sum, and is among the bytes summed.
        self.fill(skb, packet, Sum::ZERO)?;
        // The kernel forgets the request once the header that it names is cut away.
        skb.load(packet.l3, &mut self.chunk, CHUNK)?;
        skb.adjust_front(-(CHUNK as i32))?;
        skb.adjust_front(CHUNK as i32)?;
        skb.overwrite(packet.l3, &self.chunk, CHUNK)
    }

    #[inline(always)]
    fn fill(&mut self, skb: Skb, packet: &Packet, seed: Sum) -> Step {
        let field = match self.field(skb, packet, seed)? {
            0 => u16::MAX,
            field => field,
        };
        skb.overwrite(packet.checksum(), &field, 2)
    }
}
