//! A packet with no flow, for a floating address or from the tunnel. It is never left to the stack.

use proxy_common::{
    floating::Lease,
    maps::{Frontend, ServiceId},
    reason::Reason,
};

use crate::{maps, packet::Packet, table::lease};

/// The frontend that the packet may open a flow at. `service` gets the one to count a drop for.
#[inline(always)]
pub fn frontend(packet: &Packet, service: &mut ServiceId) -> Result<&'static Frontend, Reason> {
    let frontend = maps::frontend(packet.frontend());
    *service = frontend.map_or(ServiceId::KNOWN, |frontend| frontend.service);
    let lease = lease::on_arrival(packet.now)?;
    if !lease.grants(Lease::FORWARDS, packet.now) {
        return Err(Reason::NotOwner);
    }
    match frontend {
        _ if packet.tuple.source.is_loopback() => Err(Reason::NotOurs),
        // The answer to a ping that has no flow.
        _ if packet.shape & (Packet::ECHO | Packet::UNWRAPPED) == Packet::ECHO => {
            Err(Reason::NotOurs)
        }
        None if packet.is(Packet::UNWRAPPED) && packet.may_open() => Err(Reason::NoPolicy),
        Some(frontend) if packet.may_open() => Ok(frontend),
        _ => Err(lease.no_flow(packet.now)),
    }
}
