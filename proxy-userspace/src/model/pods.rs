//! Which Pod the id in a wrapped flow stands for.
//!
//! An id is a short hash of the UID, so two Pods may share one. The flow's address then decides.
//! A Pod that has ended is remembered for a while, for the last lines of the flow log and so that
//! whichever member is the owner can end its flows.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use proxy_common::tunnel::PodId;

use super::traffic::ClientPod;

const REMEMBERED: Duration = Duration::from_secs(300);

/// With a second hash of the UID, which tells apart the Pods of one id.
type Key = (PodId, u32);

/// Clones share their content. Without Kubernetes it stays empty.
#[derive(Clone, Default)]
pub struct PodDirectory(Arc<Mutex<Table>>);

/// What the API says of a Pod.
pub struct Sighting<'a> {
    pub uid: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    pub addresses: Vec<IpAddr>,
    /// It is deleted, or all its containers have finished for good.
    pub has_ended: bool,
}

#[derive(Default)]
struct Table {
    pods: BTreeMap<Key, Entry>,
    namespaces: HashSet<Arc<str>>,
    /// The oldest first.
    ended: VecDeque<(Instant, Key)>,
    endings: u64,
}

struct Entry {
    namespace: Arc<str>,
    name: Box<str>,
    /// The last that it was seen to have.
    addresses: Box<[IpAddr]>,
    has_ended: bool,
    /// It has been seen since the latest list began.
    is_listed: bool,
}

impl PodDirectory {
    pub fn note(&self, pod: Sighting, now: Instant) {
        let table = &mut *self.table();
        table.forget(now);
        let second = BuildHasherDefault::<DefaultHasher>::default().hash_one(pod.uid);
        let key = (PodId::of(pod.uid), second as u32);
        let entry = table.pods.entry(key).or_insert_with(|| {
            let namespace = table.namespaces.get(pod.namespace).cloned();
            let namespace = namespace.unwrap_or_else(|| pod.namespace.into());
            table.namespaces.insert(namespace.clone());
            Entry {
                namespace,
                name: pod.name.into(),
                addresses: Box::default(),
                has_ended: false,
                is_listed: true,
            }
        });
        entry.is_listed = true;
        if !pod.addresses.is_empty() {
            entry.addresses = pod.addresses.into();
        }
        if pod.has_ended {
            table.end(key, now);
        }
    }

    pub fn begin_list(&self) {
        (self.table().pods.values_mut()).for_each(|entry| entry.is_listed = false);
    }

    /// The Pods that the list lacked were deleted while no watch was open.
    pub fn end_list(&self, now: Instant) {
        let mut table = self.table();
        let missing = table.pods.iter().filter(|(_, entry)| !entry.is_listed);
        for key in Vec::from_iter(missing.map(|(key, _)| *key)) {
            table.end(key, now);
        }
    }

    /// Grows with each Pod that ends.
    pub fn endings(&self) -> u64 {
        self.table().endings
    }

    /// Who sends under this id from this address.
    pub fn identify(&self, id: PodId, address: IpAddr) -> ClientPod {
        match self.table().find(id, address) {
            Some(entry) => ClientPod::Named {
                namespace: entry.namespace.to_string(),
                pod: entry.name.to_string(),
            },
            None => ClientPod::Unknown {
                pod_id: format!("{:08x}", id.0),
            },
        }
    }

