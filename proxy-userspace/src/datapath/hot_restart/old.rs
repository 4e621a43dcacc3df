//! The maps that an earlier process left, in whatever layout.

use std::collections::{HashMap, hash_map::Entry};

use aya::maps::{MapData, MapInfo};
use bytemuck::Pod;
use proxy_common::{
    LAYOUT_VERSION,
    floating::Lease,
    flow::{Slot, State},
    maps::{Backend, BackendId, Globals, Settings},
    tunnel::Tunnel,
};

use super::{
    layout::{self, Conversion, Layout, Record},
    layout_3,
};
use crate::datapath::{
    error::{Doing, Error, absent},
    hooks,
    kernel::{self, MapIds, RawMap, Size, Window, syscall},
    network::{Link, Netlink},
};

pub struct OldDatapath {
    /// Both are in today's names.
    pub maps: MapIds,
    pub layout: Layout,
    /// Where its programs are attached.
    pub links: Vec<Link>,
    /// These keep the maps readable after the programs are detached.
    _held: Vec<MapData>,
}

impl OldDatapath {
    /// The one that forwards here. A migration that was cut short leaves a second one: if that is
    /// dormant it is taken off, and if it had taken over it is the one.
    pub fn find(netlink: &mut Netlink) -> Result<Option<Self>, Error> {
        let mut awake: Vec<(u32, Self)> = Vec::new();
        for (program, links) in hooks::left_behind(netlink)? {
            let found = Self::of(program, links)?;
            let settings: Settings = found.single("SETTINGS")?;
            let is_same = |other: &Self| other.maps["SETTINGS"] == found.maps["SETTINGS"];
            if let Some((_, same)) = awake.iter_mut().find(|(_, other)| is_same(other)) {
                same.links.extend(found.links);
            } else if !settings.has(Settings::DORMANT) {
                awake.push((settings.epoch, found));
            } else {
                for link in &found.links {
                    hooks::detach_program(netlink, link, program)?;
                }
            }
        }
        let newest = awake.into_iter().max_by_key(|(epoch, _)| *epoch);
        Ok(newest.map(|(_, found)| found))
    }

    fn of(program: u32, links: Vec<Link>) -> Result<Self, Error> {
        let action = "read the maps of the data plane that is already here";
        let program = syscall::program_info(program).doing(action)?;
        let (mut maps, mut held) = (MapIds::new(), Vec::new());
        for id in program.map_ids().doing(action)?.unwrap_or_default() {
            let info = MapInfo::from_id(id).doing(action)?;
            maps.insert(info.name_as_str().unwrap_or_default().to_owned(), id);
            held.push(MapData::from_id(id).doing(action)?);
        }
        let mut layout =
            Layout::load(&maps).map_err(|cause| Error::Unreadable(cause.to_string()))?;
        if layout.oldest_reader > LAYOUT_VERSION {
            return Err(Error::Unreadable(format!(
                "it has layout {}, which needs a release with layout {} or later",
                layout.version, layout.oldest_reader
            )));
        }
        if layout.version == layout_3::VERSION {
            layout_3::rename(&mut layout);
            maps = (maps
                .into_iter()
                .map(|(name, id)| (layout_3::map_name(name), id)))
            .collect();
        }
        Ok(Self {
            maps,
            layout,
            links,
            _held: held,
        })
    }

    pub fn has_layout_3(&self) -> bool {
        self.layout.version == layout_3::VERSION
    }

    pub fn map(&self, name: &str) -> Result<RawMap, Error> {
        RawMap::open(&self.maps, name)
    }

    /// The description of a map's values.
    fn record(&self, name: &str) -> Result<&Record, Error> {
        let records = self.layout.maps.get(name);
        let records = records.ok_or_else(|| absent("description of it"));
        Ok(&records.doing(&format!("read the map {name}"))?.1)
    }

    /// Brings a map's values into this release's layout.
    pub fn conversion(&self, name: &str) -> Result<Conversion, Error> {
        let size = self.map(name)?.value_size;
        Conversion::new(self.record(name)?, size, &layout::ours().maps[name].1)
    }

    /// The value of a map that has only one.
    pub fn single<T: Pod>(&self, name: &str) -> Result<T, Error> {
        Ok(self.conversion(name)?.read(&self.map(name)?.at(0)?))
    }

