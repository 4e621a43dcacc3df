//! Edits TCP options: MSS clamping, and the sequence adjustment of timestamps and SACK blocks.

use proxy_common::{checksum::Sum, flow::tcp::ACK, nat::Rewrite};

use crate::{kernel::Skb, packet::Packet};

/// Returns the change to the checksum.
#[inline(never)]
pub fn edit(skb: Skb, packet: &Packet, rewrite: &Rewrite) -> u32 {
    let (options, mut change) = (&packet.options, Sum::ZERO);
    let mut add = |at: u8, amount: u32| {
        change = change.plus(add_to_word(skb, packet.l4 + u32::from(at), amount));
    };
    if options.mss_at != 0 && u32::from(options.mss) > rewrite.max_mss {
        // The word has the option's kind and length in its upper half.
        add(
            options.mss_at,
            rewrite.max_mss.wrapping_sub(options.mss.into()),
        );
    }
    if options.stamps_at != 0 && rewrite.own.stamp != 0 {
        add(options.stamps_at, rewrite.own.stamp);
    }
    if packet.segment.has(ACK) && rewrite.echoed.seq | rewrite.echoed.stamp != 0 {
        if options.stamps_at != 0 {
            add(options.stamps_at + 4, rewrite.echoed.stamp);
        }
        for edge in 0..8 {
            if edge >= options.sack_edges {
                break;
            }
            add(options.sack_at + 4 * edge, rewrite.echoed.seq);
        }
    }
    change.word()
}

/// Adds to the big-endian word at `offset`, and returns the change to the checksum.
#[inline(never)]
fn add_to_word(skb: Skb, offset: u32, amount: u32) -> u32 {
    let Some(word) = skb.header::<u32>(offset) else {
        return 0;
    };
    // At an odd offset, each byte counts in the other half of the sum.
    (Sum::ZERO.add_to(word, amount).word()).rotate_left(8 * (offset & 1))
}
