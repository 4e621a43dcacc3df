//! The Internet checksum (RFC 1071), and changes to one (RFC 1624).

use crate::address::{Address, Protocol};

/// A one's complement sum of words as they lie in memory, which makes byte order irrelevant.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum(pub u64);

impl Sum {
    pub const ZERO: Self = Self(0);

    /// The sum of a transport's pseudo-header, in either family.
    #[inline(always)]
    pub const fn pseudo_header(
        source: &Address,
        destination: &Address,
        protocol: Protocol,
        len: u32,
    ) -> Self {
        Self::ZERO
            .plus_address(source)
            .plus_address(destination)
            .plus((protocol.0 as u32 + len).to_be())
    }

    #[inline(always)]
    #[must_use]
    pub const fn plus(self, word: u32) -> Self {
        Self(self.0 + word as u64)
    }

    #[inline(always)]
    #[must_use]
    pub const fn minus(self, word: u32) -> Self {
        self.plus(!word)
    }

    /// The change that comes of writing `new` over `old`.
    #[inline(always)]
    #[must_use]
    pub const fn replace(self, old: u32, new: u32) -> Self {
        self.minus(old).plus(new)
    }

    /// Writes `new` over a field, and takes the change in.
    #[inline(always)]
    #[must_use]
    pub const fn write(self, field: &mut u32, new: u32) -> Self {
        self.replace(core::mem::replace(field, new), new)
    }

    /// Adds to a big-endian field, and takes the change in.
    #[inline(always)]
    #[must_use]
    pub const fn add_to(self, field: &mut u32, amount: u32) -> Self {
        self.write(field, u32::from_be(*field).wrapping_add(amount).to_be())
    }

    /// The `ffff` of a mapped IPv4 address is a one's complement zero, so this suits both families.
    #[inline(always)]
    #[must_use]
    pub const fn plus_address(self, address: &Address) -> Self {
        let [a, b, c, d] = address.0;
        self.plus(a).plus(b).plus(c).plus(d)
    }

    #[inline(always)]
    #[must_use]
    pub const fn minus_address(self, address: &Address) -> Self {
        let [a, b, c, d] = address.0;
        self.minus(a).minus(b).minus(c).minus(d)
    }

    /// The sum in 32 bits, as the kernel's helpers take it.
    #[inline(always)]
    pub const fn word(self) -> u32 {
        let once = (self.0 & 0xffff_ffff) + (self.0 >> 32);
        (once + (once >> 32)) as u32
    }

    /// The same sum in 16 bits. All that is then worked out from it takes fewer steps.
    #[inline(always)]
    #[must_use]
    pub const fn folded(self) -> Self {
        Self(!self.field() as u64)
    }

    /// The value of a checksum field over the summed words.
    #[inline(always)]
    pub const fn field(self) -> u16 {
        let word = self.word();
        let once = (word & 0xffff) + (word >> 16);
        !((once + (once >> 16)) as u16)
    }

    /// A checksum field after the words under it changed by this sum.
    #[inline(always)]
    pub const fn apply(self, field: u16) -> u16 {
        self.plus(!field as u32).field()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn of(words: &[u32]) -> Sum {
        words.iter().fold(Sum::ZERO, |sum, &word| sum.plus(word))
    }

    #[test]
    fn the_example_of_rfc_1071_sums_as_printed() {
        let words = [[0x00, 0x01, 0xf2, 0x03], [0xf4, 0xf5, 0xf6, 0xf7]].map(u32::from_ne_bytes);
        assert_eq!((!of(&words).field()).to_ne_bytes(), [0xdd, 0xf2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_patched_checksum_equals_a_fresh_one(mut words: [u32; 8], new in 1u32..) {
            let before = of(&words).field();
            let patched = Sum::ZERO.write(&mut words[3], new).apply(before);
            prop_assert_eq!(patched, of(&words).field());
        }
    }
}
