//! Finds, enters and removes keys: see `proxy_common::index`.
//!
//! A key goes to a seat or to `SPILLED`, and then looks for itself in the other. So of two CPUs
//! that enter one key at the same instant, at least one steps back.

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{
    flow::{Handle, Key, Side},
    index::{Bucket, Head, SEATS, Seat, Tag},
};

use crate::{kernel, maps};

/// The error for a key that is taken.
pub const TAKEN: i32 = -17;
const NO_BUCKET: i32 = -2;

#[inline(always)]
fn home(key: &Key) -> Option<(&'static mut Bucket, Tag)> {
    let home = maps::salt()?.home(key);
    Some((maps::bucket(home.bucket)?, home.tag))
}

#[inline(always)]
pub fn bucket(key: &Key) -> Option<&'static Bucket> {
    Some(home(key)?.0)
}

#[inline(always)]
fn seat(bucket: &mut Bucket, at: usize) -> Option<&mut Seat> {
    let at = kernel::opaque(at);
    (at < SEATS).then(|| &mut bucket.seats[at])
}

/// In the caller's own code, for the searches that every packet or every new flow makes.
#[inline(always)]
pub fn search(key: &Key, found: &mut Handle) -> bool {
    let Some((bucket, tag)) = home(key) else {
        return false;
    };
    let head = kernel::load(&bucket.head);
    if let Some(handle) = seated(bucket, head, tag, key) {
        *found = handle;
        return true;
    }
    head.has_spilled() && maps::spilled(key).map(|handle| *found = handle).is_some()
}

/// The seat that has the key's tag. The caller must check that its slot holds the key.
#[inline(always)]
pub fn guess(key: &Key) -> Option<Seat> {
    let (bucket, tag) = home(key)?;
    let at = kernel::load(&bucket.head).seat_of(tag)?;
    Some(kernel::load(seat(bucket, at)?))
}

#[inline(always)]
pub fn find(key: &Key) -> Option<Handle> {
    #[inline(never)]
    fn shared(key: &Key, found: &mut Handle) -> bool {
        search(key, found)
    }
    let mut found = Handle::default();
    shared(key, &mut found).then_some(found)
}

#[inline(always)]
fn seated(bucket: &mut Bucket, head: Head, tag: Tag, key: &Key) -> Option<Handle> {
    let seat = kernel::load(seat(bucket, head.seat_of(tag)?)?);
    let (slot, side) = (seat.slot(), seat.side());
    let flow = maps::flow(slot)?;
    // Read first. Should the slot change hands during the comparison, its generation will tell.
    let generation = kernel::load(&flow.state).generation();
    kernel::barrier();
    let holds = if side == Side::CLIENT {
        flow.client_key() == *key
    } else {
        flow.target_key(maps::path(flow.path)?) == *key
    };
    (holds && seat.is_for(generation)).then_some(Handle {
        slot,
        generation,
        side,
    })
}

/// Claims a key, which the slot must already hold.
#[inline(always)]
pub fn enter(key: &Key, handle: &Handle) -> Result<(), i32> {
    let (bucket, tag) = home(key).ok_or(NO_BUCKET)?;
    let head = kernel::load(&bucket.head);
    if take_seat(bucket, head, tag, handle).is_none() {
        return spill(key, handle);
    }
    if head.has_spilled() && maps::spilled(key).is_some() {
        remove(key, handle);
        return Err(TAKEN);
    }
    Ok(())
}

/// The seat is filled before its tag shows, and the tag shows only if the head is still `head`.
#[inline(always)]
fn take_seat(bucket: &mut Bucket, head: Head, tag: Tag, handle: &Handle) -> Option<()> {
    let at = head.vacancy(tag)?;
    let marked = head.0 + Head::mark(at, tag);
    if !kernel::exchange(&mut seat(bucket, at)?.0, Seat::EMPTY.0, Seat::of(handle).0) {
        return None;
    }
    if !kernel::exchange(&mut bucket.head.0, head.0, marked) {
        *seat(bucket, at)? = Seat::EMPTY;
        return None;
    }
    Some(())
}

#[inline(never)]
fn spill(key: &Key, handle: &Handle) -> Result<(), i32> {
    let (bucket, tag) = home(key).ok_or(NO_BUCKET)?;
    kernel::add(&mut bucket.head.0, Head::SPILL);
    let mut result = maps::SPILLED.insert(key, handle, BPF_NOEXIST.into());
    if result.is_ok() {
        // An atomic step, so that the entry shows before the head is read.
        let head = Head(kernel::add(&mut bucket.head.0, kernel::opaque(0) as u64));
        if seated(bucket, head, tag, key).is_none() {
            return Ok(());
        }
        let _ = maps::SPILLED.remove(key);
        result = Err(TAKEN);
    }
    kernel::add(&mut bucket.head.0, Head::SPILL.wrapping_neg());
    result
}

/// Only for the one who entered the key, or has cleared its flag in the flow's state.
#[inline(never)]
pub fn remove(key: &Key, handle: &Handle) {
    let Some((bucket, tag)) = home(key) else {
        return;
    };
    let at = kernel::load(&bucket.head).seat_of(tag).unwrap_or(SEATS);
    if seat(bucket, at).is_some_and(|seat| kernel::load(seat) == Seat::of(handle)) {
        kernel::add(&mut bucket.head.0, Head::mark(at, tag).wrapping_neg());
        if let Some(seat) = seat(bucket, at) {
            *seat = Seat::EMPTY;
        }
    } else if maps::SPILLED.remove(key).is_ok() {
        kernel::add(&mut bucket.head.0, Head::SPILL.wrapping_neg());
    }
}
