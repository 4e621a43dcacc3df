//! Hands out the indexes of a map, and takes one back only when no flow refers to it.

use std::{
    collections::{BTreeSet, HashMap},
    hash::Hash,
    time::Instant,
};

pub struct Ids<K> {
    entries: HashMap<K, Entry>,
    free: BTreeSet<u16>,
    /// No id from here on has been handed out.
    next: u16,
    capacity: u32,
}

struct Entry {
    id: u16,
    /// When frontends stopped leading new flows to it.
    retired: Option<Instant>,
}

impl<K: Clone + Eq + Hash> Ids<K> {
    /// `inherited` are the ids that the previous process left in use.
    pub fn new(capacity: u32, inherited: impl IntoIterator<Item = (K, u16)>) -> Self {
        let entries: HashMap<K, Entry> = inherited
            .into_iter()
            .map(|(key, id)| (key, Entry { id, retired: None }))
            .collect();
        let used: BTreeSet<u16> = entries.values().map(|entry| entry.id).collect();
        let next = used.last().map_or(0, |last| last + 1);
        Self {
            entries,
            free: (0..next).filter(|id| !used.contains(id)).collect(),
            next,
            capacity,
        }
    }

    /// The key's id, or `None` if all are taken. `prepare` is called on an id that is new to it.
    pub fn assign<E>(
        &mut self,
        key: &K,
        prepare: impl FnOnce(u16) -> Result<(), E>,
    ) -> Result<Option<u16>, E> {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.retired = None;
            return Ok(Some(entry.id));
        }
        let id = self.free.first().copied().unwrap_or(self.next);
        if u32::from(id) >= self.capacity {
            return Ok(None);
        }
        prepare(id)?;
        if !self.free.remove(&id) {
            self.next += 1;
        }
        self.entries
            .insert(key.clone(), Entry { id, retired: None });
        Ok(Some(id))
    }

    /// Notes that only the ids which `is_wanted` accepts still get new flows.
    pub fn retire(&mut self, now: Instant, is_wanted: impl Fn(u16) -> bool) {
        for entry in self
            .entries
            .values_mut()
            .filter(|entry| !is_wanted(entry.id))
        {
            entry.retired.get_or_insert(now);
        }
    }

    /// Frees and returns the ids that were retired before `cutoff` and are not in use.
    pub fn collect(&mut self, cutoff: Instant, is_used: impl Fn(u16) -> bool) -> Vec<u16> {
        let is_over = |_: &K, entry: &mut Entry| {
            entry.retired.is_some_and(|at| at < cutoff) && !is_used(entry.id)
        };
        let freed: Vec<u16> = self
            .entries
            .extract_if(is_over)
            .map(|(_, entry)| entry.id)
            .collect();
        self.free.extend(&freed);
        freed
    }

    pub fn has(&self, key: &K) -> bool {
        self.entries.contains_key(key)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, u16)> {
        self.entries.iter().map(|(key, entry)| (key, entry.id))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn assign(ids: &mut Ids<&'static str>, key: &'static str) -> Option<u16> {
        ids.assign(&key, |_| Ok::<(), ()>(())).unwrap()
    }

    #[test]
    fn an_id_is_reused_only_when_it_is_retired_and_its_flows_are_gone() {
        let mut ids = Ids::new(2, [("old", 1)]);
        let (start, later) = (Instant::now(), Instant::now() + Duration::from_secs(5));
        assert_eq!(assign(&mut ids, "kept"), Some(0));
        ids.retire(start, |id| id == 0);
        assert!(ids.collect(start, |_| false).is_empty());
        assert!(ids.collect(later, |_| true).is_empty());
        assert_eq!(assign(&mut ids, "new"), None);
        assert_eq!(ids.collect(later, |_| false), [1]);
        assert_eq!(assign(&mut ids, "new"), Some(1));
    }
}
