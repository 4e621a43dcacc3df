//! As with netfilter's NAT rules, only the first packet of a flow is classified.

mod allow;
pub mod floating;
pub mod tunnel;

use proxy_common::{
    maps::{BackendId, Frontend, FrontendKey, LOOPBACK, MAX_TARGETS},
    reason::{Reason, Step},
};

use crate::{
    kernel::{self, Skb},
    maps,
    packet::Packet,
};

/// The frontend that the packet is for. `None` leaves it to the stack.
#[inline(always)]
pub fn frontend(skb: Skb, packet: &Packet) -> Option<&'static Frontend> {
    let tuple = &packet.tuple;
    let frontend = maps::frontend(FrontendKey::of(tuple))?;
    let is_martian = skb.interface() != LOOPBACK
        && (tuple.destination.is_loopback() || tuple.source.is_loopback());
    let is_ours = !is_martian
        && maps::is_local(&tuple.destination)
        // The namespace's own connections are never sent a bare SYN.
        && (packet.is_syn() || !kernel::is_own_connection(skb, tuple));
    is_ours.then_some(frontend)
}

/// Whether the packet's sender may open a connection.
#[inline(always)]
pub fn admit(packet: &Packet, frontend: &Frontend, is_floating: bool) -> Step {
    if packet.is(Packet::UNWRAPPED) {
        tunnel::check(packet, frontend)?;
    } else {
        allow::check(packet, frontend)?;
    }
    allow::arrive(frontend, is_floating)
}

/// The backend that a new flow goes to, if the frontend takes one from this packet.
#[inline(always)]
pub fn backend(packet: &Packet, frontend: &Frontend) -> Result<BackendId, Reason> {
    if !packet.may_open() {
        return Err(Reason::NoFlow);
    }
    admit(packet, frontend, packet.is_floating != 0)?;
    if packet.ttl <= 1 {
        return Err(Reason::TtlExceeded);
    }
    let counters = maps::counters(frontend.service).ok_or(Reason::Kernel)?;
    if frontend.refuses(kernel::load(&counters.established).wrapping_add(1)) {
        return Err(Reason::MaxConnections);
    }
    let family = packet.tuple.family.index();
    let choice = match u32::from(frontend.backend_count[family]) {
        0 => {
            kernel::add(&mut counters.unreachable, 1);
            return Err(Reason::NoRoute);
        }
        1 => 0,
        count => kernel::random() % count,
    };
    Ok(frontend.backends[family][kernel::opaque(choice as usize) % MAX_TARGETS])
}
