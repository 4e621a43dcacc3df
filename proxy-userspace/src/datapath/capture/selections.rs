//! The tables that Pods with equal entries share.
//!
//! A selection never changes, so no packet finds half of one. A Pod is moved to another, and one
//! that no Pod uses is removed a moment later.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{BuildHasher, Hash, Hasher, RandomState},
    time::{Duration, Instant},
};

use proxy_common::capture::Owner;

use super::{
    compile::{Prefix, Table},
    destinations::Destinations,
};
use crate::datapath::Error;

/// Far longer than a program runs.
const GRACE: Duration = Duration::from_millis(200);

pub struct Selections {
    destinations: Destinations,
    all: BTreeMap<Owner, Selection>,
    by_digest: HashMap<u64, Owner>,
    /// It has a secret key, so no tenant can write a policy with the digest of another's.
    hasher: RandomState,
    next: u32,
}

struct Selection {
    prefixes: Vec<Prefix>,
    unused_since: Option<Instant>,
}

impl Selections {
    /// `found` are the selections in the trie, and those that Pods have and are empty.
    pub fn new(destinations: Destinations, found: BTreeMap<Owner, Table>) -> Self {
        let mut selections = Self {
            destinations,
            all: BTreeMap::new(),
            by_digest: HashMap::new(),
            hasher: RandomState::new(),
            next: (found.keys().next_back()).map_or(Owner::FIRST_SELECTION, |last| last.0 + 1),
        };
        for (owner, table) in found {
            selections.add(owner, &table);
        }
        selections
    }

    /// Finds the selection with this table, or writes it.
    pub fn select(&mut self, table: &Table) -> Result<Owner, Error> {
        if let Some(owner) = self.by_digest.get(&self.digest(table)) {
            let same = self.all.entry(*owner);
            same.and_modify(|selection| selection.unused_since = None);
            return Ok(*owner);
        }
        let owner = Owner(self.next);
        self.next += 1;
        self.add(owner, table);
        let written = (table.iter())
            .try_for_each(|(prefix, decision)| self.destinations.insert(owner, prefix, decision));
        if written.is_err() {
            self.remove(owner)?;
        }
        written.map(|()| owner)
    }

    /// Removes those that have been out of use for a moment.
    pub fn collect(&mut self, in_use: &BTreeSet<Owner>, now: Instant) -> Result<(), Error> {
        let mut over = Vec::new();
        for (owner, selection) in &mut self.all {
            if in_use.contains(owner) {
                selection.unused_since = None;
            } else if now >= *selection.unused_since.get_or_insert(now) + GRACE {
                over.push(*owner);
            }
        }
        over.into_iter().try_for_each(|owner| self.remove(owner))
    }

    fn add(&mut self, owner: Owner, table: &Table) {
        let selection = Selection {
            prefixes: table.keys().copied().collect(),
            unused_since: None,
        };
        self.all.insert(owner, selection);
        self.by_digest.insert(self.digest(table), owner);
    }

    fn remove(&mut self, owner: Owner) -> Result<(), Error> {
        self.by_digest.retain(|_, other| *other != owner);
        for prefix in &self.all[&owner].prefixes {
            self.destinations.remove(owner, prefix)?;
        }
        self.all.remove(&owner);
        Ok(())
    }

    fn digest(&self, table: &Table) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        for (prefix, decision) in table {
            (prefix, bytemuck::bytes_of(decision)).hash(&mut hasher);
        }
        hasher.finish()
    }
}
