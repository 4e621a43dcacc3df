//! Creates the flow for a packet in conntrack's state NEW: a slot, an SNAT port, and both tuples
//! in the index.

use proxy_common::{
    flow::{Direction, Handle, Local, Notes, Slot, State, tcp},
    maps::{Backend, BackendId, Frontend},
    quota,
    reason::{Reason, Step},
};

use super::snat_port::{self, PortSearch};
use crate::{
    kernel::{EEXIST, Skb},
    maps,
    packet::Packet,
    table::{health, index, lifecycle, slots},
};

/// The new flow, with its handle in `created`.
#[inline(always)]
pub fn create(
    skb: Skb,
    packet: &Packet,
    (frontend, backend_id): (&Frontend, BackendId),
    ports: &mut PortSearch,
    created: &mut Handle,
) -> Result<&'static mut Slot, Reason> {
    let backend = maps::backend(backend_id).ok_or(Reason::Kernel)?;
    check_quota(packet, frontend, backend, ports)?;
    let slot = slots::claim(created, packet.now)?;
    fill(slot, packet, frontend, backend, ports);
    let family = packet.tuple.family.index();
    slot.local = Local {
        client_interface: skb.interface(),
        backend: backend_id,
        ..Local::default()
    };
    let is_balanced = frontend.backend_count[family] + frontend.ejected_count[family] > 1;
    slot.local.notes.set(Notes::BALANCED, is_balanced);
    let indexed = snat_port::claim(skb, slot, created, packet.now, ports).and_then(|()| {
        ports.adjust(&mut slot.flow, packet);
        index_original(slot, created)
    });
    if let Err(reason) = indexed {
        slots::give_back(slot, created.slot);
        // Another CPU may have created this very flow meanwhile.
        let other = (reason == Reason::Contention).then(|| index::find(&packet.tuple));
        let (slot, handle) = other.flatten().ok_or(reason)?;
        *created = handle;
        return Ok(slot);
    }
    if slot.local.notes.has(Notes::BALANCED) {
        health::attempt(slot, packet.now);
    }
    let flags = (u32::from(ports.has_adjusted(packet)) * State::SEQ_ADJUSTED)
        | (u32::from(frontend.max_connections != 0) * State::LIMITED);
    lifecycle::start(slot, created.slot, flags);
    Ok(slot)
}

/// Whether the Service, and this client, may have a slot and a port: see `proxy_common::quota`.
#[inline(never)]
fn check_quota(
    packet: &Packet,
    frontend: &Frontend,
    backend: &Backend,
    ports: &mut PortSearch,
) -> Step {
    let counters = maps::counters(frontend.service).ok_or(Reason::Kernel)?;
    let tuple = &packet.tuple;
    let pools = u32::from(frontend.backend_count[tuple.family.index()]) * u32::from(frontend.ports);
    // A policy's flows spread over any number of pools.
    let held = counters.live(tuple.protocol) / pools.max(1) * u32::from(!frontend.is_policy());
    let ports_left = ports
        .prepare(packet, frontend, backend, held)?
        .saturating_mul(pools);
    let slots_left = slots::left(frontend);
    let may_be_flood = packet.is_tcp()
        && quota::is_backlog_full(counters.handshakes(), slots_left.min(ports_left))
        && !health::is_assured(&tuple.source);
    if !may_be_flood && slots_left != 0 {
        return Ok(());
    }
    slots::make_room(frontend, packet.now).map_err(|reason| {
        if may_be_flood && ports_left <= slots_left {
            Reason::PortsExhausted
        } else {
            reason
        }
    })
}

/// All of the flow but its SNAT port.
#[inline(always)]
fn fill(
    slot: &mut Slot,
    packet: &Packet,
    frontend: &Frontend,
    backend: &Backend,
    ports: &PortSearch,
) {
    let flow = &mut slot.flow;
    let [original, reply] = &mut flow.tuples;
    *original = packet.tuple;
    (reply.source, reply.source_port) = (ports.target, ports.target_port);
    reply.destination = ports.source;
    (reply.protocol, reply.family) = (packet.tuple.protocol, backend.family);
    flow.service = frontend.service;
    (flow.bytes, flow.tcp, flow.seq_adjust) = Default::default();
    (flow.created, flow.last_seen, flow.last_payload) = (packet.now, packet.now, packet.now);
    (flow.floating, flow.peer) = Default::default();
    if packet.is(Packet::UNWRAPPED) {
        flow.peer = packet.peer;
    }
    if packet.is_floating != 0 {
        lifecycle::make_floating(flow);
        // The first that another member hears of the flow must let it follow the SYN-ACK.
        if packet.is_tcp() {
            tcp::synchronize(flow, Direction::ORIGINAL, &packet.segment);
        }
    }
}

/// Makes the flow, which has its SNAT port, visible to the client's packets.
#[inline(always)]
fn index_original(slot: &Slot, handle: &Handle) -> Step {
    let Err(error) = index::insert(slot.flow.original(), handle) else {
        return Ok(());
    };
    index::remove(slot.flow.reply(), &handle.in_direction(Direction::REPLY));
    if error == EEXIST {
        return Err(Reason::Contention);
    }
    if let Some(globals) = maps::globals() {
        globals.index_error = error.into();
    }
    Err(Reason::Kernel)
}
