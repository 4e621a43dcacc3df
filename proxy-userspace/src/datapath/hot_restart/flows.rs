//! Copies the flow table in rounds, each of which takes over what has changed since the last.
//!
//! The new table fills as it would from packets: unused slots first, then closed ones. Its index
//! and its queue of closed slots are made anew, so their forms are free to change.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    io,
};

use bytemuck::{Zeroable, bytes_of, pod_read_unaligned};
use proxy_common::{
    flow::{Direction, Ending, Handle, Phase, Slot, State},
    host::{AddressPair, Filter},
    next_hop::RouteKey,
    tunnel::Tunnel,
};

use super::{
    index::Index,
    old::{OldDatapath, SlotReader},
};
use crate::datapath::{
    error::{Doing, Error},
    kernel::{MapIds, RawMap},
    routing,
};

/// What has become of an old slot.
#[derive(Clone, Copy, Default)]
struct Seen {
    /// Of its bytes, or zero if it was not in the index.
    digest: u64,
    /// The new slot that holds its flow.
    copy: Option<u32>,
}

pub struct Copier<'a> {
    old: &'a OldDatapath,
    reader: SlotReader,
    tunnel: Tunnel,
    hasher: RandomState,
    /// By old slot.
    seen: Vec<Seen>,
    /// By new slot, the old one that it was last filled from.
    origins: Vec<u32>,
    slots: RawMap,
    index: Index,
    closed: RawMap,
    /// How many of the copies are live.
    pub live: i32,
    /// The routes that the copies need.
    pub clients: HashSet<RouteKey>,
    /// Has the bits that the copies need.
    pub filter: Box<Filter>,
}

impl<'a> Copier<'a> {
    pub fn new(old: &'a OldDatapath, new: &MapIds) -> Result<Self, Error> {
        Ok(Self {
            old,
            reader: SlotReader::new(old)?,
            tunnel: old.tunnel()?,
            hasher: RandomState::new(),
            seen: Vec::new(),
            origins: Vec::new(),
            slots: RawMap::open(new, "FLOWS")?,
            index: Index::open(new)?,
            closed: RawMap::open(new, "CLOSED")?,
            live: 0,
            clients: HashSet::new(),
            filter: Box::new(Filter::zeroed()),
        })
    }

    /// How many of the new slots have been used.
    pub fn used(&self) -> u32 {
        self.origins.len() as u32
    }

    /// Returns how many slots had changed. A round during a pause leaves an exact copy.
    pub fn round(&mut self) -> Result<u32, Error> {
        let (mut changes, mut unplaced) = (0, Vec::new());
        self.old.scan(|origin, held| {
            if self.seen.len() <= origin as usize {
                self.seen.resize(origin as usize + 1, Seen::default());
            }
            let digest = held.map_or(0, |(_, bytes)| self.hasher.hash_one(bytes) | 1);
            if digest == self.seen[origin as usize].digest {
                return Ok(());
            }
            changes += 1;
            self.seen[origin as usize].digest = digest;
            let slot = held.map(|(_, bytes)| self.reader.read(bytes)).transpose()?;
            if let Some(slot) = self.update(origin, slot)?
                && !self.place(origin, &slot)?
                && slot.flow.state.is_live()
            {
                unplaced.push((origin, slot));
            }
            Ok(())
        })?;
        // Flows that closed have made room by now.
        for (origin, slot) in unplaced {
            if !self.place(origin, &slot)? {
                return Err(io::Error::other("the new table is full")).doing("migrate the flows");
            }
        }
        Ok(changes)
    }

    /// Brings an old slot's copy up to date. Gives the slot back if it now holds another flow.
    fn update(&mut self, origin: u32, slot: Option<Slot>) -> Result<Option<Slot>, Error> {
        let Some(number) = self.seen[origin as usize].copy else {
            return Ok(slot);
        };
        let mut copy: Slot = pod_read_unaligned(&self.slots.at(number)?);
        let before = copy.flow.state;
        let identity =
            |Slot { flow, .. }: &Slot| (flow.state.generation(), flow.created, *flow.original());
        if let Some(same) = slot.filter(|slot| identity(slot) == identity(&copy)) {
            self.write(number, before, &same)?;
            return Ok(None);
        }
        copy.flow.state = before.ended(Ending::FINISHED).without(State::INDEXED);
        self.write(number, before, &copy)?;
        self.seen[origin as usize].copy = None;
        Ok(slot)
    }

    /// False if there is no room. A closed flow takes only an unused slot.
    fn place(&mut self, origin: u32, slot: &Slot) -> Result<bool, Error> {
        let state = slot.flow.state;
        let number = if self.used() < self.slots.entries {
            self.origins.push(origin);
            self.used() - 1
        } else if state.is_live()
            && let Some(number) = self.closed.pop()?
        {
            let number: u32 = pod_read_unaligned(&number);
            let former = std::mem::replace(&mut self.origins[number as usize], origin);
            if self.seen[former as usize].copy == Some(number) {
                self.update(former, None)?;
            }
            number
        } else {
            return Ok(false);
        };
        self.seen[origin as usize].copy = Some(number);
        self.clients.extend(routing::routes_of(slot, &self.tunnel));
        self.filter.add_port(slot.flow.original().destination_port);
        self.filter.add_pair(&AddressPair::of(slot.flow.reply()));
        // As if it had been live and not in the index, so that it gets there and, if closed, is queued.
        let before = state.in_phase(Phase::OPENING).without(State::INDEXED);
        self.write(number, before, slot).map(|()| true)
    }

    /// Writes a slot whose state was `before`, and makes the index and the queue follow.
    fn write(&mut self, number: u32, before: State, slot: &Slot) -> Result<(), Error> {
        self.slots.set(&number.to_ne_bytes(), bytes_of(slot))?;
        let after = slot.flow.state;
        let counts = |state: State| state.is_live() && state.has_any(State::INDEXED);
        self.live += i32::from(counts(after)) - i32::from(counts(before));
        for (direction, tuple) in [Direction::ORIGINAL, Direction::REPLY]
            .into_iter()
            .zip(&slot.flow.tuples)
        {
            let handle = Handle {
                slot: number,
                generation: after.generation(),
                direction,
            };
            match [before, after].map(|state| state.has_any(State::indexed(direction))) {
                [false, true] => self.index.insert(tuple, &handle)?,
                [true, false] => self.index.remove(tuple, &handle)?,
                _ => {}
            }
        }
        if before.is_live() && !after.is_live() {
            self.closed.set(&[], &number.to_ne_bytes())?;
        }
        Ok(())
    }
}
