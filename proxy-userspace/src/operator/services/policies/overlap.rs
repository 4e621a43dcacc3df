//! Finds the policies that lose some of their destinations to another.
//!
//! Only DNS tells whether a host lies in a CIDR or shares an address with another, so those
//! overlaps are not found.

use std::{collections::HashMap, iter::successors};

use ipnet::IpNet;

use super::targets::{rule, without};
use crate::{
    model::capture::{Action, Entry, To},
    operator::api::AnyPolicy,
};

/// An entry's `to`, without its exceptions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key<'a> {
    Network(IpNet),
    Name(&'a str),
    Domain(&'a str),
}

/// For each policy, one of its losses in words. `share_pods` takes two of their indexes.
///
/// Of two with the same rank the earlier wins. A policy of a namespace shares no Pod with that of
/// another, and never wins over the cluster's, so no namespace reads another's names here.
pub fn losses(
    policies: &[AnyPolicy<'_>],
    share_pods: impl Fn(usize, usize) -> bool,
) -> Vec<Option<String>> {
    let entries = Vec::from_iter(policies.iter().map(|policy| policy.entries(&Action::Wait)));
    let all = || {
        let lists = entries.iter().enumerate();
        lists.flat_map(|(n, list)| list.iter().map(move |entry| (n, entry, entry.rank())))
    };
    let mut index = HashMap::<_, Vec<_>>::new();
    for one in all() {
        index.entry(key(&one.1.to)).or_default().push(one);
    }
    let mut losses = vec![None; policies.len()];
    for (inner, narrow, inner_rank) in all() {
        let around = enclosing(key(&narrow.to)).filter_map(|key| index.get(&key));
        for &(outer, wide, outer_rank) in around.flatten().filter(|other| other.0 != inner) {
            let (winner, loser) = match (inner_rank, outer) > (outer_rank, inner) {
                true => (inner, outer),
                false => (outer, inner),
            };
            if losses[loser].is_none() && share_pods(winner, loser) && meet(narrow, wide) {
                let name = policies[winner]
                    .metadata
                    .name
                    .as_deref()
                    .unwrap_or_default();
                let kind = match policies[winner].namespace_selector {
                    Some(_) => "ClusterEgressPolicy",
                    None => "EgressPolicy",
                };
                losses[loser] = Some(format!(
                    "{kind} {name} selects some of the same Pods, and wins within {}",
                    rule(&narrow.to)
                ));
            }
        }
    }
    losses
}

fn key(to: &To) -> Key<'_> {
    match to {
        To::Network { cidr, .. } => Key::Network(*cidr),
        To::Name(name) => Key::Name(name),
        To::Domain(domain) => Key::Domain(domain),
    }
}

/// The key itself, and each that covers it.
fn enclosing(key: Key<'_>) -> impl Iterator<Item = Key<'_>> {
    successors(Some(key), |key| match key {
        Key::Network(network) => network.supernet().map(Key::Network),
        Key::Name(name) | Key::Domain(name) => Some(Key::Domain(name.split_once('.')?.1)),
    })
}

/// Whether the ports and the exceptions leave a flow that both cover.
fn meet(narrow: &Entry, wide: &Entry) -> bool {
    let share_ports = narrow.ports.is_empty()
        || wide.ports.is_empty()
        || narrow.ports.iter().any(|port| wide.ports.contains(port));
    share_ports
        && match (&narrow.to, &wide.to) {
            (To::Network { cidr, except }, To::Network { except: more, .. }) => {
                !without(*cidr, &[&except[..], more].concat()).is_empty()
            }
            _ => true,
        }
}
