//! Finds, inserts and removes tuples: see `proxy_common::index`.
//!
//! A tuple goes into its bucket or into `OVERFLOW`, and then looks for itself in the other. So of
//! two CPUs that insert one tuple at the same instant, at least one steps back.

use core::hint::cold_path;

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{
    flow::{Direction, Handle, Slot, State, Tuple},
    index::{Bucket, ENTRIES, Entry, Head, Hint, Location, Tag},
};

use crate::{
    kernel::{self, EEXIST, ENOENT},
    maps::{BUCKETS, FLOWS, HINTS, Lookup, OVERFLOW, SALT},
};

#[inline(always)]
fn locate(tuple: &Tuple) -> Option<(&'static mut Bucket, Tag)> {
    let location = SALT.get(0)?.locate(tuple);
    Some((BUCKETS.lookup(location.bucket)?, location.tag))
}

#[inline(always)]
fn entry(bucket: &mut Bucket, at: usize) -> Option<&mut Entry> {
    let at = kernel::opaque(at);
    (at < ENTRIES).then(|| &mut bucket.entries[at])
}

/// The slot whose flow has a packet's tuple, with its handle in `found`. It tries this CPU's hint first.
#[inline(always)]
pub fn search(tuple: &Tuple, found: &mut Handle) -> Option<&'static mut Slot> {
    let location = SALT.get(0)?.locate(tuple);
    let (page, place) = Hint::place(&location);
    let hint = &mut HINTS.lookup(page)?[place];
    if let Some((number, direction)) = hint.read(&location)
        && let Some((slot, state)) = holder(number, direction, tuple)
        && state.has_any(State::indexed(direction))
    {
        *found = Handle::of(number, state).in_direction(direction);
        return Some(slot);
    }
    let slot = search_at(&location, tuple, found)?;
    *hint = Hint::to(found, &location);
    Some(slot)
}

#[inline(always)]
fn search_at(location: &Location, tuple: &Tuple, found: &mut Handle) -> Option<&'static mut Slot> {
    let bucket = BUCKETS.lookup(location.bucket)?;
    let head = kernel::load(&bucket.head);
    if let Some((slot, handle)) = in_bucket(bucket, head, location.tag, tuple) {
        *found = handle;
        return Some(slot);
    }
    cold_path();
    *found = *head.has_overflow().then(|| OVERFLOW.lookup(tuple))??;
    FLOWS.lookup(found.slot)
}

/// As [`search`], but with no hint. One copy of the code serves all the callers that are in no hurry.
#[inline(always)]
pub fn find(tuple: &Tuple) -> Option<(&'static mut Slot, Handle)> {
    #[inline(never)]
    fn shared(tuple: &Tuple, found: &mut Handle) -> Option<&'static mut Slot> {
        search_at(&SALT.get(0)?.locate(tuple), tuple, found)
    }
    let mut found = Handle::default();
    Some((shared(tuple, &mut found)?, found))
}

#[inline(always)]
fn in_bucket(
    bucket: &mut Bucket,
    head: Head,
    tag: Tag,
    tuple: &Tuple,
) -> Option<(&'static mut Slot, Handle)> {
    let entry = kernel::load(entry(bucket, head.position(tag)?)?);
    let (slot, state) = holder(entry.slot(), entry.direction(), tuple)?;
    let handle = Handle::of(entry.slot(), state).in_direction(entry.direction());
    entry.is_for(handle.generation).then_some((slot, handle))
}

/// The slot with this number, if it has the tuple in that direction.
#[inline(always)]
fn holder(number: u32, direction: Direction, tuple: &Tuple) -> Option<(&'static mut Slot, State)> {
    let slot = FLOWS.lookup(number)?;
    // Read first. Should the slot change hands during the comparison, its generation will tell.
    let state = kernel::load(&slot.flow.state);
    // The slot's other two cache lines are needed next. Read now, all three take as long as one.
    kernel::load(&slot.flow.bytes[0]);
    kernel::load(&slot.local.client_interface);
    kernel::barrier();
    (slot.flow.tuples[direction.index()] == *kernel::reread(tuple)).then_some((slot, state))
}

/// Claims a tuple, which the slot must already hold. One that is taken gives `EEXIST`.
#[inline(always)]
pub fn insert(tuple: &Tuple, handle: &Handle) -> Result<(), i32> {
    let (bucket, tag) = locate(tuple).ok_or(ENOENT)?;
    let head = kernel::load(&bucket.head);
    if insert_in_bucket(bucket, head, tag, handle).is_none() {
        return insert_in_overflow(tuple, handle);
    }
    if head.has_overflow() && OVERFLOW.lookup(tuple).is_some() {
        remove(tuple, handle);
        return Err(EEXIST);
    }
    Ok(())
}

/// The entry is filled before its tag shows, and the tag shows only if the head is still `head`.
#[inline(always)]
fn insert_in_bucket(bucket: &mut Bucket, head: Head, tag: Tag, handle: &Handle) -> Option<()> {
    let at = head.vacancy(tag)?;
    let marked = head.0 + Head::mark(at, tag);
    if !kernel::exchange(
        &mut entry(bucket, at)?.0,
        Entry::EMPTY.0,
        Entry::of(handle).0,
    ) {
        return None;
    }
    if !kernel::exchange(&mut bucket.head.0, head.0, marked) {
        *entry(bucket, at)? = Entry::EMPTY;
        return None;
    }
    Some(())
}

#[inline(never)]
fn insert_in_overflow(tuple: &Tuple, handle: &Handle) -> Result<(), i32> {
    let (bucket, tag) = locate(tuple).ok_or(ENOENT)?;
    kernel::add(&mut bucket.head.0, Head::OVERFLOW);
    let mut result = OVERFLOW.insert(tuple, handle, BPF_NOEXIST.into());
    if result.is_ok() {
        // An atomic step, so that the entry shows before the head is read.
        let head = Head(kernel::add(&mut bucket.head.0, kernel::opaque(0) as u64));
        if in_bucket(bucket, head, tag, tuple).is_none() {
            return Ok(());
        }
        let _ = OVERFLOW.remove(tuple);
        result = Err(EEXIST);
    }
    kernel::add(&mut bucket.head.0, Head::OVERFLOW.wrapping_neg());
    result
}

/// Only for the one who inserted the tuple, or has cleared its flag in the flow's state.
#[inline(never)]
pub fn remove(tuple: &Tuple, handle: &Handle) {
    let Some((bucket, tag)) = locate(tuple) else {
        return;
    };
    let at = kernel::load(&bucket.head).position(tag).unwrap_or(ENTRIES);
    if entry(bucket, at).is_some_and(|entry| kernel::load(entry) == Entry::of(handle)) {
        kernel::add(&mut bucket.head.0, Head::mark(at, tag).wrapping_neg());
        if let Some(entry) = entry(bucket, at) {
            *entry = Entry::EMPTY;
        }
    } else if OVERFLOW.remove(tuple).is_ok() {
        kernel::add(&mut bucket.head.0, Head::OVERFLOW.wrapping_neg());
    }
}
