//! Copies the flow table in rounds, each of which takes over what has changed since the last.
//!
//! The new table fills as it would from packets: unused slots first, then closed ones. Its index
//! and its queue of closed slots are made anew, so their forms are free to change.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    io,
};

use bytemuck::{bytes_of, bytes_of_mut, pod_read_unaligned};
use proxy_common::{
    flow::{Flow, Handle, Key, Side},
    next_hop::RouteKey,
    state::{Ending, Phase, State},
    tables::{Cursors, Path, PathId},
};

use super::{index::Index, layout::Conversion, plane::Plane};
use crate::datapath::{
    error::{Doing, Error},
    kernel::{MapIds, RawMap, Window},
};

/// Visits each slot that was ever used: with its bytes if it holds a key, and not at all if it
/// changed while they were read.
pub(super) fn scan(
    old: &Plane,
    mut visit: impl FnMut(u32, Option<(State, &[u8])>) -> Result<(), Error>,
) -> Result<(), Error> {
    let table = old.map("FLOWS")?;
    let used = old.single::<Cursors>("CURSORS")?.fresh.min(table.entries);
    let state_at = old.record("FLOWS")?.word("state", table.value_size)?;
    let mut words = vec![0_u64; table.value_size.div_ceil(8)];
    Window::each(table.fd(), table.value_size, used, |slot, record| {
        let state: State = record.read(state_at);
        if !state.has_any(State::BOTH_KEYS) {
            return visit(slot, None);
        }
        for (index, word) in words.iter_mut().enumerate() {
            *word = record.read(index * 8);
        }
        if record.read::<State>(state_at) == state {
            visit(slot, Some((state, bytemuck::cast_slice(&words))))?;
        }
        Ok(())
    })
}

pub fn count_live(old: &Plane) -> Result<u32, Error> {
    let mut live = 0;
    scan(old, |_, held| {
        live += u32::from(held.is_some_and(|(state, _)| state.is_live()));
        Ok(())
    })?;
    Ok(live)
}

/// What has become of an old slot.
#[derive(Clone, Copy, Default)]
struct Seen {
    /// Of its bytes, or zero if it had no key.
    digest: u64,
    /// The new slot that holds its flow.
    copy: Option<u32>,
}

pub struct Copier<'a> {
    old: &'a Plane,
    conversion: Conversion,
    hasher: RandomState,
    /// By old slot.
    seen: Vec<Seen>,
    /// By new slot, the old one that it was last filled from.
    origins: Vec<u32>,
    flows: RawMap,
    index: Index,
    closed: RawMap,
    path_map: RawMap,
    paths: HashMap<PathId, Path>,
    live: i32,
    clients: HashSet<RouteKey>,
}

impl<'a> Copier<'a> {
    /// The new plane must have its paths.
    pub fn new(old: &'a Plane, new: &MapIds) -> Result<Self, Error> {
        Ok(Self {
            old,
            conversion: old.conversion("FLOWS")?,
            hasher: RandomState::new(),
            seen: Vec::new(),
            origins: Vec::new(),
            flows: RawMap::open(new, "FLOWS")?,
            index: Index::open(new)?,
            closed: RawMap::open(new, "CLOSED")?,
            path_map: RawMap::open(new, "PATHS")?,
            paths: HashMap::new(),
            live: 0,
            clients: HashSet::new(),
        })
    }

    /// How many of the new slots have been used.
    pub fn used(&self) -> u32 {
        self.origins.len() as u32
    }

    /// How many of the copies are live.
    pub fn live(&self) -> i32 {
        self.live
    }

    /// The routes that the copies need.
    pub fn clients(&self) -> &HashSet<RouteKey> {
        &self.clients
    }

