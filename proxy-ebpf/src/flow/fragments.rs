//! Leads the later fragments of a datagram, which have no ports, to the flow of its first.
//!
//! One that overtakes its first is held as a copy. When the first comes, a clone of it goes round to
//! this hook once for each copy, and is made into that fragment again. A fragment for an address that
//! is not served here goes on to the stack as well, since its first may never pass this way.

use proxy_common::{
    address::{Address, Port},
    flow::Key,
    fragment::{Datagram, Piece, Progress},
    reason::Reason,
};

use crate::{
    kernel::{self, Round, Skb},
    maps,
    packet::{Packet, parse},
    work::{Step, Work},
};

/// The mark of such a clone. Its control block has the number of copies that are left.
pub const REPLAY: u32 = 0x0fa1_1f7b;

/// Kept in the CPU's scratch space, for lack of stack.
#[repr(C)]
pub struct Scratch {
    /// The datagram's id stands in for the ports, and the last word numbers a piece.
    key: Key,
    datagram: Datagram,
    piece: Piece,
}

/// The entry of the packet's datagram. It leaves the key in `work`.
#[inline(always)]
fn current(work: &mut Work) -> Option<&'static mut Datagram> {
    let packet = &work.packet;
    work.fragments.key = Key {
        remote_port: Port(packet.id as u16),
        local_port: Port((packet.id >> 16) as u16),
        ..packet.key
    };
    maps::datagram(&work.fragments.key).filter(|datagram| datagram.is_current(work.now))
}

/// Makes a new entry in the place of any that [`current`] has found.
#[inline(always)]
fn begin(work: &mut Work, owner: u32) -> Option<&'static mut Datagram> {
    let Scratch { key, datagram, .. } = &mut work.fragments;
    *datagram = Datagram::default();
    (datagram.handle, datagram.id) = (work.handle, work.fragment_id);
    (datagram.began, datagram.owner) = (work.now, owner);
    maps::DATAGRAMS.insert(&*key, &*datagram, 0).ok()?;
    maps::datagram(key)
}

/// Counts the fragment in hand, and forgets a datagram that is whole.
#[inline(never)]
fn count(datagram: &mut Datagram, work: &Work) {
    let packet = &work.packet;
    let is_last = !packet.is(Packet::MORE);
    if (datagram.progress).note(packet.offset, packet.transport_len(), is_last) {
        let _ = maps::DATAGRAMS.remove(&work.fragments.key);
    }
}

/// For a first fragment that is about to be forwarded, and still has its own IP header.
#[inline(never)]
pub fn remember(skb: Skb, work: &mut Work) -> Step {
    let waiting = current(work).filter(|datagram| datagram.owner == Datagram::UNKNOWN);
    let early = waiting.map_or(0, |datagram| datagram.early);
    count(begin(work, Datagram::FLOW).ok_or(Reason::Fragment)?, work);
    replay(skb, early.min(Piece::MOST_PER_DATAGRAM))
}

/// For a first fragment that is not forwarded, so that the others are not either. If it `is_theirs`,
/// the stack gets those that were held back from it.
#[inline(never)]
pub fn disown(skb: Skb, work: &mut Work, is_theirs: bool) {
    let waiting = current(work).filter(|datagram| datagram.owner == Datagram::UNKNOWN);
    let Some(datagram) = waiting.or_else(|| begin(work, Datagram::STACK)) else {
        return;
    };
    datagram.owner = Datagram::STACK;
    if is_theirs && datagram.early != 0 && work.recent.is_local(&work.packet.destination) {
        // They are counted as they come round.
        datagram.progress = Progress::default();
        let _ = replay(skb, datagram.early.min(Piece::MOST_PER_DATAGRAM));
    }
    count(datagram, work);
}

