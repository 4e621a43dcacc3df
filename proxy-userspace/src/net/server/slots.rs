//! The bounded table of open connections, and the choice of which to evict.
//!
//! A new connection is always admitted, since it may be kubelet's. When the table is full,
//! another is closed to make room.

use std::{
    cmp::Reverse,
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

const MAX_SLOTS: usize = 256;
/// After this long without a request, a connection is not a probe on its way.
const STALE_AFTER: Duration = Duration::from_secs(1);
/// So many connections from one address are no sign of a flood: a hook, a probe, a person.
const FEW: usize = 4;

#[derive(Clone)]
pub struct ConnectionSlots {
    capacity: usize,
    table: Arc<Mutex<Table>>,
}

#[derive(Default)]
struct Table {
    next_id: u64,
    entries: HashMap<u64, Entry>,
}

struct Entry {
    peer: IpAddr,
    /// `None` while a request of its own is being worked on.
    idle_since: Option<Instant>,
    evicted: CancellationToken,
}

/// One connection's entry in the table. Dropping it frees the entry.
pub struct ConnectionSlot {
    slots: ConnectionSlots,
    id: u64,
    peer: IpAddr,
    evicted: CancellationToken,
}

/// Marks a slot as busy for as long as it lives.
pub struct Busy<'a>(&'a ConnectionSlot);

impl ConnectionSlots {
    /// Leaves most file descriptors to the drain's probes and the data plane.
    pub fn within_file_limit() -> Self {
        let quarter = usize::try_from(file_limit() / 4).unwrap_or(usize::MAX);
        Self::new(quarter.clamp(4, MAX_SLOTS))
    }

    fn new(capacity: usize) -> Self {
        Self {
            capacity,
            table: Arc::default(),
        }
    }

    pub fn admit(&self, peer: IpAddr) -> ConnectionSlot {
        let mut table = self.lock();
        if table.entries.len() >= self.capacity {
            table.evict();
        }
        let (id, evicted) = (table.next_id, CancellationToken::new());
        table.next_id += 1;
        let entry = Entry {
            peer,
            idle_since: Some(Instant::now()),
            evicted: evicted.clone(),
        };
        table.entries.insert(id, entry);
        ConnectionSlot {
            slots: self.clone(),
            id,
            peer,
            evicted,
        }
    }

