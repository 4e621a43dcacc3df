//! Leads the later fragments of a datagram, which have no ports, to the flow of its first.
//!
//! One that overtakes its first is held as a copy. When the first comes, a clone of it goes round to
//! this hook once for each copy, and is made into that fragment again. A fragment for an address that
//! is not served here goes on to the stack as well, since its first may never pass this way.

use proxy_common::{
    address::{Address, Port},
    flow::{Handle, Tuple},
    fragment::{Datagram, Piece, Progress},
    reason::{Reason, Step},
};

use crate::{
    kernel::{self, Round, Skb},
    maps::{self, DATAGRAMS, HELD_FRAGMENTS, Lookup, SALT},
    packet::{IpBuilder, Packet, checksum::Checksummer, parse},
};

/// The mark of such a clone. Its control block has the number of copies that are left.
pub const REPLAY: u32 = 0x0fa1_1f7b;

#[repr(C)]
pub struct Fragments {
    /// The IP id that the packet leaves with.
    pub id: u32,
    /// The datagram's own id stands in for the ports, and the last field numbers a piece.
    key: Tuple,
    datagram: Datagram,
    piece: Piece,
}

impl Fragments {
    /// For a later fragment. If its datagram is a flow's, this leaves that flow's handle in `found`.
    #[inline(never)]
    pub fn find(
        &mut self,
        skb: Skb,
        packet: &Packet,
        sums: &mut Checksummer,
        found: &mut Handle,
    ) -> Step {
        let known = self.current(packet);
        // A copy would lose its wrapper. The tunnel keeps a datagram's fragments in order.
        if known.is_none() && packet.is(Packet::UNWRAPPED) {
            return Err(Reason::Fragment);
        }
        let datagram = known.or_else(|| self.begin(packet, Datagram::UNKNOWN));
        let datagram = datagram.ok_or(Reason::NotOurs)?;
        let owner = kernel::load(&datagram.owner);
        (*found, self.id) = (datagram.handle, datagram.id);
        if owner == Datagram::UNKNOWN {
            // Its copy will get a new header.
            sums.check_header(skb, packet)
                .map_err(|_| Reason::NotOurs)?;
            let pieces = packet.transport_len().div_ceil(Piece::LONGEST);
            kernel::repeat(pieces, (skb, packet, &mut *self), hold_piece);
        }
        self.count(packet, datagram);
        if owner == Datagram::FLOW {
            Ok(())
        } else if owner == Datagram::UNKNOWN && maps::is_local(&packet.tuple.destination) {
            Err(Reason::Held)
        } else {
            Err(Reason::NotOurs)
        }
    }

    /// For a first fragment that is about to be forwarded, and still has its own IP header.
    #[inline(never)]
    pub fn remember(&mut self, skb: Skb, packet: &Packet, handle: &Handle) -> Step {
        let held = self.waiting(packet).map_or(0, |datagram| datagram.held);
        self.datagram.handle = *handle;
        let datagram = self.begin(packet, Datagram::FLOW).ok_or(Reason::Fragment)?;
        self.count(packet, datagram);
        replay(skb, held.min(Piece::MOST_PER_DATAGRAM))
    }

    /// For a first fragment that is not forwarded, so that the others are not either. If it
    /// `is_theirs`, the stack gets those that were held back from it.
    #[inline(never)]
    pub fn disown(&mut self, skb: Skb, packet: &Packet, is_theirs: bool) {
        let waiting = self.waiting(packet);
        let Some(datagram) = waiting.or_else(|| self.begin(packet, Datagram::STACK)) else {
            return;
        };
        datagram.owner = Datagram::STACK;
        if is_theirs && datagram.held != 0 && maps::is_local(&packet.tuple.destination) {
            // They are counted as they come round.
            datagram.progress = Progress::default();
            let _ = replay(skb, datagram.held.min(Piece::MOST_PER_DATAGRAM));
        }
        self.count(packet, datagram);
    }

