//! What is kept of the objects of one kind: a digest of each, so that most updates change nothing.

use std::{collections::BTreeMap, mem, sync::Arc};

use kube::{Resource, ResourceExt, runtime::watcher::Event};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// Empty for an object of the whole cluster.
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        let (namespace, name) = (namespace.into(), name.into());
        Self { namespace, name }
    }

    pub fn of(object: &impl Resource) -> Self {
        Self {
            namespace: object.namespace().unwrap_or_default(),
            name: object.name_any(),
        }
    }
}

pub type Rows<D> = BTreeMap<Key, Arc<D>>;

/// A clone is a cheap snapshot, and is equal to the table until that changes.
pub struct Table<D>(Option<Arc<Rows<D>>>);

impl<D> Table<D> {
    pub fn is_listed(&self) -> bool {
        self.0.is_some()
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<&Arc<D>> {
        self.0.as_ref()?.get(&Key::new(namespace, name))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Arc<D>)> {
        self.0.iter().flat_map(|rows| rows.iter())
    }

    pub fn values(&self) -> impl Iterator<Item = &Arc<D>> {
        self.iter().map(|(_, digest)| digest)
    }
}

impl<D: PartialEq> Table<D> {
    /// Says whether the table has changed. `listing` gathers a list, which takes effect only when
    /// it is whole. `digest` also gets the object's last digest, and gives `None` to leave it out.
    pub fn observe<K: Resource>(
        &mut self,
        event: Event<K>,
        listing: &mut Rows<D>,
        digest: impl Fn(K, Option<&D>) -> Option<D>,
    ) -> bool {
        let row = |object: K| {
            let key = Key::of(&object);
            let last = self.0.as_ref().and_then(|rows| rows.get(&key));
            (key, digest(object, last.map(Arc::as_ref)).map(Arc::new))
        };
        match event {
            Event::Init => listing.clear(),
            Event::InitApply(object) => {
                let (key, digest) = row(object);
                listing.extend(digest.map(|digest| (key, digest)));
            }
            Event::InitDone => return self.replace(mem::take(listing)),
            Event::Apply(object) => {
                let (key, digest) = row(object);
                return self.set(key, digest);
            }
            Event::Delete(object) => return self.set(Key::of(&object), None),
        }
        false
    }

    pub fn replace(&mut self, rows: Rows<D>) -> bool {
        let differs = self.0.as_deref() != Some(&rows);
        if differs {
            self.0 = Some(rows.into());
        }
        differs
    }

    fn set(&mut self, key: Key, digest: Option<Arc<D>>) -> bool {
        let Some(rows) = (self.0.as_mut()).filter(|rows| rows.get(&key) != digest.as_ref()) else {
            return false;
        };
        match digest {
            Some(digest) => Arc::make_mut(rows).insert(key, digest),
            None => Arc::make_mut(rows).remove(&key),
        };
        true
    }
}

impl<D> Default for Table<D> {
    fn default() -> Self {
        Self(None)
    }
}

impl<D> FromIterator<(Key, D)> for Table<D> {
    fn from_iter<I: IntoIterator<Item = (Key, D)>>(rows: I) -> Self {
        let rows = rows
            .into_iter()
            .map(|(key, digest)| (key, Arc::new(digest)));
        Self(Some(Arc::new(rows.collect())))
    }
}

impl<D> Clone for Table<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<D> PartialEq for Table<D> {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}
