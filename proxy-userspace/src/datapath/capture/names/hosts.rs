//! Keeps what one Pod has learnt in force: first in its journal, then in its table of the trie.

use std::{collections::BTreeSet, net::IpAddr, path::Path, sync::Arc, time::SystemTime};

use proxy_common::capture::Owner;

use super::{
    answer::Answer,
    journal::{Journal, Stored},
    learnt::{Learnt, is_name},
};
use crate::{
    datapath::{
        capture::{
            compile::{Plane, Prefix, Table},
            destinations::Destinations,
            gateways::GatewayIds,
        },
        error::{Doing, Error},
    },
    model::capture::Entry,
};

const WRITE: &str = "write the journal of a Pod's names";

pub struct Hosts {
    entries: Arc<[Entry]>,
    gateways: GatewayIds,
    learnt: Learnt,
    journal: Journal,
    trie: Trie,
    /// The addresses for which the trie may be behind.
    stale: BTreeSet<IpAddr>,
}

/// The Pod's own part of the trie.
pub struct Trie {
    pub destinations: Destinations,
    pub owner: Owner,
    /// A copy of it.
    pub written: Table,
}

impl Hosts {
    /// Starts with the entries and addresses of the journal, if there is one, and writes nothing.
    pub fn new((journal, entries, learnt): Stored, trie: Trie, gateways: &GatewayIds) -> Self {
        let mut hosts = Self {
            entries: entries.into(),
            gateways: gateways.clone(),
            learnt,
            journal,
            trie,
            stale: BTreeSet::new(),
        };
        hosts.doubt_all();
        hosts
    }

    pub fn journal(&self) -> &Path {
        self.journal.path()
    }

    /// Judges the addresses that are known by other entries.
    pub fn reconsider(
        &mut self,
        entries: &Arc<[Entry]>,
        gateways: &GatewayIds,
    ) -> Result<(), Error> {
        let [old, new] =
            [&self.entries, entries].map(|all| all.iter().filter(|entry| is_name(entry)));
        let has_changed = !old.eq(new);
        if has_changed || self.gateways != *gateways {
            self.gateways = gateways.clone();
            self.doubt_all();
        }
        self.entries = entries.clone();
        let flushed = self.flush();
        if has_changed || !self.journal.is_whole() {
            self.journal.rewrite(entries, &self.learnt).doing(WRITE)?;
        }
        flushed
    }

    /// The answer's addresses are in force when it succeeds.
    pub fn record(&mut self, answer: &Answer) -> Result<(), Error> {
        let changes = self.learnt.changes(answer, &self.entries, now())?;
        if !changes.is_empty() {
            (self.journal.append(&changes, &self.entries, &self.learnt)).doing(WRITE)?;
        }
        for (binding, expiry) in changes {
            self.stale.insert(binding.0);
            self.learnt.apply((binding, expiry));
        }
        match self.flush() {
            Err(error) if !self.stale.is_disjoint(&answer.addresses) => Err(error),
            _ => Ok(()),
        }
    }

    pub fn expire(&mut self) -> Result<(), Error> {
        self.stale.append(&mut self.learnt.expire(now()));
        self.flush()
    }

    pub fn into_trie(self) -> Trie {
        self.trie
    }

    fn doubt_all(&mut self) {
        let learnt = self.learnt.iter().map(|((address, _), _)| *address);
        let written = (self.trie.written.keys()).map(|prefix| prefix.network.addr());
        self.stale.extend(learnt.chain(written));
    }

    fn flush(&mut self) -> Result<(), Error> {
        let mut outcome = Ok(());
        self.stale.retain(|address| {
            let wanted = self.learnt.table(*address, &self.entries, &self.gateways);
            let written = self.trie.write(*address, &wanted);
            written.map_err(|error| outcome = Err(error)).is_err()
        });
        outcome
    }
}

impl Trie {
    pub fn clear(&mut self) -> Result<(), Error> {
        (self.destinations).sync(self.owner, &mut self.written, &Table::new())
    }

    fn write(&mut self, address: IpAddr, wanted: &Table) -> Result<(), Error> {
        let [first, last] = [Plane::default(), Plane::LAST].map(|plane| Prefix {
            network: address.into(),
            plane,
        });
        let mut part: Table = self.written.extract_if(first..=last, |_, _| true).collect();
        let synced = self.destinations.sync(self.owner, &mut part, wanted);
        self.written.extend(part);
        synced
    }
}

/// By the wall clock, which the next agent shares.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |since| since.as_secs())
}
