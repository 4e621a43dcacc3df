//! The addresses that one Pod has been given for the names of its entries, and until when they hold.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use super::answer::Answer;
use crate::{
    datapath::{
        Error,
        capture::{
            compile::{self, Claim, Table},
            gateways::GatewayIds,
        },
    },
    model::capture::{Entry, To},
};

/// Of one Pod. Beyond that, those that expire first make room.
pub const MAX_BINDINGS: usize = 4096;
/// Seconds that an address stays past its TTL, since applications keep addresses longer than told.
pub const GRACE: u64 = 3600;
/// Seconds added to each expiry, so that a name that is looked up often is seldom written.
pub const SLACK: u64 = 300;

/// An address, and a name that has led to it.
pub type Binding = (IpAddr, Box<str>);
/// A binding's new expiry, in seconds since 1970. Zero removes it.
pub type Change = (Binding, u64);

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Learnt(BTreeMap<Binding, u64>);

pub fn is_name(entry: &Entry) -> bool {
    !matches!(entry.to, To::Network { .. })
}

pub fn covers(entry: &Entry, name: &str) -> bool {
    match &entry.to {
        To::Network { .. } => false,
        To::Name(exact) => name == exact,
        To::Domain(domain) => (name.strip_suffix(domain)).is_some_and(|rest| rest.ends_with('.')),
    }
}

impl Learnt {
    /// What an answer changes. Names that no entry covers are not kept.
    pub fn changes(
        &self,
        answer: &Answer,
        entries: &[Entry],
        now: u64,
    ) -> Result<Vec<Change>, Error> {
        let names: Vec<&str> = (answer.names.iter().map(String::as_str))
            .filter(|name| entries.iter().any(|entry| covers(entry, name)))
            .collect();
        if names.len() * answer.addresses.len() > MAX_BINDINGS {
            return Err(Error::Limit(
                "it has more than 4,096 pairs of name and address",
            ));
        }
        let needed = now + u64::from(answer.ttl) + GRACE;
        let mut changes: Vec<Change> = (answer.addresses.iter())
            .flat_map(|address| names.iter().map(|name| (*address, Box::from(*name))))
            .filter(|binding| self.0.get(binding).is_none_or(|expiry| *expiry < needed))
            .map(|binding| (binding, needed + SLACK))
            .collect();

        let added = (changes.iter()).filter(|(binding, _)| !self.0.contains_key(binding));
        let excess = (self.0.len() + added.count()).saturating_sub(MAX_BINDINGS);
        if excess > 0 {
            let is_answered = |(address, name): &Binding| {
                answer.addresses.contains(address) && answer.names.contains(&**name)
            };
            let mut others: Vec<_> = (self.0.iter())
                .filter(|(binding, _)| !is_answered(binding))
                .collect();
            others.sort_by_key(|(_, expiry)| **expiry);
            let evicted = others.into_iter().take(excess);
            changes.extend(evicted.map(|(binding, _)| (binding.clone(), 0)));
        }
        Ok(changes)
    }

    pub fn apply(&mut self, (binding, expiry): Change) {
        match expiry {
            0 => self.0.remove(&binding),
            _ => self.0.insert(binding, expiry),
        };
    }

    /// Returns the addresses that have lost a name.
    pub fn expire(&mut self, now: u64) -> BTreeSet<IpAddr> {
        let expired = self.0.extract_if(.., |_, expiry| *expiry < now);
        expired.map(|((address, _), _)| address).collect()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Binding, &u64)> {
        self.0.iter()
    }

    /// What holds for an address: of all its names, the entry of the highest rank.
    pub fn table(&self, address: IpAddr, entries: &[Entry], gateways: &GatewayIds) -> Table {
        let names: Vec<&str> = (self.0.range((address, Box::default())..))
            .map_while(|((other, name), _)| (*other == address).then_some(&**name))
            .collect();
        let covering =
            (entries.iter()).filter(|entry| names.iter().any(|name| covers(entry, name)));
        compile::table(covering.map(|entry| Claim::of_host(address, entry, gateways)))
    }
}
