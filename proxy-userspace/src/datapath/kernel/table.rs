//! The flow table. The gateway reads it through memory, and changes it only by asking eBPF.

use std::{mem::offset_of, ops::Range, os::fd::AsFd};

use aya::maps::{HashMap, Map, MapData, RingBuf};
use proxy_common::{
    floating::{IMPORTS_PER_BATCH, Lease},
    flow::{Slot, State, Tuple, tcp::Segment},
    maps::{Globals, Request},
    time::Tick,
    tunnel::Tunnel,
};

use super::{Control, MapIds, Object, Raw, RawMap, Window, maps::Array};
use crate::datapath::error::{Doing, Error};

/// Slots visited in one call, during which that CPU handles no packet.
const GC_BATCH: u32 = 4096;
/// The slots in one part of the table. Even with pages of 64 kB, each part starts on one.
const PART: u32 = 1024;
const IMPORT_ATTEMPTS: u32 = 8;
const FIRST: [u8; 4] = 0_u32.to_ne_bytes();

pub struct FlowTable {
    memory: MapData,
    slots: Array<Slot>,
    globals: Array<Globals>,
    lease: RawMap,
    tunnel: Array<Tunnel>,
    imports: RawMap,
    maps: MapIds,
    control: Control,
    capacity: u32,
}

