//! Remembers where a pool of SNAT ports has none free, so that a refusal costs no search.

use core::time::Duration;

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{
    flow::Slot,
    quota::{PortBitmap, PortPool},
    time::{Span, Tick},
};

use crate::{
    kernel::{self, Round},
    maps::{self, BLANK_BITMAP, Lookup, PORT_BITMAPS},
};

const REVIEW_EVERY: Span = Span::of(Duration::from_millis(30));
/// Bounds the ports that are searched again after one review.
const WORDS_PER_REVIEW: u32 = 4;
const REVIEW_OF_ALL: Span = Span(REVIEW_EVERY.0 * PortBitmap::WORDS as u32 / WORDS_PER_REVIEW);
const WORDS_PER_LINE: usize = 8;
const LINES: u32 = (PortBitmap::WORDS / WORDS_PER_LINE) as u32;

/// The pool's entry, if it has ever run short.
#[inline(always)]
pub fn find(pool: &PortPool) -> Option<&'static mut PortBitmap> {
    (maps::globals()?.has_port_bitmaps != 0).then(|| PORT_BITMAPS.lookup(pool))?
}

#[inline(always)]
pub fn find_or_add(pool: &PortPool) -> Option<&'static mut PortBitmap> {
    find(pool).or_else(|| {
        maps::globals()?.has_port_bitmaps = 1;
        let _ = PORT_BITMAPS.insert(pool, BLANK_BITMAP.get(0)?, BPF_NOEXIST.into());
        PORT_BITMAPS.lookup(pool)
    })
}

#[inline(always)]
fn word(bitmap: &mut PortBitmap, group: u32) -> &mut u64 {
    &mut bitmap.full[kernel::opaque(group as usize / 64) % PortBitmap::WORDS]
}

/// Marks a group before it is searched, so that a flow which closes meanwhile is not missed.
#[inline(always)]
pub fn mark_full(bitmap: &mut PortBitmap, group: u32) {
    kernel::set_bits(word(bitmap, group), 1 << (group % 64));
}

#[inline(always)]
pub fn mark_open(bitmap: &mut PortBitmap, group: u32) {
    kernel::keep_bits(word(bitmap, group), !(1 << (group % 64)));
}

/// The first group that may have a free port, or [`PortBitmap::GROUPS`].
#[inline(never)]
pub fn first_open(bitmap: &PortBitmap) -> u32 {
    let (_, first) = kernel::repeat(LINES, (bitmap, PortBitmap::GROUPS), search_line);
    first
}

/// Looks at one cache line of the bitmap.
extern "C" fn search_line(line: u32, (bitmap, first): &mut (&PortBitmap, u32)) -> Round {
    let start = kernel::opaque(line as usize) % LINES as usize * WORDS_PER_LINE;
    for at in start..start + WORDS_PER_LINE {
        let word = kernel::load(&bitmap.full[at]);
        if word != u64::MAX {
            *first = at as u32 * 64 + word.trailing_ones();
            return Round::Done;
        }
    }
    Round::Again
}

/// Has some of the first `groups` searched again from time to time, all of them in turn.
#[inline(always)]
pub fn review(bitmap: &mut PortBitmap, groups: u32, now: Tick) {
    if now.since(bitmap.reviewed) < REVIEW_EVERY {
        return;
    }
    let first = bitmap.next_review;
    let next = first + 64 * WORDS_PER_REVIEW;
    (bitmap.reviewed, bitmap.next_review) = (now, if next < groups { next } else { 0 });
    for step in 0..WORDS_PER_REVIEW {
        *word(bitmap, first + 64 * step) = 0;
    }
}

/// For a floating pool, whose ports come free unnoticed when their hold ends. Only new flows bring
/// about reviews, so this makes up for those that a pause has left out.
#[inline(never)]
pub fn review_after_pause(bitmap: &mut PortBitmap, now: Tick) {
    if now.since(bitmap.reviewed) >= REVIEW_OF_ALL {
        bitmap.full = [0; PortBitmap::WORDS];
    }
}

/// For a flow that has just closed.
#[inline(never)]
pub fn note_closed(slot: &Slot) {
    if let Some(bitmap) = PORT_BITMAPS.lookup(&PortPool::of(slot.flow.reply())) {
        mark_open(bitmap, slot.local.notes.port_group().into());
    }
}
