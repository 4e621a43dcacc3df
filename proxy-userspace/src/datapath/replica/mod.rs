//! The floating flows of the table, as replication and the election need them.
//!
//! - `export`: from this table's flows to records that any member can read
//! - `import`: the way back

mod export;
mod import;

use std::{
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    thread,
    time::Duration,
};

use aya::maps::{MapData, RingBuf};
pub use export::Exporter;
pub use import::Importer;
use proxy_common::{
    address::Protocol,
    floating::{Change, Lease},
    flow::{Direction, Flow},
    maps::{Globals, Request},
    time::Tick,
    tunnel::Key,
};
use serde::{Deserialize, Serialize};

use super::{Error, FloatingLinks, Shared, kernel, lock, reconcile::GRACE};
use crate::model::ServiceName;

/// How long the ids of a Service and a backend are trusted before they are asked for again.
const IDS_LAST: Duration = GRACE.checked_div(2).unwrap();
/// Keeps probes to 20,000 a second.
const PROBE_SPACING: Duration = Duration::from_micros(50);

/// A flow's Service and backend, in words that hold on every member.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackendName {
    pub service: ServiceName,
    /// Unspecified for a policy.
    pub target: IpAddr,
    /// The floating address that the target sees.
    pub source: IpAddr,
    pub via: Option<String>,
}

/// Calls block, but only an [`Importer`], probes and the work for the tunnel can wait for a reload.
#[derive(Clone)]
pub struct Replica(pub(super) Arc<Shared>);

/// The ring of changes. It must have only one reader, and is readable while it holds any.
pub struct ChangeRing(RingBuf<MapData>);

impl Replica {
    pub fn links(&self) -> Arc<FloatingLinks> {
        lock(&self.0.attachment).floating.clone()
    }

    pub fn lease(&self) -> Result<Lease, Error> {
        self.0.table.lease()
    }

    pub fn set_lease(&self, lease: &Lease) -> Result<(), Error> {
        self.0.table.set_lease(lease)
    }

    /// The keys that a seal may be made with. Without any, no wrapped packet is taken.
    pub fn set_tunnel_keys(&self, keys: Option<[[u8; 16]; 2]>) -> Result<(), Error> {
        let keys = keys.map(|keys| keys.map(Key::from));
        lock(&self.0.reconciler).set_tunnel_keys(keys)
    }

    pub fn globals(&self) -> Result<Globals, Error> {
        self.0.table.globals()
    }

    pub fn changes(&self) -> Result<ChangeRing, Error> {
        self.0.table.ring("CHANGES").map(ChangeRing)
    }

    /// The live floating flows in one part of the table that `pick` accepts. `None` past its end.
    pub fn part(
        &self,
        number: u32,
        pick: impl Fn(&Flow) -> bool,
    ) -> Result<Option<Vec<Change>>, Error> {
        let mut flows = Vec::new();
        let is_there = self.0.table.scan_part(number, |at, slot| {
            if slot.flow.is_floating() && slot.flow.state.is_live() && pick(&slot.flow) {
                flows.push(Change {
                    flow: slot.flow,
                    slot: at,
                    backend: slot.local.backend,
                    zero: 0,
                });
            }
        })?;
        Ok(is_there.then_some(flows))
    }

    /// Marks every floating flow. An import clears the mark.
    pub fn doubt(&self) -> Result<(), Error> {
        self.0.table.for_each_slot(Request::DOUBT)
    }

    /// Drops the flows that are still marked, and tells nobody.
    pub fn forget_doubted(&self) -> Result<(), Error> {
        self.0.table.for_each_slot(Request::FORGET_DOUBTED)
    }

    /// Sends a keepalive to one end of each floating connection that has been silent `since` then,
    /// and that `pick` accepts. The answer shows where it stands, or is the RST that ends its flow.
    /// Returns how many it has sent.
    pub fn probe(
        &self,
        towards: Direction,
        since: Tick,
        pick: impl Fn(&Flow) -> bool,
    ) -> Result<u32, Error> {
        let directory = self.0.directory();
        let (mut sender, mut total) = (directory.resets(), 0);
        for part in 0.. {
            let (now, mut sent) = (kernel::now(), 0);
            let is_there = self.0.table.owns_floating()?
                && self.0.table.scan_part(part, |_, slot| {
                    let flow = &slot.flow;
                    if flow.is_floating()
                        && flow.state.is_live()
                        && flow.protocol() == Protocol::TCP
                        && now.since(flow.last_seen) >= now.since(since)
                        && pick(flow)
                    {
                        sender.probe(slot, directory.backend(slot), towards);
                        sent += 1;
                    }
                })?;
            if !is_there {
                break;
            }
            total += sent;
            thread::sleep(PROBE_SPACING * sent);
        }
        Ok(total)
    }
}

impl ChangeRing {
    /// The oldest changes, at most `most`.
    pub fn take(&mut self, most: usize) -> Vec<Change> {
        let next = || Some(bytemuck::pod_read_unaligned(&self.0.next()?));
        std::iter::from_fn(next).take(most).collect()
    }
}

impl AsFd for ChangeRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