    /// False for a Pod that is not known, even if one of its id has ended at another address.
    pub fn has_ended(&self, id: PodId, address: IpAddr) -> bool {
        self.table().find(id, address).is_some_and(|entry| {
            entry.has_ended && (entry.addresses.is_empty() || entry.addresses.contains(&address))
        })
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Table {
    /// Of several, one that runs and may have the address comes before one that had it.
    fn find(&self, id: PodId, address: IpAddr) -> Option<&Entry> {
        let sharing = || (self.pods.range((id, 0)..=(id, u32::MAX))).map(|(_, entry)| entry);
        if sharing().count() == 1 {
            return sharing().next();
        }
        let fitting = sharing()
            .filter(|entry| entry.addresses.is_empty() || entry.addresses.contains(&address));
        fitting.min_by_key(|entry| (entry.has_ended, entry.addresses.is_empty()))
    }

    fn end(&mut self, key: Key, now: Instant) {
        if let Some(entry) = self.pods.get_mut(&key).filter(|entry| !entry.has_ended) {
            entry.has_ended = true;
            self.ended.push_back((now, key));
            self.endings += 1;
        }
    }

    fn forget(&mut self, now: Instant) {
        while let Some((_, key)) = self.ended.pop_front_if(|(at, _)| *at + REMEMBERED < now) {
            // The set and this entry are then all that have the namespace.
            if let Some(entry) = self.pods.remove(&key)
                && Arc::strong_count(&entry.namespace) == 2
            {
                self.namespaces.remove(&entry.namespace);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two texts with the same FNV-1a hash.
    const TWINS: [&str; 2] = ["costarring", "liquid"];

    fn at(host: u8) -> IpAddr {
        [10, 0, 0, host].into()
    }

    /// Its name is its UID.
    fn pod<'a>(uid: &'a str, host: Option<u8>, has_ended: bool) -> Sighting<'a> {
        Sighting {
            uid,
            namespace: "shop",
            name: uid,
            addresses: Vec::from_iter(host.map(at)),
            has_ended,
        }
    }

    /// The name that a flow of this Pod gets, and whether the flow is to be ended.
    fn seen(pods: &PodDirectory, uid: &str, host: u8) -> (String, bool) {
        let id = PodId::of(uid);
        (
            pods.identify(id, at(host)).to_string(),
            pods.has_ended(id, at(host)),
        )
    }

    #[test]
    fn a_pod_is_known_before_it_has_an_address_and_for_a_while_after_its_end() {
        let (pods, start) = (PodDirectory::default(), Instant::now());
        assert_eq!(seen(&pods, "a", 1), ("e40c292c".into(), false));
        pods.note(pod("a", None, false), start);
        assert_eq!(seen(&pods, "a", 1), ("shop/a".into(), false));
        pods.note(pod("a", Some(1), true), start);
        pods.note(pod("a", None, true), start + REMEMBERED);
        assert_eq!(
            (seen(&pods, "a", 1), pods.endings()),
            (("shop/a".into(), true), 1)
        );

        let heir = Sighting {
            namespace: "other",
            ..pod("b", Some(1), false)
        };
        pods.note(heir, start + 2 * REMEMBERED);
        assert_eq!(seen(&pods, "a", 1), ("e40c292c".into(), false));
        assert_eq!(seen(&pods, "b", 1), ("other/b".into(), false));
        assert_eq!(pods.table().namespaces.len(), 1);
    }

    #[test]
    fn a_pod_that_a_new_list_lacks_has_ended_only_once_the_list_is_whole() {
        let (pods, now) = (PodDirectory::default(), Instant::now());
        pods.note(pod("gone", Some(1), false), now);
        pods.note(pod("kept", Some(2), false), now);
        pods.begin_list();
        pods.note(pod("kept", Some(2), false), now);
        assert!(!seen(&pods, "gone", 1).1);
        pods.end_list(now);
        assert!(seen(&pods, "gone", 1).1 && !seen(&pods, "kept", 2).1);
    }

    #[test]
    fn the_end_of_a_pod_costs_another_of_its_id_nothing() {
        let ([old, new], now) = (TWINS, Instant::now());
        assert_eq!(PodId::of(old), PodId::of(new));
        let pods = PodDirectory::default();
        pods.note(pod(old, Some(1), true), now);
        assert!(!seen(&pods, new, 2).1);
        for host in [None, Some(2), Some(1)] {
            pods.note(pod(new, host, false), now);
            assert_eq!(
                seen(&pods, new, host.unwrap_or(1)),
                ("shop/liquid".into(), false)
            );
        }
        pods.note(pod(new, Some(2), false), now);
        assert_eq!(seen(&pods, old, 1), ("shop/costarring".into(), true));
    }
}
