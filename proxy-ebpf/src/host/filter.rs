//! Lets the node's other traffic pass with no search: see `proxy_common::host::Filter`.

use proxy_common::{
    address::{Address, Port},
    flow::Tuple,
    host::Filter,
};

use crate::{
    kernel,
    maps::{self, FILTER, Lookup},
    packet::Packet,
};

/// For a TCP or UDP packet that arrives. A fragment may have to wait for others, whoever's it is.
#[inline(always)]
pub fn lets_in(packet: &Packet) -> bool {
    let tuple = &packet.tuple;
    !packet.is(Packet::FRAGMENT)
        && is_foreign(tuple.destination_port, &tuple.source, &tuple.destination)
        && maps::floating(&tuple.destination).is_none()
}

/// For one that leaves.
#[inline(always)]
pub fn lets_out(
    Tuple {
        source,
        destination,
        source_port,
        ..
    }: &Tuple,
) -> bool {
    is_foreign(*source_port, destination, source)
}

#[inline(always)]
fn is_foreign(port: Port, remote: &Address, local: &Address) -> bool {
    (FILTER.get(0)).is_some_and(|filter| !filter.may_concern(port, remote, local))
}

#[inline(always)]
pub fn add_port(port: Port) {
    if let (Some(filter), (word, bit)) = (FILTER.lookup(0), Filter::port(port)) {
        kernel::set_bits(&mut filter.ports[word], bit);
    }
}

/// `reply` is the tuple of the packets that arrive.
#[inline(never)]
pub fn add_pair(reply: &Tuple) {
    let (word, bit) = Filter::pair(&reply.source, &reply.destination);
    if let Some(filter) = FILTER.lookup(0) {
        kernel::set_bits(&mut filter.pairs[word], bit);
    }
}
