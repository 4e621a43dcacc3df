//! Proves that an agent made a header: a keyed tag, good for one flow and for a short time.
//!
//! A container can read its own frames, but never the key. What it replays is too old to open a
//! flow, or no newer than what the flow has seen, and then cannot draw the replies elsewhere.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::Header;
use crate::flow::Tuple;

/// How far the clocks of a Pod's node and of the proxy may differ.
pub const CLOCK_SKEW: Duration = Duration::from_secs(30);

/// The group's key for the tunnel.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Key([u64; 2]);

impl From<[u8; 16]> for Key {
    fn from(bytes: [u8; 16]) -> Self {
        Self(bytemuck::cast(bytes))
    }
}

impl core::fmt::Debug for Key {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str("Key")
    }
}

/// The wall clock, in units of 2^28 ns (0.27 s).
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Stamp(u32);

impl Stamp {
    const SHIFT: u32 = 28;
    const SKEW: u16 = (CLOCK_SKEW.as_nanos() >> Self::SHIFT) as u16;

    #[inline(always)]
    pub const fn from_nanos(since_1970: u64) -> Self {
        Self((since_1970 >> Self::SHIFT) as u32)
    }

    #[inline(always)]
    pub const fn previous(self) -> Self {
        Self(self.0.wrapping_sub(1))
    }

    /// The part that headers and flows hold. It wraps after five hours.
    #[inline(always)]
    pub const fn short(self) -> u16 {
        self.0 as u16
    }

    /// The stamp with that short form, if it lies within [`CLOCK_SKEW`] of this one.
    #[inline(always)]
    pub const fn nearby(self, short: u16) -> Option<Self> {
        let after_earliest = short.wrapping_sub(self.short()).wrapping_add(Self::SKEW);
        if after_earliest > 2 * Self::SKEW {
            return None;
        }
        let earliest = self.0.wrapping_sub(Self::SKEW as u32);
        Some(Self(earliest.wrapping_add(after_earliest as u32)))
    }

    /// Whether a seal that is still good came after one that a flow has seen, however long ago.
    #[inline(always)]
    pub const fn is_later(short: u16, seen: u16) -> bool {
        seen.wrapping_sub(short) > 2 * Self::SKEW
    }
}

/// Seals the header for the flow whose packets leave the Pod with `tuple`.
#[inline(always)]
pub fn apply(header: &mut Header, tuple: &Tuple, key: &Key, now: Stamp) {
    header.set_stamp(now);
    let tag = tag(header, tuple, key, now);
    header.tag = [tag as u16, (tag >> 16) as u16, (tag >> 32) as u16];
}

/// `made` is the whole of the header's stamp.
#[inline(always)]
pub fn is_genuine(header: &Header, tuple: &Tuple, key: &Key, made: Stamp) -> bool {
    let [low, middle, high] = header.tag;
    let carried = u64::from(low) | u64::from(middle) << 16 | u64::from(high) << 32;
    (tag(header, tuple, key, made) ^ carried) << 16 == 0
}

/// It covers all that the header says, and the tuple but for its zone.
#[inline(never)]
fn tag(header: &Header, tuple: &Tuple, key: &Key, stamp: Stamp) -> u64 {
    let words: &[u64; 5] = bytemuck::cast_ref(tuple);
    let mut hash = SipHash::new(key);
    hash.absorb(words[0]);
    hash.absorb(words[1]);
    hash.absorb(words[2]);
    hash.absorb(words[3]);
    hash.absorb(words[4] << 16 | u64::from(header.mtu()));
    hash.absorb(u64::from(header.pod().0) << 32 | u64::from(stamp.0));
    let rest = u64::from(header.flags) << 16 | u64::from(header.rule().number);
    hash.finish(rest, 6 * 8 + 3)
}

/// SipHash-2-4 over whole words. The library's takes slices, which the verifier cannot follow.
struct SipHash([u64; 4]);

impl SipHash {
    #[inline(always)]
    const fn new(Key([first, second]): &Key) -> Self {
        Self([
            *first ^ u64::from_be_bytes(*b"somepseu"),
            *second ^ u64::from_be_bytes(*b"dorandom"),
            *first ^ u64::from_be_bytes(*b"lygenera"),
            *second ^ u64::from_be_bytes(*b"tedbytes"),
        ])
    }

    #[inline(always)]
    const fn two_rounds(&mut self) {
        self.round();
        self.round();
    }

    #[inline(always)]
    const fn round(&mut self) {
        let [a, b, c, d] = self.0;
        let (a, c) = (a.wrapping_add(b), c.wrapping_add(d));
        let (b, d) = (b.rotate_left(13) ^ a, d.rotate_left(16) ^ c);
        let (a, c) = (a.rotate_left(32).wrapping_add(d), c.wrapping_add(b));
        self.0 = [
            a,
            b.rotate_left(17) ^ c,
            c.rotate_left(32),
            d.rotate_left(21) ^ a,
        ];
    }

