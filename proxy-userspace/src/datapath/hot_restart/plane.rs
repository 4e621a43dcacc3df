//! A data plane that an earlier process left, in whatever layout.

use aya::maps::MapInfo;
use bytemuck::Pod;
use proxy_common::{LAYOUT_VERSION, tables::Settings};

use super::layout::{self, Conversion, Layout, Record};
use crate::datapath::{
    error::{Doing, Error, absent},
    hooks,
    kernel::{self, MapIds, RawMap, Size, syscall},
    network::{Link, Netlink},
};

pub struct Plane {
    pub maps: MapIds,
    pub layout: Layout,
    /// Where its programs are attached.
    pub links: Vec<Link>,
}

impl Plane {
    /// The plane that forwards here. A migration that was cut short leaves a second one: if that
    /// is dormant it is taken off, and if it had taken over it is the one.
    pub fn find(netlink: &mut Netlink) -> Result<Option<Self>, Error> {
        let mut awake: Vec<(u32, Self)> = Vec::new();
        for (program, links) in hooks::left_behind(netlink)? {
            let plane = Self::of(program, links)?;
            let settings: Settings = plane.single("SETTINGS")?;
            let twin = awake
                .iter_mut()
                .find(|(_, it)| it.maps["SETTINGS"] == plane.maps["SETTINGS"]);
            if let Some((_, twin)) = twin {
                twin.links.extend(plane.links);
            } else if settings.flags & Settings::DORMANT == 0 {
                awake.push((settings.epoch, plane));
            } else {
                for link in &plane.links {
                    hooks::detach_program(netlink, link, program)?;
                }
            }
        }
        let newest = awake.into_iter().max_by_key(|(epoch, _)| *epoch);
        Ok(newest.map(|(_, plane)| plane))
    }

    fn of(program: u32, links: Vec<Link>) -> Result<Self, Error> {
        let action = "read the maps of the data plane that is already here";
        let program = syscall::program_info(program).doing(action)?;
        let mut maps = MapIds::new();
        for id in program.map_ids().doing(action)?.unwrap_or_default() {
            let info = MapInfo::from_id(id).doing(action)?;
            maps.insert(info.name_as_str().unwrap_or_default().to_owned(), id);
        }
        let layout = Layout::load(&maps).map_err(|cause| Error::Unreadable(cause.to_string()))?;
        if layout.oldest_reader > LAYOUT_VERSION {
            return Err(Error::Unreadable(format!(
                "it has layout {}, which needs a release with layout {} or later",
                layout.version, layout.oldest_reader
            )));
        }
        Ok(Self {
            maps,
            layout,
            links,
        })
    }

    pub fn map(&self, name: &str) -> Result<RawMap, Error> {
        RawMap::open(&self.maps, name)
    }

    /// The description of a map's values.
    pub fn record(&self, name: &str) -> Result<&Record, Error> {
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
        let mut value = T::zeroed();
        let bytes = self.map(name)?.at(0)?;
        self.conversion(name)?
            .apply(&bytes, bytemuck::bytes_of_mut(&mut value));
        Ok(value)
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
        write(
            "flags",
            if paused {
                flags | Settings::PAUSED
            } else {
                flags
            },
        )
    }
}
