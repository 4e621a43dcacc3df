//! The flow table. The gateway reads it through memory, and changes it only by asking eBPF.

use std::{mem::offset_of, os::fd::AsFd};

use aya::maps::{HashMap, Map, MapData, RingBuf};
use proxy_common::{
    flow::{Slot, State, Tuple, tcp::Segment},
    maps::{Globals, Request},
    time::Tick,
};

use super::{Control, Object, Raw, Window, maps::Array};
use crate::datapath::error::{Doing, Error};

/// Slots visited in one call, during which that CPU handles no packet.
const GC_BATCH: u32 = 4096;

pub struct FlowTable {
    memory: MapData,
    slots: Array<Slot>,
    globals: Array<Globals>,
    events: MapData,
    held_resets: MapData,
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
            events: object.data("EVENTS")?,
            held_resets: object.data("HELD_RESETS")?,
            control: Control::load(object)?,
        })
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// The flow log's ring. It must have only one reader.
    pub fn events(&self) -> Result<RingBuf<MapData>, Error> {
        let action = "open the flow log's ring";
        let copy = MapData::from_id(self.events.info().doing(action)?.id());
        RingBuf::try_from(Map::RingBuf(copy.doing(action)?)).doing(action)
    }

    /// The events that found the ring full.
    pub fn lost_events(&self) -> Result<u64, Error> {
        Ok(self.globals.get(0_u32)?.lost_events)
    }

    /// Visits each slot that is live or still in the index, with a copy of it.
    pub fn scan(&self, mut visit: impl FnMut(u32, &Slot)) -> Result<(), Error> {
        let memory = self.memory.fd().as_fd();
        Window::each(memory, size_of::<Slot>(), self.used()?, |slot, record| {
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
        let used = self.used()?;
        for slot in (0..used).step_by(GC_BATCH as usize) {
            self.control.request(Request {
                operation: Request::GC,
                slot,
                count: GC_BATCH.min(used - slot),
                ..Request::default()
            })?;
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
        let copy = MapData::from_id(self.held_resets.info().doing(action)?.id());
        let mut held: HashMap<_, Raw<Tuple>, Raw<Segment>> =
            Map::HashMap(copy.doing(action)?).try_into().doing(action)?;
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
        Ok(self.globals.get(0_u32)?.next_unused.min(self.capacity))
    }
}