/// For a later fragment. If its datagram is a flow's, this leaves the handle and the new id in `work`.
#[inline(never)]
pub fn recall(skb: Skb, work: &mut Work) -> Step {
    let found = current(work).or_else(|| begin(work, Datagram::UNKNOWN));
    let datagram = found.ok_or(Reason::NotOurs)?;
    let owner = kernel::load(&datagram.owner);
    (work.handle, work.fragment_id) = (datagram.handle, datagram.id);
    if owner == Datagram::UNKNOWN {
        // Its copy will get a new header.
        (work.adder.check_header(skb, &work.packet)).map_err(|_| Reason::NotOurs)?;
        let pieces = work.packet.transport_len().div_ceil(Piece::LONGEST);
        kernel::repeat(pieces, (skb, &mut *work), keep_piece);
    }
    count(datagram, work);
    if owner == Datagram::FLOW {
        Ok(())
    } else if owner == Datagram::UNKNOWN && work.recent.is_local(&work.packet.destination) {
        Err(Reason::Held)
    } else {
        Err(Reason::NotOurs)
    }
}

extern "C" fn keep_piece(round: u32, (skb, work): &mut (Skb, &mut Work)) -> Round {
    let (packet, Scratch { key, piece, .. }) = (&work.packet, &mut work.fragments);
    let Some(datagram) = maps::datagram(key) else {
        return Round::Done;
    };
    let start = round * Piece::LONGEST;
    let rest = packet.transport_len().saturating_sub(start);
    (piece.offset, piece.len) = (packet.offset + start, rest.min(Piece::LONGEST));
    piece.more = (rest > Piece::LONGEST || packet.is(Packet::MORE)).into();
    let number = kernel::add(&mut datagram.early, 1);
    if number >= Piece::MOST_PER_DATAGRAM
        || (skb.load(packet.l4 + start, &mut piece.bytes, piece.len)).is_err()
    {
        return Round::Done;
    }
    key.zero = number as u16;
    let _ = maps::EARLY.insert(&*key, &*piece, 0);
    key.zero = 0;
    Round::Again
}

#[inline(always)]
fn replay(skb: Skb, left: u32) -> Step {
    if left == 0 {
        return Ok(());
    }
    let mark = skb.mark();
    skb.set_note([left, 0, 0, 0, 0]);
    skb.set_mark(REPLAY);
    let cloned = skb.clone_to_ingress();
    skb.set_mark(mark);
    cloned
}

/// Makes a clone of a first fragment into one of the fragments that came before it.
#[inline(never)]
pub fn restore(skb: Skb, work: &mut Work) -> Step {
    let number = skb.note()[0].checked_sub(1).ok_or(Reason::Fragment)?;
    skb.set_mark(0);
    replay(skb, number)?;
    parse::network(skb, &mut work.packet)?;
    current(work).ok_or(Reason::Fragment)?;
    let (packet, envelope, key) = (&work.packet, &mut work.envelope, &mut work.fragments.key);
    key.zero = number as u16;
    let piece = maps::early(key).ok_or(Reason::Fragment)?;
    envelope.copy(packet);
    (envelope.offset, envelope.payload) = (piece.offset, piece.len);
    if piece.more == 0 {
        envelope.shape &= !Packet::MORE;
    }
    skb.resize(packet.l4 + piece.len)?;
    skb.overwrite(packet.l4, &piece.bytes, piece.len)?;
    let _ = maps::EARLY.remove(&*key);
    envelope.replace_headers(skb, packet)
}

/// An IP id for a datagram to this address. Many senders share the proxy's address, and their own
/// ids could clash. These come round again only after 65,536 others.
#[inline(never)]
pub fn new_id(destination: &Address) -> u32 {
    let (Some(cursors), Some(salt)) = (maps::cursors(), maps::salt()) else {
        return kernel::random();
    };
    // The offset keeps one peer from telling another's ids, and IPv6 has room for chance as well.
    let offset = destination
        .digest()
        .wrapping_mul(u64::from(salt.words[0]) << 1 | 1)
        >> 48;
    let id = kernel::add(&mut cursors.datagrams, 1).wrapping_add(offset as u32);
    kernel::random() << 16 | id & 0xffff
}
