//! The Pods' flows in `RECENT` and `ESTABLISHED`, which the programs fill.

use std::collections::HashSet;

use bytemuck::bytes_of;
use proxy_common::{
    address::Protocol,
    capture::{Captured, MAX_RECENT},
    flow::Tuple,
    tunnel::PodId,
};

use super::sockets::Connection;
use crate::datapath::{
    Error,
    kernel::{self, Object, RawMap},
};

/// So that one Pod's old sockets cannot push all other flows out.
const MAX_SEEDED: usize = MAX_RECENT as usize / 8;

pub type Flow = (Tuple, Captured);

pub fn key(index: u16, protocol: Protocol, (local, remote): Connection) -> Tuple {
    Tuple {
        zone: index,
        ..Tuple::new(protocol, local, remote)
    }
}

pub struct Flows {
    recent: RawMap,
    established: RawMap,
}

impl Flows {
    pub fn open(object: &Object) -> Result<Self, Error> {
        Ok(Self {
            recent: RawMap::open(object.maps(), "RECENT")?,
            established: RawMap::open(object.maps(), "ESTABLISHED")?,
        })
    }

    /// Lets these UDP sockets go on directly. The programs could not tell them from new ones.
    pub fn seed(&self, index: u16, pod: PodId, older: HashSet<Connection>) -> Result<(), Error> {
        let direct = Captured {
            pod,
            last_seen: kernel::now(),
            ..Captured::default()
        };
        for ends in older.into_iter().take(MAX_SEEDED) {
            let tuple = key(index, Protocol::UDP, ends);
            self.recent.set(bytes_of(&tuple), bytes_of(&direct))?;
        }
        Ok(())
    }

    /// Has the programs refuse a TCP connection that others have wrapped.
    pub fn bar(&self, index: u16, pod: PodId, ends: Connection) -> Result<(), Error> {
        let revoked = Captured {
            pod,
            state: Captured::WRAPPED | Captured::REVOKED,
            ..Captured::default()
        };
        let tuple = key(index, Protocol::TCP, ends);
        self.established.set(bytes_of(&tuple), bytes_of(&revoked))
    }

    /// The wrapped flows that `is_wanted` picks, each once.
    pub fn wrapped(&self, mut is_wanted: impl FnMut(&Flow) -> bool) -> Result<Vec<Flow>, Error> {
        let (mut flows, mut seen) = (Vec::new(), HashSet::new());
        for map in [&self.recent, &self.established] {
            map.each(|tuple: Tuple, captured: Captured| {
                if captured.has(Captured::WRAPPED)
                    && is_wanted(&(tuple, captured))
                    && seen.insert(bytemuck::cast::<Tuple, [u64; 5]>(tuple))
                {
                    flows.push((tuple, captured));
                }
            })?;
        }
        Ok(flows)
    }

    pub fn revoke(&self, (tuple, captured): &Flow) -> Result<(), Error> {
        let revoked = Captured {
            state: captured.state & !Captured::ESTABLISHED | Captured::REVOKED,
            ..*captured
        };
        self.recent.set(bytes_of(tuple), bytes_of(&revoked))?;
        self.established.remove(bytes_of(tuple))
    }

    /// The keys of `ESTABLISHED`.
    pub fn established(&self) -> Result<Vec<Tuple>, Error> {
        let mut tuples = Vec::new();
        (self.established).each(|tuple: Tuple, _: Captured| tuples.push(tuple))?;
        Ok(tuples)
    }

    /// Removes a connection that has no socket from `ESTABLISHED`. It may be one that the Pod
    /// forwards, so its next segment is made to bring it back.
    pub fn forget(&self, tuple: &Tuple) -> Result<(), Error> {
        self.established.remove(bytes_of(tuple))?;
        if let Some(bytes) = self.recent.get(bytes_of(tuple))? {
            let mut captured: Captured = bytemuck::pod_read_unaligned(&bytes);
            captured.state &= !Captured::ESTABLISHED;
            self.recent.set(bytes_of(tuple), bytes_of(&captured))?;
        }
        Ok(())
    }
}
