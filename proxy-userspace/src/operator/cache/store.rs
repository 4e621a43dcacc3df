//! The newest known version of each object, whether a watch or a write brought it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kube::{Resource, ResourceExt, runtime::watcher::Event};

use super::drift;

type Key = (String, String);

struct Entry<K> {
    object: Arc<K>,
    /// The digest of the apply that this version answered, if one did.
    answers: Option<String>,
}

pub struct Store<K> {
    entries: BTreeMap<Key, Entry<K>>,
    /// A list that is still coming in.
    listing: BTreeMap<Key, Entry<K>>,
    /// What has been written since that list was asked for. The list may be older.
    written: Option<BTreeSet<Key>>,
    /// Writes that the last list lacked, by version. Each is newer than it, or was deleted before.
    unlisted: BTreeMap<u64, Key>,
    /// The version that the watch has reached.
    watched: u64,
}

impl<K> Default for Store<K> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            listing: BTreeMap::new(),
            written: None,
            unlisted: BTreeMap::new(),
            watched: 0,
        }
    }
}

impl<K: Resource> Store<K> {
    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        let entry = self.entries.get(&(namespace.to_owned(), name.to_owned()));
        entry.map(|entry| entry.object.clone())
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        self.entries
            .values()
            .map(|entry| entry.object.clone())
            .collect()
    }

    /// Whether applying what has this digest again would change nothing.
    pub fn answers(&self, object: &K, digest: &str) -> bool {
        let entry = self.entries.get(&key(object));
        entry.is_some_and(|entry| entry.answers.as_deref() == Some(digest))
    }

    /// Says whether anything may have changed.
    pub fn observe(&mut self, event: Event<K>) -> bool {
        self.apply(event) | self.drop_unconfirmed()
    }

    fn apply(&mut self, event: Event<K>) -> bool {
        match event {
            Event::Init => {
                self.listing.clear();
                self.written = Some(BTreeSet::new());
            }
            Event::InitApply(object) => {
                self.listing.insert(key(&object), entry(object));
            }
            Event::InitDone => {
                self.adopt_list();
                return true;
            }
            Event::Apply(object) => {
                self.watched = version(&object);
                self.unlisted.remove(&self.watched);
                if self.known(&object) < version(&object) {
                    self.entries.insert(key(&object), entry(object));
                    return true;
                }
            }
            Event::Delete(object) => {
                self.watched = version(&object);
                if self.known(&object) <= version(&object) {
                    return self.entries.remove(&key(&object)).is_some();
                }
            }
        }
        false
    }

    /// Replaces all entries with the list, but for the writes that came after it.
    fn adopt_list(&mut self) {
        let mut old = std::mem::replace(&mut self.entries, std::mem::take(&mut self.listing));
        let versions = self.entries.values().map(|entry| version(&*entry.object));
        self.watched = versions.max().unwrap_or_default();
        self.unlisted.clear();
        let written = self.written.take().into_iter().flatten();
        for (key, entry) in written.filter_map(|key| old.remove_entry(&key)) {
            let version = version(&*entry.object);
            if version > self.watched && self.entries.insert(key.clone(), entry).is_none() {
                self.unlisted.insert(version, key);
            }
        }
    }

    /// A write that the watch has passed without showing it was deleted before the list.
    fn drop_unconfirmed(&mut self) -> bool {
        let mut has_dropped = false;
        for (written, key) in self.unlisted.extract_if(..self.watched, |_, _| true) {
            if (self.entries.get(&key)).is_some_and(|entry| version(&*entry.object) == written) {
                has_dropped |= self.entries.remove(&key).is_some();
            }
        }
        has_dropped
    }

    /// Takes the answer to a write, and says whether it is news. What the watch has passed may
    /// since have been deleted, and stays out.
    pub fn record(&mut self, object: K, answers: Option<String>) -> (Arc<K>, bool) {
        let (known, new) = (self.known(&object), version(&object));
        let is_news = new > known.max(self.watched);
        let (key, object) = (key(&object), entry(object).object);
        if is_news || new == known {
            if let Some(written) = &mut self.written {
                written.insert(key.clone());
            }
            let object = object.clone();
            self.entries.insert(key, Entry { object, answers });
        }
        (object, is_news)
    }

    fn known(&self, object: &K) -> u64 {
        let entry = self.entries.get(&key(object));
        entry.map_or(0, |entry| version(&*entry.object))
    }
}