    /// Closes the connection that is next to be evicted.
    pub fn evict(&self) {
        self.lock().evict();
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Table {
    fn evict(&mut self) {
        let victim = self.stalest().or_else(|| self.of_largest_holder());
        if let Some(entry) = victim.and_then(|id| self.entries.remove(&id)) {
            entry.evicted.cancel();
        }
    }

    fn stalest(&self) -> Option<u64> {
        let idle = |(id, entry): (&u64, &Entry)| Some((entry.idle_since?, *id));
        let (since, id) = self.entries.iter().filter_map(idle).min()?;
        (since.elapsed() >= STALE_AFTER).then_some(id)
    }

    /// In a flood every connection is fresh. Those that wait for an answer are spared while they
    /// leave a quarter of the table to newcomers, and on loopback they go last. Then the address
    /// that holds the most loses its oldest idle connection, or its newest busy one.
    fn of_largest_holder(&self) -> Option<u64> {
        let mut held = HashMap::<IpAddr, usize>::new();
        for entry in self.entries.values() {
            *held.entry(entry.peer).or_default() += 1;
        }
        let is_busy = |entry: &Entry| entry.idle_since.is_none();
        let busy = self.entries.values().filter(|entry| is_busy(entry)).count();
        let evict_busy = 4 * busy > 3 * self.entries.len();
        let candidates = self
            .entries
            .iter()
            .filter(|(_, entry)| is_busy(entry) == evict_busy);
        let worst = candidates.max_by_key(|(id, entry)| {
            let is_local_hook = is_busy(entry) && entry.peer.is_loopback();
            let share = held[&entry.peer].max(FEW);
            (!is_local_hook, share, entry.idle_since.map(Reverse), **id)
        });
        worst.map(|(id, _)| *id)
    }
}

impl ConnectionSlot {
    pub fn peer(&self) -> IpAddr {
        self.peer
    }

    /// Cancelled when the connection has to close.
    pub fn eviction(&self) -> &CancellationToken {
        &self.evicted
    }

    pub fn busy(&self) -> Busy<'_> {
        self.set_idle_since(None);
        Busy(self)
    }

    /// Whether this address has more than a quarter of the slots waiting for answers.
    pub fn is_greedy(&self) -> bool {
        let table = self.slots.lock();
        let waits = |entry: &&Entry| entry.peer == self.peer && entry.idle_since.is_none();
        table.entries.values().filter(waits).count() > self.slots.capacity / 4
    }

    fn set_idle_since(&self, since: Option<Instant>) {
        if let Some(entry) = self.slots.lock().entries.get_mut(&self.id) {
            entry.idle_since = since;
        }
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        self.slots.lock().entries.remove(&self.id);
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.set_idle_since(Some(Instant::now()));
    }
}

fn file_limit() -> u64 {
    let mut limit = libc::rlimit {
        rlim_cur: 1024,
        rlim_max: 1024,
    };
    // SAFETY: `limit` is a valid place for the result, and is left as it is on failure.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) };
    limit.rlim_cur
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(n: u8) -> IpAddr {
        [10, 0, 0, n].into()
    }

    fn evicted(slot: &ConnectionSlot) -> bool {
        slot.eviction().is_cancelled()
    }

    #[test]
    fn a_flood_from_one_address_pushes_out_only_its_own_connections() {
        let slots = ConnectionSlots::new(8);
        let kubelet = slots.admit(peer(1));
        let flood: Vec<_> = (0..50).map(|_| slots.admit(peer(2))).collect();
        assert!(!evicted(&kubelet));
        assert_eq!(flood.iter().filter(|slot| !evicted(slot)).count(), 7);
    }

    #[test]
    fn a_waiting_hook_outlasts_idle_connections_from_any_address() {
        let slots = ConnectionSlots::new(8);
        let hook = slots.admit(peer(1));
        let _waiting = hook.busy();
        let flood: Vec<_> = (0..50).map(|n| slots.admit(peer(n % 25))).collect();
        assert!(!evicted(&hook));
        assert_eq!(flood.iter().filter(|slot| evicted(slot)).count(), 43);
    }

    #[test]
    fn several_hooks_from_one_address_outlast_a_crowd_of_addresses_that_idles_or_waits() {
        for (caller, count) in [(peer(0), FEW), ([127, 0, 0, 1].into(), 8)] {
            let slots = ConnectionSlots::new(32);
            let hooks = Vec::from_iter((0..count).map(|_| slots.admit(caller)));
            let _waiting = Vec::from_iter(hooks.iter().map(ConnectionSlot::busy));
            let _idle = Vec::from_iter((1..100).map(|n| slots.admit(peer(n))));
            let wait = |n| {
                let slot = slots.admit(peer(n));
                slot.set_idle_since(None);
                slot
            };
            let _crowd = Vec::from_iter((100..200).map(wait));
            let kubelet = slots.admit(peer(200));
            let _more = Vec::from_iter((201..=255).map(wait));
            assert!(!hooks.iter().any(evicted) && !evicted(&kubelet));
        }
    }

    #[test]
    fn a_stale_connection_is_evicted_before_fresh_ones() {
        let slots = ConnectionSlots::new(3);
        let stale = slots.admit(peer(1));
        stale.set_idle_since(Some(Instant::now() - STALE_AFTER));
        let fresh: Vec<_> = (0..3).map(|_| slots.admit(peer(2))).collect();
        assert!(evicted(&stale));
        assert!(!fresh.iter().any(evicted));
    }
}