    #[inline(always)]
    const fn absorb(&mut self, word: u64) {
        self.0[3] ^= word;
        self.two_rounds();
        self.0[0] ^= word;
    }

    /// `rest` is what is left of a message of `len` bytes.
    #[inline(always)]
    const fn finish(mut self, rest: u64, len: u64) -> u64 {
        self.absorb(len << 56 | rest);
        self.0[2] ^= 0xff;
        self.two_rounds();
        self.two_rounds();
        self.0[0] ^ self.0[1] ^ self.0[2] ^ self.0[3]
    }
}

#[cfg(test)]
mod tests {
    use core::hash::Hasher;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::{
        address::{Family, Protocol},
        tunnel::{PodId, Rule},
    };

    fn is_accepted(header: &Header, tuple: &Tuple, key: &Key, now: Stamp) -> bool {
        let made = now.nearby(header.stamp());
        header.is_sound(tuple.family)
            && made.is_some_and(|made| is_genuine(header, tuple, key, made))
    }

    fn sealed(key: &Key, now: Stamp) -> (Header, Tuple) {
        let (from, to) = ("10.0.0.7:40000".parse(), "203.0.113.9:443".parse());
        let tuple = Tuple::new(Protocol::TCP, from.unwrap(), to.unwrap());
        let rule = Rule {
            number: 7,
            ..Rule::default()
        };
        let mut header = Header::new(Family::V4, PodId::of("a"), rule, 1500);
        apply(&mut header, &tuple, key, now);
        (header, tuple)
    }

    #[test]
    fn a_seal_is_good_for_its_flow_and_header_alone() {
        let (key, now) = (Key([1, 2]), Stamp(70_000));
        let (header, tuple) = sealed(&key, now);
        assert!(is_accepted(&header, &tuple, &key, now));
        assert!(!is_accepted(&header, &tuple, &Key([1, 3]), now));
        let reserved = 56..64;
        for bit in (0..8 * size_of::<Header>()).filter(|bit| !reserved.contains(bit)) {
            let mut changed = header;
            bytemuck::bytes_of_mut(&mut changed)[bit / 8] ^= 1 << (bit % 8);
            assert!(!is_accepted(&changed, &tuple, &key, now), "bit {bit}");
        }
        for bit in 0..8 * core::mem::offset_of!(Tuple, zone) {
            let mut other = tuple;
            bytemuck::bytes_of_mut(&mut other)[bit / 8] ^= 1 << (bit % 8);
            assert!(!is_accepted(&header, &other, &key, now), "bit {bit}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_hash_is_the_standard_librarys(key: [u64; 2], word: u64, rest: [u8; 3]) {
            #[expect(deprecated, reason = "only this name promises SipHash-2-4")]
            let mut expected = core::hash::SipHasher::new_with_keys(key[0], key[1]);
            expected.write(&word.to_le_bytes());
            expected.write(&rest);
            let mut hash = SipHash::new(&Key(key));
            hash.absorb(word);
            let rest = u32::from_le_bytes([rest[0], rest[1], rest[2], 0]);
            prop_assert_eq!(hash.finish(rest.into(), 11), expected.finish());
        }

        #[test]
        fn a_seal_is_good_only_within_the_skew(made: u32, ahead in -200_i32..200, wraps in 0..3_u32) {
            let (header, tuple) = sealed(&Key([1, 2]), Stamp(made));
            let now = Stamp(made.wrapping_add_signed(ahead).wrapping_add(wraps << 16));
            let is_fresh = wraps == 0 && ahead.unsigned_abs() <= Stamp::SKEW.into();
            prop_assert_eq!(is_accepted(&header, &tuple, &Key([1, 2]), now), is_fresh);
        }

        #[test]
        fn a_replay_is_never_later_than_what_a_flow_has_seen(seen: u16, since in 0..=2 * Stamp::SKEW) {
            prop_assert!(!Stamp::is_later(seen.wrapping_sub(since), seen));
            prop_assert!(Stamp::is_later(seen.wrapping_add(since + 1), seen));
        }

        #[test]
        fn no_bytes_make_a_header_that_is_accepted(bytes: [u8; 22], now: u32) {
            let (sound, tuple) = sealed(&Key([1, 2]), Stamp(now));
            let mut header: Header = bytemuck::pod_read_unaligned(&bytes);
            prop_assert!(!is_accepted(&header, &tuple, &Key([1, 2]), Stamp(now)));
            header = Header::new(Family::V4, header.pod(), header.rule(), header.mtu());
            header.set_stamp(Stamp(now));
            header.tag = sound.tag;
            prop_assert!(!is_accepted(&header, &tuple, &Key([1, 2]), Stamp(now)));
        }
    }
}