fn key(object: &impl Resource) -> Key {
    (object.namespace().unwrap_or_default(), object.name_any())
}

/// Within one kind, versions are numbers that only grow.
fn version(object: &impl Resource) -> u64 {
    let text = object.meta().resource_version.as_deref();
    text.and_then(|text| text.parse().ok()).unwrap_or_default()
}

fn entry<K: Resource>(mut object: K) -> Entry<K> {
    drift::slim(object.meta_mut());
    Entry {
        object: Arc::new(object),
        answers: None,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    fn at(version: u64) -> ConfigMap {
        named("a", version)
    }

    fn named(name: &str, version: u64) -> ConfigMap {
        let mut object = ConfigMap::default();
        object.metadata.name = Some(name.into());
        object.metadata.resource_version = Some(version.to_string());
        object
    }

    #[test]
    fn a_watch_that_lags_does_not_undo_a_write() {
        let mut store = Store::default();
        store.record(at(10), None);
        assert!(!store.observe(Event::Apply(at(8))));
        assert!(!store.observe(Event::Delete(at(9))));
        assert_eq!(store.known(&at(0)), 10);
    }

    /// A store that has listed `listed` anew, while `written` was written.
    fn relisted(listed: &[ConfigMap], written: ConfigMap) -> Store<ConfigMap> {
        let mut store = Store::default();
        store.observe(Event::Init);
        store.record(written, None);
        for object in listed {
            store.observe(Event::InitApply(object.clone()));
        }
        store.observe(Event::InitDone);
        store
    }

    #[test]
    fn a_relist_does_not_undo_a_newer_write() {
        assert_eq!(relisted(&[at(8)], at(10)).known(&at(0)), 10);
        assert_eq!(relisted(&[at(12)], at(10)).known(&at(0)), 12);
        let mut store = relisted(&[named("b", 8)], at(10));
        assert_eq!(store.known(&at(0)), 10);
        store.observe(Event::Apply(at(10)));
        store.observe(Event::Apply(named("b", 11)));
        assert_eq!(store.known(&at(0)), 10);
    }

    #[test]
    fn a_relist_drops_a_write_that_was_deleted_or_rolled_back_before_it() {
        assert!(relisted(&[named("b", 12)], at(10)).get("", "a").is_none());
        let mut store = relisted(&[named("b", 8)], at(10));
        store.observe(Event::Apply(named("b", 12)));
        assert!(store.get("", "a").is_none());

        // As after etcd is restored from a backup.
        store.record(at(20), None);
        for event in [Event::Init, Event::InitApply(at(3)), Event::InitDone] {
            store.observe(event);
        }
        assert_eq!(store.known(&at(0)), 3);
    }

    #[test]
    fn a_late_answer_does_not_bring_a_deleted_object_back() {
        let mut store = Store::default();
        store.observe(Event::Apply(at(5)));
        store.observe(Event::Delete(at(6)));
        store.record(at(5), None);
        assert!(store.all().is_empty());
    }

    #[test]
    fn an_apply_is_remembered_until_the_object_changes() {
        let mut store = Store::default();
        store.record(at(5), Some("digest".into()));
        store.observe(Event::Apply(at(5)));
        assert!(store.answers(&at(5), "digest"));
        store.observe(Event::Apply(at(6)));
        assert!(!store.answers(&at(6), "digest"));
    }
}