    /// Makes a clone of a first fragment into one of the fragments that came before it.
    #[inline(never)]
    pub fn restore(&mut self, skb: Skb, packet: &mut Packet, header: &mut IpBuilder) -> Step {
        let number = skb.control_block()[0]
            .checked_sub(1)
            .ok_or(Reason::Fragment)?;
        skb.set_mark(0);
        replay(skb, number)?;
        parse::network(skb, packet)?;
        self.current(packet).ok_or(Reason::Fragment)?;
        self.key.zone = number as u16;
        let piece = HELD_FRAGMENTS.lookup(&self.key).ok_or(Reason::Fragment)?;
        header.copy(packet);
        (header.offset, header.payload) = (piece.offset, piece.len);
        if piece.more == 0 {
            header.shape &= !Packet::MORE;
        }
        skb.resize(packet.l4 + piece.len)?;
        skb.overwrite(packet.l4, &piece.bytes, piece.len)?;
        let _ = HELD_FRAGMENTS.remove(&self.key);
        header.replace_headers(skb, packet)
    }

    /// The entry of the packet's datagram. It sets `key`.
    #[inline(always)]
    fn current(&mut self, packet: &Packet) -> Option<&'static mut Datagram> {
        self.key = packet.tuple;
        self.key.source_port = Port(packet.id as u16);
        self.key.destination_port = Port((packet.id >> 16) as u16);
        (DATAGRAMS.lookup(&self.key)).filter(|datagram| datagram.is_current(packet.now))
    }

    /// Likewise, if only later fragments have come so far.
    #[inline(always)]
    fn waiting(&mut self, packet: &Packet) -> Option<&'static mut Datagram> {
        (self.current(packet)).filter(|datagram| datagram.owner == Datagram::UNKNOWN)
    }

    /// Makes a new entry under `key`.
    #[inline(always)]
    fn begin(&mut self, packet: &Packet, owner: u32) -> Option<&'static mut Datagram> {
        let new = &mut self.datagram;
        (new.id, new.began, new.owner) = (self.id, packet.now, owner);
        DATAGRAMS.insert(&self.key, &self.datagram, 0).ok()?;
        DATAGRAMS.lookup(&self.key)
    }

    /// Counts the fragment in hand, and forgets a datagram that is whole.
    #[inline(never)]
    fn count(&self, packet: &Packet, datagram: &mut Datagram) {
        let is_last = !packet.is(Packet::MORE);
        if (datagram.progress).note(packet.offset, packet.transport_len(), is_last) {
            let _ = DATAGRAMS.remove(&self.key);
        }
    }
}

extern "C" fn hold_piece(
    round: u32,
    (skb, packet, fragments): &mut (Skb, &Packet, &mut Fragments),
) -> Round {
    let Fragments { key, piece, .. } = &mut **fragments;
    let Some(datagram) = DATAGRAMS.lookup(&*key) else {
        return Round::Done;
    };
    let start = round * Piece::LONGEST;
    let rest = packet.transport_len().saturating_sub(start);
    (piece.offset, piece.len) = (packet.offset + start, rest.min(Piece::LONGEST));
    piece.more = (rest > Piece::LONGEST || packet.is(Packet::MORE)).into();
    let number = kernel::add(&mut datagram.held, 1);
    if number >= Piece::MOST_PER_DATAGRAM
        || (skb.load(packet.l4 + start, &mut piece.bytes, piece.len)).is_err()
    {
        return Round::Done;
    }
    key.zone = number as u16;
    let _ = HELD_FRAGMENTS.insert(&*key, &*piece, 0);
    key.zone = 0;
    Round::Again
}

#[inline(always)]
fn replay(skb: Skb, left: u32) -> Step {
    if left == 0 {
        return Ok(());
    }
    let mark = skb.mark();
    skb.set_control_block([left, 0, 0, 0, 0]);
    skb.set_mark(REPLAY);
    let cloned = skb.clone_to_ingress();
    skb.set_mark(mark);
    cloned
}

/// An IP id for a datagram to this address. Many senders share the proxy's address, and their own
/// ids could clash. These come round again only after 65,536 others.
#[inline(never)]
pub fn new_id(destination: &Address) -> u32 {
    let (Some(globals), Some(salt)) = (maps::globals(), SALT.get(0)) else {
        return kernel::random();
    };
    // The offset keeps one peer from telling another's ids, and IPv6 has room for chance as well.
    let offset = (destination.digest()).wrapping_mul(u64::from(salt.words[0]) << 1 | 1) >> 48;
    let id = kernel::add(&mut globals.ip_id, 1).wrapping_add(offset as u32);
    kernel::random() << 16 | id & 0xffff
}