    /// Blank in a layout that has none.
    pub fn tunnel(&self) -> Result<Tunnel, Error> {
        match self.layout.maps.contains_key("TUNNEL") {
            true => self.single("TUNNEL"),
            false => Ok(Tunnel::default()),
        }
    }

    pub fn capacity(&self) -> Result<u32, Error> {
        Ok(self.map("FLOWS")?.entries)
    }

    pub fn has_size(&self, size: Size) -> bool {
        let fits = |(name, entries)| self.map(name).is_ok_and(|map| map.entries == entries);
        size.entries().into_iter().all(fits)
    }

    /// Begins or ends a pause.
    pub fn set_paused(&self, paused: bool) -> Result<(), Error> {
        let (map, record) = (self.map("SETTINGS")?, self.record("SETTINGS")?);
        let mut bytes = map.at(0)?;
        let mut write = |name: &str, word: u32| {
            let offset = record.word(name, bytes.len())?;
            bytes[offset..offset + 4].copy_from_slice(&word.to_ne_bytes());
            // One word at a time, since a packet may read between the two.
            map.set(&0_u32.to_ne_bytes(), &bytes)
        };
        let flags = self.single::<Settings>("SETTINGS")?.flags & !Settings::PAUSED;
        write("paused_at", bytemuck::cast(kernel::now()))?;
        write("flags", flags | (u32::from(paused) * Settings::PAUSED))
    }

    /// Visits each slot that was ever used: with its bytes if it is in the index, and not at all if
    /// it changed while they were read.
    pub fn scan(
        &self,
        mut visit: impl FnMut(u32, Option<(State, &[u8])>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let table = self.map("FLOWS")?;
        let used = (self.single::<Globals>("GLOBALS")?.next_unused).min(table.entries);
        let state_at = self.record("FLOWS")?.word("state", table.value_size)?;
        let mut words = vec![0_u64; table.value_size.div_ceil(8)];
        Window::each(table.fd(), table.value_size, used, |number, record| {
            let state: State = record.read(state_at);
            if !state.has_any(State::INDEXED) {
                return visit(number, None);
            }
            for (index, word) in words.iter_mut().enumerate() {
                *word = record.read(index * 8);
            }
            if record.read::<State>(state_at) == state {
                visit(number, Some((state, bytemuck::cast_slice(&words))))?;
            }
            Ok(())
        })
    }

    pub fn count_live(&self) -> Result<u32, Error> {
        let mut live = 0;
        self.scan(|_, held| {
            live += u32::from(held.is_some_and(|(state, _)| state.is_live()));
            Ok(())
        })?;
        Ok(live)
    }

    /// Leaves out the copies of another member's flows.
    pub fn each_live_flow(&self, mut visit: impl FnMut(&Slot, &Backend)) -> Result<(), Error> {
        let mut reader = SlotReader::new(self)?;
        let owns_floating = self.layout.maps.contains_key("LEASE")
            && (self.single::<Lease>("LEASE")?).grants(Lease::OWNS, kernel::now());
        self.scan(|_, held| {
            if let Some((_, bytes)) = held.filter(|(state, _)| state.is_live()) {
                let slot = reader.read(bytes)?;
                if owns_floating || !slot.flow.is_floating() {
                    visit(&slot, reader.backend(slot.local.backend)?);
                }
            }
            Ok(())
        })
    }
}

/// Makes a slot of this layout from the bytes of an old one.
pub struct SlotReader {
    has_layout_3: bool,
    to_slot: Conversion,
    to_backend: Conversion,
    backend_map: RawMap,
    backends: HashMap<BackendId, Backend>,
}

impl SlotReader {
    pub fn new(old: &OldDatapath) -> Result<Self, Error> {
        Ok(Self {
            has_layout_3: old.has_layout_3(),
            to_slot: old.conversion("FLOWS")?,
            to_backend: old.conversion("BACKENDS")?,
            backend_map: old.map("BACKENDS")?,
            backends: HashMap::new(),
        })
    }

    pub fn read(&mut self, bytes: &[u8]) -> Result<Slot, Error> {
        let mut slot: Slot = self.to_slot.read(bytes);
        if self.has_layout_3 {
            layout_3::complete_flow(&mut slot.flow, self.backend(slot.local.backend)?);
        }
        Ok(slot)
    }

    fn backend(&mut self, id: BackendId) -> Result<&Backend, Error> {
        Ok(match self.backends.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                unknown.insert(self.to_backend.read(&self.backend_map.at(id.0.into())?))
            }
        })
    }
}
