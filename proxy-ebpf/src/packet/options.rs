//! TCP options. They are read only on a SYN, while a flow closes, and on a shifted flow.

use proxy_common::checksum::Sum;

use super::{Packet, headers::Tcp};
use crate::{
    kernel::{self, Round, Skb},
    work::Step,
};

const END: u8 = 0;
const NOP: u8 = 1;
const MSS: u8 = 2;
const WINDOW_SCALE: u8 = 3;
const SACK: u8 = 5;
const TIMESTAMPS: u8 = 8;
const MAX_LEN: usize = 40;

/// A copy of the options. Each position is that of an option's value, or zero if it is absent.
#[repr(C)]
pub struct Options {
    /// Longer than the options, so that a masked position needs no bounds check.
    bytes: [u8; 72],
    len: u32,
    cursor: u32,
    /// The sum of the bytes as they arrived.
    original: u32,
    mss: u8,
    stamps: u8,
    sack: u8,
    sack_blocks: u8,
    pub window_scale: u8,
}

impl Options {
    #[inline(never)]
    pub fn read(&mut self, skb: Skb, packet: &Packet) -> Step {
        self.len = packet.data - packet.l4 - size_of::<Tcp>() as u32;
        (self.mss, self.stamps, self.sack_blocks, self.window_scale) = (0, 0, 0, 0);
        if self.len == 0 {
            return Ok(());
        }
        self.cursor = 0;
        skb.load(packet.data - self.len, &mut self.bytes, self.len)?;
        self.original = self.sum().word();
        kernel::repeat(MAX_LEN as u32, self, Self::step);
        Ok(())
    }

    extern "C" fn step(_: u32, options: &mut &mut Self) -> Round {
        let at = options.cursor as usize & 63;
        let (kind, len) = (options.bytes[at], options.bytes[at + 1]);
        let end = options.cursor + if kind == NOP { 1 } else { len.into() };
        if kind == END || (kind != NOP && len < 2) || end > options.len {
            return Round::Done;
        }
        let value = at as u8 + 2;
        match (kind, len) {
            (MSS, 4) => options.mss = value,
            (WINDOW_SCALE, 3) => options.window_scale = options.bytes[at + 2],
            (TIMESTAMPS, 10) => options.stamps = value,
            (SACK, _) => (options.sack, options.sack_blocks) = (value, (len - 2) / 8),
            _ => {}
        }
        options.cursor = end;
        if end == options.len {
            Round::Done
        } else {
            Round::Again
        }
    }

    /// The sender's timestamp, or zero.
    #[inline(always)]
    pub fn stamp(&self) -> u32 {
        if self.stamps == 0 {
            0
        } else {
            self.word(self.stamps)
        }
    }

    #[inline(always)]
    pub fn clamp_segment_size(&mut self, largest: u32) {
        let at = kernel::opaque(self.mss.into()) & 63;
        if at != 0 && self.word(self.mss) >> 16 > largest {
            self.bytes[at..at + 2].copy_from_slice(&(largest as u16).to_be_bytes());
        }
    }

    #[inline(always)]
    pub fn shift_stamp(&mut self, by: u32) {
        if self.stamps != 0 {
            self.shift(self.stamps, by);
        }
    }

    /// Moves what the options repeat of the other peer's timestamps and sequence numbers.
    #[inline(always)]
    pub fn shift_echoes(&mut self, stamp_by: u32, seq_by: u32) {
        if self.stamps != 0 {
            self.shift(self.stamps + 4, stamp_by);
        }
        for block in 0..4 {
            if block >= self.sack_blocks {
                break;
            }
            self.shift(self.sack + block * 8, seq_by);
            self.shift(self.sack + block * 8 + 4, seq_by);
        }
    }

    /// Puts the copy back if it was changed.
    #[inline(never)]
    pub fn write(&self, skb: Skb, packet: &Packet) -> Step {
        let edited = self.sum().word();
        if self.len == 0 || edited == self.original {
            return Ok(());
        }
        skb.store(packet.data - self.len, &self.bytes, self.len)?;
        let change = Sum::ZERO.replace(self.original, edited);
        skb.patch_checksum(packet.checksum(), change, 0)
    }

    #[inline(always)]
    fn word(&self, at: u8) -> u32 {
        let (at, bytes) = (kernel::opaque(at.into()) & 63, &self.bytes);
        u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
    }

    #[inline(never)]
    fn shift(&mut self, at: u8, by: u32) {
        let shifted = self.word(at).wrapping_add(by).to_be_bytes();
        let at = kernel::opaque(at.into()) & 63;
        self.bytes[at..at + 4].copy_from_slice(&shifted);
    }

    /// Bytes past `len` are stale, but the same in both sums of one packet.
    #[inline(always)]
    fn sum(&self) -> Sum {
        let (words, _) = self.bytes[..MAX_LEN].as_chunks::<4>();
        words
            .iter()
            .fold(Sum::ZERO, |sum, word| sum.plus(u32::from_ne_bytes(*word)))
    }
}
