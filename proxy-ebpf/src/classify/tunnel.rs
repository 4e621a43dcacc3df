//! A packet from the tunnel: whether an agent has sealed it, and whether its flow may open.

use proxy_common::{
    flow::Tuple,
    maps::{Frontend, ServiceId},
    reason::{Reason, Step},
    tunnel::{self, Header, Stamp, seal},
};

use super::allow::is_listed;
use crate::{
    kernel::{self, Skb},
    maps,
    packet::{Packet, wrapper},
};

#[inline(always)]
pub fn is_wrapped(skb: Skb, packet: &Packet) -> bool {
    let (to, family) = (&packet.tuple.destination, packet.tuple.family.index());
    maps::tunnel().is_some_and(|tunnel| tunnel.addresses[family] == *to)
        && wrapper::outer_ports(skb, packet).is_some_and(|(_, port)| port == tunnel::PORT)
}

/// Every packet is checked, so a Pod that the agent no longer serves is shut out once its last
/// seal is too old. `tuple` is that of the packet's flow.
#[inline(never)]
pub fn check_seal(header: &Header, tuple: &Tuple) -> Step {
    let tunnel = maps::tunnel().ok_or(Reason::Kernel)?;
    let now = Stamp::from_nanos(kernel::nanos().wrapping_add(tunnel.clock_offset));
    let made = now.nearby(header.stamp()).ok_or(Reason::ClockSkew)?;
    let [key, other] = &tunnel.keys;
    if seal::is_genuine(header, tuple, key, made) || seal::is_genuine(header, tuple, other, made) {
        Ok(())
    } else {
        Err(Reason::BadSeal)
    }
}

/// The agent has judged the Pod. A policy's destination is judged here.
#[inline(never)]
pub fn check(packet: &Packet, frontend: &Frontend) -> Step {
    let (tuple, service, is_open) = (&packet.tuple, frontend.service, frontend.restricted == 0);
    if packet.wrapper.has(Header::SERVICE) {
        let is_admitted = is_open
            || packet.wrapper.has(Header::ADMITTED)
            || is_listed(&tuple.source, tuple.family, service)
            || is_listed(&packet.peer.address, tuple.family, service);
        is_admitted.then_some(()).ok_or(Reason::NotAllowed)
    } else {
        let is_allowed = !is_listed(&tuple.destination, tuple.family, ServiceId::FORBIDDEN)
            && (is_open || is_listed(&tuple.destination, tuple.family, service));
        is_allowed.then_some(()).ok_or(Reason::Forbidden)
    }
}
