//! Looks a new flow's destination up.

use aya_ebpf::maps::lpm_trie::Key;
use proxy_common::{
    address::{Port, Protocol},
    capture::{Decision, Destination, Endpoint, Owner},
    flow::Tuple,
};

use super::maps::DESTINATIONS;

/// Leaves the decision with the highest rank in `best`. With none, the flow goes direct.
#[inline(never)]
pub fn decide(pod: &Endpoint, tuple: &Tuple, key: &mut Key<Destination>, best: &mut Decision) {
    *best = Decision::default();
    key.prefix_len = Destination::FIXED_BITS + 128;
    (key.data.family, key.data.address) = (tuple.family, tuple.destination);
    (key.data.protocol, key.data.port) = (Protocol(0), Port(0));
    ask_owners(pod, tuple, key, best);
    if matches!(tuple.protocol, Protocol::TCP | Protocol::UDP) {
        (key.data.protocol, key.data.port) = (tuple.protocol, tuple.destination_port);
        ask_owners(pod, tuple, key, best);
    }
}

#[inline(always)]
fn ask_owners(pod: &Endpoint, tuple: &Tuple, key: &mut Key<Destination>, best: &mut Decision) {
    ask(Owner::NODE, key, best);
    ask(pod.selection, key, best);
    ask(Owner::pod(tuple.zone), key, best);
}

#[inline(never)]
fn ask(owner: Owner, key: &mut Key<Destination>, best: &mut Decision) {
    key.data.owner = owner;
    if let Some(decision) = DESTINATIONS
        .get(&*key)
        .filter(|found| found.rank > best.rank)
    {
        *best = *decision;
    }
}
