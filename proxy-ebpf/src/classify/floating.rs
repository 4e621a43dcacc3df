//! A packet with no flow, for a floating address. The stack would not take it, so it is never left to it.

use proxy_common::{
    floating::Lease,
    maps::{Frontend, ServiceId},
    reason::Reason,
};

use crate::{maps, packet::Packet, table::lease};

/// The frontend that the packet may open a flow at. `service` gets the one to count a drop for.
#[inline(always)]
pub fn frontend(packet: &Packet, service: &mut ServiceId) -> Result<&'static Frontend, Reason> {
    let frontend = maps::frontend(&packet.tuple);
    *service = frontend.map_or(ServiceId::KNOWN, |frontend| frontend.service);
    let lease = lease::on_arrival(packet.now)?;
    if !lease.grants(Lease::FORWARDS, packet.now) {
        return Err(Reason::NotOwner);
    }
    match frontend {
        _ if packet.tuple.source.is_loopback() => Err(Reason::NotOurs),
        Some(frontend) if packet.may_open() => Ok(frontend),
        _ if lease.is_settled(packet.now) => Err(Reason::NoFlow),
        // Word of its flow may be on the way from another member.
        _ => Err(Reason::Moving),
    }
}
