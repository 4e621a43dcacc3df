//! Makes records of flows, for one stream. A record names its Service and backend by a number, which
//! the stream explains before its first use, and again when it has come to mean something else.

use std::{collections::BTreeMap, time::Instant};

use proxy_common::{
    floating::{Change, Record},
    maps::{Backend, Name},
};

use super::{BackendName, IDS_LAST, Replica};
use crate::datapath::{
    Error,
    kernel::{self, RawMap},
    routing, services,
};

/// What the numbers of backends in records stand for.
type Names = Vec<(u32, BackendName)>;

/// It reads the maps themselves, so that it never waits for a reload.
pub struct Exporter {
    names: RawMap,
    backends: RawMap,
    /// What the other member has been told, and when that was last found to be so.
    told: BTreeMap<u32, (BackendName, Instant)>,
}

impl Exporter {
    pub fn new(replica: &Replica) -> Result<Self, Error> {
        let maps = replica.0.table.maps();
        Ok(Self {
            names: RawMap::open(maps, "NAMES")?,
            backends: RawMap::open(maps, "BACKENDS")?,
            told: BTreeMap::new(),
        })
    }

    /// The records, after the explanations that must go ahead of them.
    pub fn export(&mut self, changes: &[Change]) -> Result<(Names, Vec<Record>), Error> {
        let (began, now) = (Instant::now(), kernel::now());
        let (mut news, mut records) = (Vec::new(), Vec::with_capacity(changes.len()));
        let mut checked = None;
        for change in changes {
            let number = u32::from(change.flow.service.0) << 16 | u32::from(change.backend.0);
            let is_fresh = |(_, at): &(BackendName, Instant)| began - *at < IDS_LAST;
            if checked != Some(number) && !self.told.get(&number).is_some_and(is_fresh) {
                // Its ids are freed only once the flow has long been closed.
                let Some(name) = self.name(change)? else {
                    continue;
                };
                let before = self.told.insert(number, (name.clone(), began));
                if before.is_none_or(|(before, _)| before != name) {
                    news.push((number, name));
                }
            }
            checked = Some(number);
            records.push(Record::new(&change.flow, number, now));
        }
        Ok((news, records))
    }

    fn name(&self, change: &Change) -> Result<Option<BackendName>, Error> {
        let name = self.names.get(&change.flow.service.0.to_ne_bytes())?;
        let name = name.map(|bytes| bytemuck::pod_read_unaligned::<Name>(&bytes));
        let backend: Backend =
            bytemuck::pod_read_unaligned(&self.backends.at(change.backend.0.into())?);
        let service = name.and_then(|name| services::read_name(&name));
        Ok(service.map(|service| BackendName {
            service,
            target: backend.target.into(),
            source: backend.floating.into(),
            via: routing::via(&backend),
        }))
    }
}