    /// Returns how many slots had changed. A round during a pause leaves an exact copy.
    pub fn round(&mut self) -> Result<u32, Error> {
        let (mut changes, mut homeless) = (0, Vec::new());
        scan(self.old, |slot, held| {
            if self.seen.len() <= slot as usize {
                self.seen.resize(slot as usize + 1, Seen::default());
            }
            let digest = held.map_or(0, |(_, bytes)| self.hasher.hash_one(bytes) | 1);
            if digest == self.seen[slot as usize].digest {
                return Ok(());
            }
            changes += 1;
            self.seen[slot as usize].digest = digest;
            let flow = held.map(|(_, bytes)| {
                let mut flow = Flow::default();
                self.conversion.apply(bytes, bytes_of_mut(&mut flow));
                flow
            });
            if let Some(flow) = self.update(slot, flow)?
                && !self.place(slot, &flow)?
                && flow.state.is_live()
            {
                homeless.push((slot, flow));
            }
            Ok(())
        })?;
        // Flows that closed have made room by now.
        for (slot, flow) in homeless {
            if !self.place(slot, &flow)? {
                return Err(io::Error::other("the new table is full")).doing("migrate the flows");
            }
        }
        Ok(changes)
    }

    /// Brings an old slot's copy up to date. Gives the flow back if it is another one.
    fn update(&mut self, origin: u32, flow: Option<Flow>) -> Result<Option<Flow>, Error> {
        let Some(slot) = self.seen[origin as usize].copy else {
            return Ok(flow);
        };
        let copy: Flow = pod_read_unaligned(&self.flows.at(slot)?);
        let identity = |flow: &Flow| (flow.state.generation(), flow.created, flow.client_key());
        if let Some(same) = flow.filter(|flow| identity(flow) == identity(&copy)) {
            self.write(slot, &copy, &same)?;
            return Ok(None);
        }
        let state = copy.state.ended(Ending::FINISHED).without(State::BOTH_KEYS);
        self.write(slot, &copy, &Flow { state, ..copy })?;
        self.seen[origin as usize].copy = None;
        Ok(flow)
    }

    /// False if there is no room. A closed flow takes only an unused slot.
    fn place(&mut self, origin: u32, flow: &Flow) -> Result<bool, Error> {
        let slot = if self.used() < self.flows.entries {
            self.origins.push(origin);
            self.used() - 1
        } else if flow.state.is_live()
            && let Some(slot) = self.closed.pop()?
        {
            let slot: u32 = pod_read_unaligned(&slot);
            let former = std::mem::replace(&mut self.origins[slot as usize], origin);
            if self.seen[former as usize].copy == Some(slot) {
                self.update(former, None)?;
            }
            slot
        } else {
            return Ok(false);
        };
        self.seen[origin as usize].copy = Some(slot);
        (self.clients).extend(flow.state.is_live().then(|| flow.client_route()));
        let state = flow.state.in_phase(Phase::OPENING);
        // As if it had been live with no key, so that it gets its keys and, if closed, is queued.
        let before = Flow {
            state: state.without(State::BOTH_KEYS),
            ..*flow
        };
        self.write(slot, &before, flow).map(|()| true)
    }

    /// Writes a slot, and makes the index and the queue follow.
    fn write(&mut self, slot: u32, before: &Flow, after: &Flow) -> Result<(), Error> {
        self.flows.set(&slot.to_ne_bytes(), bytes_of(after))?;
        let is_live = |flow: &Flow| flow.state.is_live() && flow.state.has_any(State::BOTH_KEYS);
        self.live += i32::from(is_live(after)) - i32::from(is_live(before));
        for side in [Side::CLIENT, Side::TARGET] {
            let [had, has] = [before, after].map(|flow| flow.state.has_any(State::key(side)));
            if had == has {
                continue;
            }
            let key = self.key(after, side)?;
            let handle = Handle {
                slot,
                generation: after.state.generation(),
                side,
            };
            if has {
                self.index.enter(&key, &handle)?;
            } else {
                self.index.remove(&key, &handle)?;
            }
        }
        if before.state.is_live() && !after.state.is_live() {
            self.closed.set(&[], &slot.to_ne_bytes())?;
        }
        Ok(())
    }

    fn key(&mut self, flow: &Flow, side: Side) -> Result<Key, Error> {
        if side == Side::CLIENT {
            return Ok(flow.client_key());
        }
        if !self.paths.contains_key(&flow.path) {
            let path = pod_read_unaligned(&self.path_map.at(flow.path.0.into())?);
            self.paths.insert(flow.path, path);
        }
        Ok(flow.target_key(&self.paths[&flow.path]))
    }
}
