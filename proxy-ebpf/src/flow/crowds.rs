//! Remembers where a pool of source ports has none free, so that a refusal costs no search.

use core::time::Duration;

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{
    flow::Flow,
    room::{Crowd, PortPool},
    time::{Span, Tick},
};

use crate::{kernel, maps};

const REVIEW_EVERY: Span = Span::of(Duration::from_millis(30));
/// Bounds the ports that are searched again after one review.
const WORDS_PER_REVIEW: u32 = 4;

/// The pool's entry, if it has ever run short.
#[inline(always)]
pub fn find(pool: &PortPool) -> Option<&'static mut Crowd> {
    (maps::cursors()?.has_crowds != 0).then(|| maps::crowd(pool))?
}

#[inline(always)]
pub fn find_or_add(pool: &PortPool) -> Option<&'static mut Crowd> {
    find(pool).or_else(|| {
        maps::cursors()?.has_crowds = 1;
        let _ = maps::CROWDS.insert(pool, maps::blank_crowd()?, BPF_NOEXIST.into());
        maps::crowd(pool)
    })
}

#[inline(always)]
fn word(crowd: &mut Crowd, group: u32) -> &mut u64 {
    &mut crowd.full[kernel::opaque(group as usize / 64) % Crowd::WORDS]
}

/// Marks a group before it is searched, so that a flow which closes meanwhile is not missed.
#[inline(always)]
pub fn mark_full(crowd: &mut Crowd, group: u32) {
    kernel::set_bits(word(crowd, group), 1 << (group % 64));
}

#[inline(always)]
pub fn mark_open(crowd: &mut Crowd, group: u32) {
    kernel::keep_bits(word(crowd, group), !(1 << (group % 64)));
}

/// The first group that may have a free port, or [`Crowd::GROUPS`].
#[inline(never)]
pub fn first_open(crowd: &Crowd) -> u32 {
    // Halving would take as long, and the verifier much longer.
    let mut at = 0;
    while at < Crowd::WORDS - 1 && kernel::load(&crowd.full[at]) == u64::MAX {
        at += 1;
    }
    at as u32 * 64 + crowd.full[at].trailing_ones()
}

/// Has some of the first `groups` searched again from time to time, all of them in turn.
#[inline(always)]
pub fn review(crowd: &mut Crowd, groups: u32, now: Tick) {
    if now.since(crowd.reviewed) < REVIEW_EVERY {
        return;
    }
    let first = crowd.next_review;
    let next = first + 64 * WORDS_PER_REVIEW;
    (crowd.reviewed, crowd.next_review) = (now, if next < groups { next } else { 0 });
    for step in 0..WORDS_PER_REVIEW {
        *word(crowd, first + 64 * step) = 0;
    }
}

/// For a flow that has just closed.
#[inline(never)]
pub fn note_closed(flow: &Flow) {
    let Some(path) = maps::path(flow.path) else {
        return;
    };
    let pool = PortPool::new(&path.source, &path.target, flow.target_port, flow.protocol);
    if let Some(crowd) = maps::crowd(&pool) {
        mark_open(crowd, flow.port_group.into());
    }
}
