//! Gives another member's records what is local to this node, and has eBPF take them in.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
    time::{Duration, Instant},
};

use proxy_common::{
    address::Address,
    floating::{Change, Record},
    flow::Slot,
    maps::{BackendId, ServiceId},
    next_hop::RouteKey,
};

use super::{BackendName, IDS_LAST, Replica};
use crate::datapath::{
    error::{Doing, Error},
    kernel, routing,
};

/// A client's own packets correct its way in, so this matters only to a target that speaks first.
const WAYS_IN_LAST: Duration = Duration::from_secs(30);

type Ids = (ServiceId, BackendId);

/// For one stream.
pub struct Importer {
    replica: Replica,
    /// By the other member's number, with the ids that it has here and when it got them.
    backends: BTreeMap<u32, (BackendName, Option<(Ids, Instant)>)>,
    /// By a client's address and the one that it dialled, or by those of the wrapper.
    ways_in: HashMap<[Address; 2], u32>,
    ways_in_since: Instant,
    /// The routes to the destinations of policies that have been cached since then.
    routed: HashSet<RouteKey>,
}

impl Importer {
    pub fn new(replica: &Replica) -> Self {
        Self {
            replica: replica.clone(),
            backends: BTreeMap::new(),
            ways_in: HashMap::new(),
            ways_in_since: Instant::now(),
            routed: HashSet::new(),
        }
    }

    pub fn explain(&mut self, number: u32, name: BackendName) {
        self.backends.insert(number, (name, None));
    }

    /// Records that `override` displace any flow with one of their tuples. Returns them as this
    /// member has them, for any third member.
    pub fn import(&mut self, records: &[Record], overrides: bool) -> Result<Vec<Change>, Error> {
        let (began, now) = (Instant::now(), kernel::now());
        if began - self.ways_in_since > WAYS_IN_LAST {
            (self.ways_in, self.ways_in_since) = (HashMap::new(), began);
            self.routed = HashSet::new();
        }
        let (tunnel, mut unrouted) = (self.replica.0.table.tunnel()?, HashSet::new());
        let mut slots = vec![Slot::default(); records.len()];
        let (mut last_backend, mut last_client) = (None, None);
        for (record, slot) in records.iter().zip(&mut slots) {
            let (service, backend) = match last_backend {
                Some((number, ids)) if number == record.backend => ids,
                _ => self.ids(record.backend, began)?,
            };
            last_backend = Some((record.backend, (service, backend)));
            if !record.fill(&mut slot.flow, service, now) {
                return Err(io::Error::other("it is malformed")).doing("read a flow's record");
            }
            let onward = routing::destination_route(slot).filter(|_| slot.flow.state.is_live());
            unrouted.extend(onward.filter(|key| !self.routed.contains(key)));
            let way_back = slot.client_route(&tunnel);
            let client = [way_back.peer, way_back.local];
            let interface = match last_client {
                Some((last, interface)) if last == client => interface,
                _ => self.way_in(client)?,
            };
            last_client = Some((client, interface));
            (slot.local.backend, slot.local.client_interface) = (backend, interface);
        }
        if !unrouted.is_empty() {
            (self.replica.0).change(|reconciler| reconciler.add_client_routes(&unrouted))?;
            self.routed.extend(unrouted);
        }
        self.replica.0.table.import(&slots, overrides)?;
        let change = |slot: &Slot| Change {
            flow: slot.flow,
            slot: 0,
            backend: slot.local.backend,
            zero: 0,
        };
        Ok(slots.iter().map(change).collect())
    }

    fn ids(&mut self, number: u32, now: Instant) -> Result<Ids, Error> {
        let entry = self.backends.get_mut(&number);
        let (name, known) = (entry.ok_or_else(|| io::Error::other("its backend is unknown")))
            .doing("read a flow's record")?;
        if let Some((ids, _)) = known.filter(|(_, at)| now - *at < IDS_LAST) {
            return Ok(ids);
        }
        let ids = (self.replica.0).change(|reconciler| reconciler.adopt_backend(name))?;
        *known = Some((ids, now));
        Ok(ids)
    }

    fn way_in(&mut self, client @ [peer, local]: [Address; 2]) -> Result<u32, Error> {
        if let Some(interface) = self.ways_in.get(&client) {
            return Ok(*interface);
        }
        let interface =
            (self.replica.0).change(|reconciler| reconciler.adopt_client(peer, local))?;
        self.ways_in.insert(client, interface);
        Ok(interface)
    }
}