impl FlowTable {
    pub fn open(object: &mut Object) -> Result<Self, Error> {
        let slots = Array(object.typed("FLOWS")?);
        Ok(Self {
            memory: object.data("FLOWS")?,
            capacity: slots.0.len(),
            slots,
            globals: Array(object.typed("GLOBALS")?),
            lease: RawMap::open(object.maps(), "LEASE")?,
            tunnel: object.array("TUNNEL")?,
            imports: RawMap::open(object.maps(), "IMPORTS")?,
            maps: object.maps().clone(),
            control: Control::load(object)?,
        })
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    pub fn control(&self) -> Control {
        self.control.clone()
    }

    pub fn maps(&self) -> &MapIds {
        &self.maps
    }

    /// A ring must have only one reader.
    pub fn ring(&self, name: &str) -> Result<RingBuf<MapData>, Error> {
        let data = RawMap::open(&self.maps, name)?.into_data();
        RingBuf::try_from(Map::RingBuf(data)).doing(&format!("open the ring {name}"))
    }

    pub fn globals(&self) -> Result<Globals, Error> {
        self.globals.get(0_u32)
    }

    pub fn tunnel(&self) -> Result<Tunnel, Error> {
        self.tunnel.get(0_u32)
    }

    pub fn lease(&self) -> Result<Lease, Error> {
        Ok(bytemuck::pod_read_unaligned(&self.lease.at(0)?))
    }

    pub fn set_lease(&self, lease: &Lease) -> Result<(), Error> {
        self.lease.set(&FIRST, bytemuck::bytes_of(lease))
    }

    /// Whether the floating flows are this member's, and not copies of another's.
    pub fn owns_floating(&self) -> Result<bool, Error> {
        Ok(self.lease()?.grants(Lease::OWNS, super::now()))
    }

    /// Visits each slot that is live or still in the index, with a copy of it.
    pub fn scan(&self, visit: impl FnMut(u32, &Slot)) -> Result<(), Error> {
        self.scan_range(0..self.used()?, visit)
    }

    /// Likewise, but for the copies of another member's flows.
    pub fn scan_own(&self, mut visit: impl FnMut(u32, &Slot)) -> Result<(), Error> {
        let owns_floating = self.owns_floating()?;
        self.scan(|number, slot| {
            if owns_floating || !slot.flow.is_floating() {
                visit(number, slot);
            }
        })
    }

    /// As [`Self::scan`], for one part of the table. False if the table ends before that part.
    pub fn scan_part(&self, part: u32, visit: impl FnMut(u32, &Slot)) -> Result<bool, Error> {
        let range = part * PART..self.used()?.min((part + 1) * PART);
        let is_there = !range.is_empty();
        self.scan_range(range, visit).map(|()| is_there)
    }

    fn scan_range(
        &self,
        range: Range<u32>,
        mut visit: impl FnMut(u32, &Slot),
    ) -> Result<(), Error> {
        let memory = self.memory.fd().as_fd();
        Window::each_of(memory, size_of::<Slot>(), range, |slot, record| {
            let state: State = record.read(offset_of!(Slot, flow.state));
            if state.has_any(State::INDEXED) {
                let mut copy: Slot = record.read(0);
                copy.flow.state = state;
                visit(slot, &copy);
            }
            Ok(())
        })
    }

    /// Expires silent flows, and frees the tuples of those long closed.
    pub fn expire(&self) -> Result<(), Error> {
        self.for_each_slot(Request::GC)
    }

    /// Has the control program do this with every slot that has been used.
    pub fn for_each_slot(&self, operation: u32) -> Result<(), Error> {
        let used = self.used()?;
        for slot in (0..used).step_by(GC_BATCH as usize) {
            self.control.request(Request {
                operation,
                slot,
                count: GC_BATCH.min(used - slot),
                ..Request::default()
            })?;
        }
        Ok(())
    }

    /// Takes in another member's flows. Only one thread may call it.
    pub fn import(&self, slots: &[Slot], overrides: bool) -> Result<(), Error> {
        let operation = match overrides {
            true => Request::IMPORT_OVERRIDING,
            false => Request::IMPORT,
        };
        let mut value = self.imports.blank();
        for batch in slots.chunks(IMPORTS_PER_BATCH) {
            let bytes: &[u8] = bytemuck::cast_slice(batch);
            value[..bytes.len()].copy_from_slice(bytes);
            self.imports.set(&FIRST, &value)?;
            let (mut next, mut attempts) = (0, 0);
            while let count @ 1.. = batch.len() as u32 - next {
                let reached = self.control.answer(Request {
                    operation,
                    slot: next,
                    count,
                    ..Request::default()
                })?;
                // A packet may have changed that flow at the same instant.
                attempts = if reached == next { attempts + 1 } else { 0 };
                if attempts == IMPORT_ATTEMPTS {
                    return Err(Error::Limit(
                        "the flow table has no room for the other member's flows; raise limits.flows",
                    ));
                }
                next = reached;
            }
        }
        Ok(())
    }

    /// Ends a flow, unless it is over or has carried payload since `idle_since`. Returns it as it
    /// was left.
    pub fn cut(
        &self,
        slot: u32,
        generation: u16,
        idle_since: Option<Tick>,
    ) -> Result<Option<Slot>, Error> {
        // On a full table the slot is reused at once, so a copy from before is kept.
        let before = self.slots.get(slot)?;
        let ended = self.control.request(Request {
            operation: if idle_since.is_some() {
                Request::CUT_IF_IDLE
            } else {
                Request::CUT
            },
            slot,
            generation: generation.into(),
            last_payload: idle_since.unwrap_or_default(),
            ..Request::default()
        })?;
        let after = self.slots.get(slot)?;
        Ok(
            ended.then_some(if after.flow.state.generation() == generation {
                after
            } else {
                before
            }),
        )
    }

    /// Ends the flows whose RST came during a migration's pause, and returns them.
    pub fn apply_held_resets(&self) -> Result<Vec<Slot>, Error> {
        let action = "read the held RSTs";
        let data = RawMap::open(&self.maps, "HELD_RESETS")?.into_data();
        let mut held: HashMap<_, Raw<Tuple>, Raw<Segment>> =
            Map::HashMap(data).try_into().doing(action)?;
        let mut ended = Vec::new();
        for key in held.keys().collect::<Result<Vec<_>, _>>().doing(action)? {
            let answer = self.control.answer(Request {
                operation: Request::APPLY_RESET,
                tuple: key.0,
                ..Request::default()
            })?;
            if let Some(slot) = answer.checked_sub(1) {
                // On a full table the slot may be another flow's by now.
                ended.extend(Some(self.slots.get(slot)?).filter(|slot| !slot.flow.state.is_live()));
            }
            held.remove(&key).doing(action)?;
        }
        Ok(ended)
    }

    /// How many slots have ever been used.
    fn used(&self) -> Result<u32, Error> {
        Ok(self.globals()?.next_unused.min(self.capacity))
    }
}
