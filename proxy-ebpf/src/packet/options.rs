//! Finds the TCP options that tracking and translation need.

use proxy_common::{
    flow::tcp::SYN,
    reason::{Reason::Malformed, Step},
};

use super::{
    headers::Tcp,
    parsed::{Options, Packet},
};
use crate::kernel::{self, Round, Skb};

const END: u8 = 0;
const NOP: u8 = 1;
const MSS: u8 = 2;
const WINDOW_SCALE: u8 = 3;
const SACK: u8 = 5;
const TIMESTAMPS: u8 = 8;
const FIRST: u8 = size_of::<Tcp>() as u8;
const MAX_LEN: u32 = 40;
/// How nearly every segment after the handshake begins its options (RFC 7323, appendix A).
const ONLY_TIMESTAMPS: u32 = u32::from_ne_bytes([NOP, NOP, TIMESTAMPS, 10]);

/// Fills in `packet.options` and the segment's window scale, unless that has been done.
#[inline(never)]
pub fn read(skb: Skb, packet: &mut Packet) -> Step {
    if packet.options.are_read != 0 || packet.is(Packet::LATER) {
        return Ok(());
    }
    // They are edited in place.
    skb.pulled::<u8>(packet.data - 1).ok_or(Malformed)?;
    packet.options = Options {
        are_read: 1,
        cursor: FIRST,
        ..Options::default()
    };
    let len = packet.data - packet.l4 - u32::from(FIRST);
    match skb.header::<[u32; 3]>(packet.l4 + u32::from(FIRST)) {
        _ if len == 0 => {}
        Some(&mut [ONLY_TIMESTAMPS, stamp, _]) if len == 12 => {
            (packet.options.stamps_at, packet.options.stamp) = (FIRST + 4, u32::from_be(stamp));
        }
        _ => _ = kernel::repeat(MAX_LEN, (skb, packet), step),
    }
    Ok(())
}

extern "C" fn step(_: u32, (skb, packet): &mut (Skb, &mut Packet)) -> Round {
    let (at, options) = (packet.options.cursor, &mut packet.options);
    let start = packet.l4 + u32::from(at);
    let Some(&mut [kind, len]) = skb.header::<[u8; 2]>(start) else {
        return Round::Done;
    };
    let len = if kind == NOP { 1 } else { len };
    let end = start + u32::from(len);
    if kind == END || (kind != NOP && len < 2) || end > packet.data {
        return Round::Done;
    }
    options.cursor = at + len;
    let is_syn = packet.segment.has(SYN);
    match (kind, len) {
        (MSS, 4) if is_syn => {
            let mss = skb.header(start + 2).map_or(0, |mss| u16::from_be(*mss));
            (options.mss_at, options.mss) = (at, mss);
        }
        (WINDOW_SCALE, 3) if is_syn => {
            packet.segment.scale = skb.header(start + 2).map_or(0, |scale| *scale);
        }
        (TIMESTAMPS, 10) => {
            let stamp = skb
                .header(start + 2)
                .map_or(0, |stamp| u32::from_be(*stamp));
            (options.stamps_at, options.stamp) = (at + 2, stamp);
        }
        (SACK, _) => (options.sack_at, options.sack_edges) = (at + 2, (len - 2) / 8 * 2),
        _ => {}
    }
    if end == packet.data {
        Round::Done
    } else {
        Round::Again
    }
}
