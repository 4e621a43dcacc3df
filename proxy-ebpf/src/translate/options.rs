//! Edits TCP options: MSS clamping, and the sequence adjustment of timestamps and SACK blocks.

use proxy_common::{checksum::Sum, flow::tcp::ACK, nat::Rewrite};

use crate::{
    kernel::{self, Round, Skb},
    packet::Packet,
};

/// Returns the change to the checksum.
#[inline(never)]
pub fn edit(skb: Skb, packet: &Packet, rewrite: &Rewrite) -> u32 {
    let (options, mut change) = (&packet.options, 0);
    let offset = |at: u8| packet.l4 + u32::from(at);
    if options.mss_at != 0 && u32::from(options.mss) > rewrite.max_mss {
        // The word has the option's kind and length in its upper half.
        let lowering = rewrite.max_mss.wrapping_sub(options.mss.into());
        change = add_to_word(skb, offset(options.mss_at), lowering, change);
    }
    if options.stamps_at != 0 && rewrite.own.stamp != 0 {
        change = add_to_word(skb, offset(options.stamps_at), rewrite.own.stamp, change);
    }
    if packet.segment.has(ACK) && rewrite.echoed.seq | rewrite.echoed.stamp != 0 {
        if options.stamps_at != 0 {
            change = add_to_word(
                skb,
                offset(options.stamps_at) + 4,
                rewrite.echoed.stamp,
                change,
            );
        }
        if options.sack_edges != 0 {
            let edges = (skb, offset(options.sack_at), rewrite.echoed.seq, change);
            (.., change) = kernel::repeat(options.sack_edges.into(), edges, add_to_edge);
        }
    }
    change
}

extern "C" fn add_to_edge(
    edge: u32,
    (skb, first, amount, change): &mut (Skb, u32, u32, u32),
) -> Round {
    *change = add_to_word(*skb, *first + 4 * edge, *amount, *change);
    Round::Again
}

/// Adds to the big-endian word at `offset`, and the checksum's change to `change`.
#[inline(never)]
fn add_to_word(skb: Skb, offset: u32, amount: u32, change: u32) -> u32 {
    let Some(word) = skb.header::<u32>(offset) else {
        return change;
    };
    // At an odd offset, each byte counts in the other half of the sum.
    let own = (Sum::ZERO.add_to(word, amount).word()).rotate_left(8 * (offset & 1));
    Sum::ZERO.plus(change).plus(own).word()
}
