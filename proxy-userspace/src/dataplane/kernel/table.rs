//! The flow table. The gateway reads it through memory, and changes it only by asking eBPF.

use std::{num::NonZeroUsize, os::fd::AsFd, ptr::NonNull};

use aya::{
    maps::{Map, MapData, RingBuf},
    programs::{SchedClassifier, TestRun, TestRunOptions},
};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use proxy_common::{control::Request, flow::Flow, state::State, tables::Cursors, time::Tick};

use super::{Object, maps::Array};
use crate::dataplane::error::{Doing, Error};

/// Slots mapped at a time (1 MiB), so that the table never swells the process.
const WINDOW: u32 = 8192;
/// Slots swept in one call, during which that CPU handles no packet.
const SWEEP_BATCH: u32 = 4096;

pub struct FlowTable {
    memory: MapData,
    slots: Array<Flow>,
    cursors: Array<Cursors>,
    events: MapData,
    control: SchedClassifier,
    capacity: u32,
}

impl FlowTable {
    pub fn open(object: &mut Object) -> Result<Self, Error> {
        let slots = Array(object.typed("FLOWS")?);
        Ok(Self {
            memory: object.data("FLOWS")?,
            capacity: slots.0.len(),
            slots,
            cursors: Array(object.typed("CURSORS")?),
            events: object.data("EVENTS")?,
            control: object.load_control()?,
        })
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// The flow log's ring. It must have only one reader.
    pub fn events(&self) -> Result<RingBuf<MapData>, Error> {
        let action = "open the flow log's ring";
        let copy = MapData::from_id(self.events.info().doing(action)?.id());
        RingBuf::try_from(Map::RingBuf(copy.doing(action)?)).doing(action)
    }

    /// The events that found the ring full.
    pub fn lost_events(&self) -> Result<u64, Error> {
        Ok(self.cursors.get(0_u32)?.lost_events)
    }

    /// Visits each slot that is live or still has a key, with a copy of it.
    pub fn scan(&self, mut visit: impl FnMut(u32, &Flow)) -> Result<(), Error> {
        for (first, count) in self.batches(WINDOW)? {
            let window = Window::map(&self.memory, first, count)?;
            for offset in 0..count {
                if let Some(flow) = window.occupied(offset) {
                    visit(first + offset, &flow);
                }
            }
        }
        Ok(())
    }

    /// Expires silent flows, and frees the keys of those long closed.
    pub fn sweep(&self) -> Result<(), Error> {
        for (slot, count) in self.batches(SWEEP_BATCH)? {
            self.request(Request {
                operation: Request::SWEEP,
                slot,
                count,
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
    ) -> Result<Option<Flow>, Error> {
        // On a full table the slot is reused at once, so a copy from before is kept.
        let before = self.slots.get(slot)?;
        let ended = self.request(Request {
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
        Ok(ended.then_some(if after.state.generation() == generation {
            after
        } else {
            before
        }))
    }

    /// The slots that have ever been used, as runs of `size`.
    fn batches(&self, size: u32) -> Result<impl Iterator<Item = (u32, u32)>, Error> {
        let used = self.cursors.get(0_u32)?.fresh.min(self.capacity);
        Ok((0..used)
            .step_by(size as usize)
            .map(move |first| (first, size.min(used - first))))
    }

    fn request(&self, request: Request) -> Result<bool, Error> {
        let options = TestRunOptions {
            data_in: Some(bytemuck::bytes_of(&request)),
            ..TestRunOptions::default()
        };
        Ok(self
            .control
            .test_run(options)
            .doing("run the control program")?
            .return_value
            == 1)
    }
}

/// A read-only mapping of some slots.
struct Window {
    start: NonNull<Flow>,
    count: u32,
}

impl Window {
    fn map(table: &MapData, first: u32, count: u32) -> Result<Self, Error> {
        let len =
            NonZeroUsize::new(count as usize * size_of::<Flow>()).unwrap_or(NonZeroUsize::MIN);
        let offset = i64::from(first) * size_of::<Flow>() as i64;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other memory.
        let start = unsafe {
            mmap(
                None,
                len,
                ProtFlags::PROT_READ,
                MapFlags::MAP_SHARED,
                table.fd().as_fd(),
                offset,
            )
        };
        Ok(Self {
            start: start.doing("map the flow table")?.cast(),
            count,
        })
    }

    fn occupied(&self, offset: u32) -> Option<Flow> {
        assert!(offset < self.count);
        // SAFETY: the slot lies in the mapping, and any bytes are a valid `Flow`. The reads are
        // volatile and no reference is made, since the kernel writes there too.
        unsafe {
            let slot = self.start.as_ptr().add(offset as usize);
            let state = (&raw const (*slot).state).read_volatile();
            if !state.has_any(State::BOTH_KEYS) {
                return None;
            }
            Some(Flow {
                state,
                ..slot.read_volatile()
            })
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing borrows from it.
        let _ = unsafe { munmap(self.start.cast(), self.count as usize * size_of::<Flow>()) };
    }
}
