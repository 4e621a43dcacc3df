//! The map `PODS`, and who gets which index of it.

use std::collections::BTreeMap;

use proxy_common::capture::{Endpoint, MAX_PODS, Owner};

use crate::datapath::{
    Error,
    kernel::{Array, Object},
};

const END: u16 = MAX_PODS as u16;

pub struct Endpoints {
    map: Array<Endpoint>,
    used: BTreeMap<u16, Endpoint>,
    /// The index that was given out last.
    latest: u16,
}

impl Endpoints {
    pub fn open(object: &Object) -> Result<Self, Error> {
        let (map, mut used) = (object.array::<Endpoint>("PODS")?, BTreeMap::new());
        for index in 1..END {
            used.extend(Some((index, map.get(index)?)).filter(|(_, entry)| entry.id.0 != 0));
        }
        let latest = used.keys().next_back().copied().unwrap_or(0);
        Ok(Self { map, used, latest })
    }

    /// Goes round, so that an index is reused as late as can be.
    pub fn allocate(&mut self) -> Result<u16, Error> {
        let mut indexes = (self.latest + 1..END).chain(1..=self.latest);
        self.latest =
            (indexes.find(|index| !self.used.contains_key(index))).ok_or(Error::Limit(
                "this node has 4,095 selected Pods, counting those that left within a minute",
            ))?;
        self.used.insert(self.latest, Endpoint::default());
        Ok(self.latest)
    }

    pub fn get(&self, index: u16) -> Endpoint {
        self.used.get(&index).copied().unwrap_or_default()
    }

    pub fn indexes(&self) -> impl Iterator<Item = u16> {
        self.used.keys().copied()
    }

    pub fn selections(&self) -> impl Iterator<Item = Owner> {
        self.used.values().map(|endpoint| endpoint.selection)
    }

    pub fn set(&mut self, index: u16, endpoint: Endpoint) -> Result<(), Error> {
        if self.get(index) != endpoint {
            self.map.set(index, &endpoint)?;
            self.used.insert(index, endpoint);
        }
        Ok(())
    }

    pub fn free(&mut self, index: u16) -> Result<(), Error> {
        self.set(index, Endpoint::default())?;
        self.used.remove(&index);
        Ok(())
    }
}
