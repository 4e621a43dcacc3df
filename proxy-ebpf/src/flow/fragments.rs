//! Leads the later fragments of a datagram, which have no ports, to the flow of its first.

use core::time::Duration;

use proxy_common::{
    address::Port,
    flow::{Datagram, Key},
    reason::Reason,
    time::Span,
};

use crate::{
    maps,
    packet::Packet,
    work::{Step, Work},
};

/// Fragments travel together. A short memory keeps a reused id from being mistaken.
const MEMORY: Span = Span::of(Duration::from_secs(2));

#[inline(always)]
fn key(packet: &Packet) -> Key {
    Key {
        remote_port: Port(packet.id as u16),
        local_port: Port((packet.id >> 16) as u16),
        ..packet.key
    }
}

#[inline(always)]
pub fn remember(work: &Work) -> Step {
    let datagram = Datagram {
        handle: work.handle,
        id: work.fragment_id,
        seen: work.now,
    };
    maps::DATAGRAMS
        .insert(key(&work.packet), datagram, 0)
        .map_err(|_| Reason::Fragment)
}

/// For a first fragment that is not forwarded, so that the others are not either.
#[inline(never)]
pub fn forget(work: &Work) {
    let _ = maps::DATAGRAMS.remove(key(&work.packet));
}

/// Leaves the handle and the new id in `work`. Without them the fragment may be the namespace's own.
#[inline(never)]
pub fn recall(work: &mut Work) -> Step {
    let datagram = maps::datagram(&key(&work.packet)).ok_or(Reason::NotOurs)?;
    if work.now.since(datagram.seen) > MEMORY {
        return Err(Reason::NotOurs);
    }
    (work.handle, work.fragment_id) = (datagram.handle, datagram.id);
    Ok(())
}
