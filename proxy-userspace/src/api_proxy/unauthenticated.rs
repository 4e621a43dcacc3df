//! The connections whose callers have shown no valid credential yet.
//!
//! Anyone can open these, so when the proxy is full one of them is evicted for each new
//! connection: the oldest of the address that has the most.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    net::{IpAddr, Ipv6Addr},
    sync::{Arc, Mutex},
};

use tokio_util::sync::CancellationToken;

use super::state::lock;

#[derive(Clone, Default)]
pub struct Unauthenticated(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    next_id: u64,
    by_origin: HashMap<IpAddr, BTreeMap<u64, CancellationToken>>,
}

/// A connection's entry, until it is dropped.
pub struct Evictable {
    table: Unauthenticated,
    origin: IpAddr,
    id: u64,
}

impl Unauthenticated {
    /// The token is cancelled when the connection is evicted.
    pub fn add(&self, peer: IpAddr) -> (Evictable, CancellationToken) {
        let origin = match peer {
            IpAddr::V4(_) => peer,
            // One host commonly has a whole /64.
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        };
        let (mut table, evicted) = (lock(&self.0), CancellationToken::new());
        let id = table.next_id;
        table.next_id += 1;
        (table.by_origin.entry(origin).or_default()).insert(id, evicted.clone());
        let table = self.clone();
        (Evictable { table, origin, id }, evicted)
    }

    /// False if there is none to evict.
    pub fn evict(&self) -> bool {
        let mut table = lock(&self.0);
        let oldest = table.by_origin.iter().filter_map(|(origin, held)| {
            Some((held.len(), Reverse(*held.first_key_value()?.0), *origin))
        });
        let victim = oldest.max();
        let victim = victim.and_then(|(_, Reverse(id), origin)| table.remove(origin, id));
        victim.inspect(CancellationToken::cancel).is_some()
    }
}

impl Table {
    fn remove(&mut self, origin: IpAddr, id: u64) -> Option<CancellationToken> {
        let held = self.by_origin.get_mut(&origin)?;
        let evicted = held.remove(&id);
        if held.is_empty() {
            self.by_origin.remove(&origin);
        }
        evicted
    }
}

impl Drop for Evictable {
    fn drop(&mut self) {
        lock(&self.table.0).remove(self.origin, self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_network_with_the_most_connections_loses_its_oldest() {
        let unauthenticated = Unauthenticated::default();
        let [lone, first, second, known] = ["192.0.2.1", "fd00::1", "fd00::2", "fd00::3"]
            .map(|peer| unauthenticated.add(peer.parse().unwrap()));
        drop(known.0);
        for (_, evicted) in [&first, &lone, &second] {
            assert!(!evicted.is_cancelled() && unauthenticated.evict() && evicted.is_cancelled());
        }
        assert!(!unauthenticated.evict() && !known.1.is_cancelled());
    }
}
