//! The bounded table of open connections, and the choice of which gives way.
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

const MOST_SEATS: usize = 256;
/// After this long without a request, a connection is not a probe on its way.
const STALE_AFTER: Duration = Duration::from_secs(1);
/// So many connections from one address are no sign of a flood: a hook, a probe, a person.
const FEW: usize = 4;

#[derive(Clone)]
pub struct Seats {
    capacity: usize,
    table: Arc<Mutex<Table>>,
}

#[derive(Default)]
struct Table {
    next_id: u64,
    occupants: HashMap<u64, Occupant>,
}

struct Occupant {
    peer: IpAddr,
    /// `None` while a request of its own is being worked on.
    idle_since: Option<Instant>,
    evicted: CancellationToken,
}

/// One connection's place. Dropping it frees the place.
pub struct Seat {
    seats: Seats,
    id: u64,
    peer: IpAddr,
    evicted: CancellationToken,
}

/// Marks a seat as busy for as long as it lives.
pub struct Busy<'a>(&'a Seat);

impl Seats {
    /// Leaves most file descriptors to the drain's probes and the data plane.
    pub fn within_file_limit() -> Self {
        let quarter = usize::try_from(file_limit() / 4).unwrap_or(usize::MAX);
        Self::new(quarter.clamp(4, MOST_SEATS))
    }

    fn new(capacity: usize) -> Self {
        Self {
            capacity,
            table: Arc::default(),
        }
    }

    pub fn admit(&self, peer: IpAddr) -> Seat {
        let mut table = self.lock();
        if table.occupants.len() >= self.capacity {
            table.evict();
        }
        let (id, evicted) = (table.next_id, CancellationToken::new());
        table.next_id += 1;
        let occupant = Occupant {
            peer,
            idle_since: Some(Instant::now()),
            evicted: evicted.clone(),
        };
        table.occupants.insert(id, occupant);
        Seat {
            seats: self.clone(),
            id,
            peer,
            evicted,
        }
    }

    /// Closes the connection that would give way next.
    pub fn evict(&self) {
        self.lock().evict();
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Table {
    fn evict(&mut self) {
        let victim = self.stalest().or_else(|| self.greediest());
        if let Some(occupant) = victim.and_then(|id| self.occupants.remove(&id)) {
            occupant.evicted.cancel();
        }
    }

    fn stalest(&self) -> Option<u64> {
        let idle = |(id, it): (&u64, &Occupant)| Some((it.idle_since?, *id));
        let (since, id) = self.occupants.iter().filter_map(idle).min()?;
        (since.elapsed() >= STALE_AFTER).then_some(id)
    }

    /// In a flood every connection is fresh. Those that wait for an answer are spared while they
    /// leave a quarter of the table to newcomers, and on loopback they go last. Then the address
    /// that holds the most pays: with its oldest idle connection, or its newest busy one.
    fn greediest(&self) -> Option<u64> {
        let mut held = HashMap::<IpAddr, usize>::new();
        for occupant in self.occupants.values() {
            *held.entry(occupant.peer).or_default() += 1;
        }
        let is_busy = |it: &Occupant| it.idle_since.is_none();
        let busy = self.occupants.values().filter(|it| is_busy(it)).count();
        let busy_pay = 4 * busy > 3 * self.occupants.len();
        let liable = self
            .occupants
            .iter()
            .filter(|(_, it)| is_busy(it) == busy_pay);
        let worst = liable.max_by_key(|(id, it)| {
            let is_local_hook = is_busy(it) && it.peer.is_loopback();
            let share = held[&it.peer].max(FEW);
            (!is_local_hook, share, it.idle_since.map(Reverse), **id)
        });
        worst.map(|(id, _)| *id)
    }
}

impl Seat {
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

    /// Whether this address has more than a quarter of the seats waiting for answers.
    pub fn is_greedy(&self) -> bool {
        let table = self.seats.lock();
        let waits = |it: &&Occupant| it.peer == self.peer && it.idle_since.is_none();
        table.occupants.values().filter(waits).count() > self.seats.capacity / 4
    }

    fn set_idle_since(&self, since: Option<Instant>) {
        if let Some(occupant) = self.seats.lock().occupants.get_mut(&self.id) {
            occupant.idle_since = since;
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.seats.lock().occupants.remove(&self.id);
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

    fn evicted(seat: &Seat) -> bool {
        seat.eviction().is_cancelled()
    }

    #[test]
    fn a_flood_from_one_address_pushes_out_only_its_own_connections() {
        let seats = Seats::new(8);
        let kubelet = seats.admit(peer(1));
        let flood: Vec<_> = (0..50).map(|_| seats.admit(peer(2))).collect();
        assert!(!evicted(&kubelet));
        assert_eq!(flood.iter().filter(|seat| !evicted(seat)).count(), 7);
    }

    #[test]
    fn a_waiting_hook_outlasts_idle_connections_from_any_address() {
        let seats = Seats::new(8);
        let hook = seats.admit(peer(1));
        let _waiting = hook.busy();
        let flood: Vec<_> = (0..50).map(|n| seats.admit(peer(n % 25))).collect();
        assert!(!evicted(&hook));
        assert_eq!(flood.iter().filter(|seat| evicted(seat)).count(), 43);
    }

    #[test]
    fn several_hooks_from_one_address_outlast_a_crowd_of_addresses_that_idles_or_waits() {
        for (caller, count) in [(peer(0), FEW), ([127, 0, 0, 1].into(), 8)] {
            let seats = Seats::new(32);
            let hooks = Vec::from_iter((0..count).map(|_| seats.admit(caller)));
            let _waiting = Vec::from_iter(hooks.iter().map(Seat::busy));
            let _idle = Vec::from_iter((1..100).map(|n| seats.admit(peer(n))));
            let wait = |n| {
                let seat = seats.admit(peer(n));
                seat.set_idle_since(None);
                seat
            };
            let _crowd = Vec::from_iter((100..200).map(wait));
            let kubelet = seats.admit(peer(200));
            let _more = Vec::from_iter((201..=255).map(wait));
            assert!(!hooks.iter().any(evicted) && !evicted(&kubelet));
        }
    }

    #[test]
    fn a_stale_connection_gives_way_before_fresh_ones() {
        let seats = Seats::new(3);
        let stale = seats.admit(peer(1));
        stale.set_idle_since(Some(Instant::now() - STALE_AFTER));
        let fresh: Vec<_> = (0..3).map(|_| seats.admit(peer(2))).collect();
        assert!(evicted(&stale));
        assert!(!fresh.iter().any(evicted));
    }
}
