//! A packet with no flow: is it ours, may it open one, and is there room?

use core::time::Duration;

use aya_ebpf::maps::lpm_trie;
use proxy_common::{
    flow::Flow,
    reason::Reason,
    room,
    state::{Phase, State},
    tables::{AllowKey, LOOPBACK, ListenKey, Listener, MAX_TARGETS, PathId, ServiceId, Settings},
    tcp::Tracker,
    time::Span,
};

use crate::{
    flow::{health, index, log, ports, prefetch, slots},
    kernel::{self, Skb},
    maps, next_hop,
    packet::{Packet, usual},
    work::{Step, Work},
};

/// Later than this after its refusal was due, a tuple may be another client's.
const SAME_ATTEMPT: Span = Span::of(Duration::from_secs(60));
/// The longest that a known Pod is ignored. Its address may just have passed to another Pod.
const KNOWN_PATIENCE: Span = Span::of(Duration::from_secs(3));

#[inline(always)]
fn listener(work: &Work) -> Option<&'static Listener> {
    let key = &work.packet.key;
    maps::listener(&ListenKey {
        port: key.local_port,
        protocol: key.protocol,
        zero: 0,
    })
}

/// A bare SYN nearly always opens a flow, so that work starts early. Returns its listener.
#[inline(always)]
pub fn foresee(settings: &Settings, work: &Work) -> Option<&'static Listener> {
    let packet = &work.packet;
    if packet.is(Packet::LATER) || !packet.is_tcp() || !packet.segment.is_request() {
        return None;
    }
    listener(work).inspect(|listener| prefetch::places(&packet.key, listener, settings))
}

/// Opens a flow for the packet, and leaves its handle in `work`.
#[inline(never)]
pub fn admit(skb: Skb, work: &mut Work, foreseen: Option<&Listener>) -> Step {
    let listener = foreseen.or_else(|| listener(work)).ok_or(Reason::NotOurs)?;
    if !is_for_us(skb, work) {
        return Err(Reason::NotOurs);
    }
    work.service = listener.service;
    if !work.packet.may_open() {
        return Err(Reason::NoFlow);
    }
    welcome(work, listener)?;
    let path = choose_path(work, listener)?;
    check_room(work, listener, path)?;

    slots::claim(work)?;
    let flow = maps::flow(work.handle.slot).ok_or(Reason::Kernel)?;
    work.search.flags = if listener.max_connections == 0 {
        0
    } else {
        State::LIMITED
    };
    describe(flow, skb, work, listener, path);
    if let Err(reason) = ports::claim(skb, work).and_then(|()| publish(skb, work)) {
        slots::give_back(&work.handle);
        if reason != Reason::Contention {
            return Err(reason);
        }
        // Another CPU opened this very flow meanwhile.
        work.handle = index::find(&work.packet.key).ok_or(reason)?;
    }
    Ok(())
}

/// Whether the packet's sender may have a new connection. It notes the arrival of one that is
/// allowed, which a drain must know of even if it is then refused.
#[inline(always)]
pub fn welcome(work: &Work, listener: &Listener) -> Step {
    if listener.restricted != 0 && !is_listed(work, work.service) {
        return Err(turn_away(work, listener));
    }
    let (Some(tally), Some(settings)) = (maps::tally(work.service), maps::settings()) else {
        return Err(Reason::Kernel);
    };
    tally.last_arrival = work.recent.nanos();
    if settings.flags & Settings::EXITING != 0 {
        return Err(Reason::Exiting);
    }
    Ok(())
}

/// Whether the Service, and this client, may have a slot and a port: see `proxy_common::room`.
#[inline(never)]
fn check_room(work: &mut Work, listener: &Listener, path: PathId) -> Step {
    let (Some(tally), Some(settings), Some(path)) = (
        maps::tally(work.service),
        maps::settings(),
        maps::path(path),
    ) else {
        return Err(Reason::Kernel);
    };
    let key = &work.packet.key;
    let pools = u32::from(listener.path_count[key.family.index()]) * u32::from(listener.ports);
    let held = tally.live(key.protocol) / pools.max(1);
    ports::prepare((listener, path), held, settings, work)?;
    let slots = slots::left(listener);
    let ports = (work.search.share.in_turn.saturating_sub(held)).saturating_mul(pools);
    if work.packet.is_tcp()
        && room::is_backlog_full(tally.handshakes(), slots.min(ports))
        && !health::is_proven(&work.packet.key.remote)
    {
        return slots::make_room(listener, work).map_err(|_| {
            if slots < ports {
                Reason::TableFull
            } else {
                Reason::PortsExhausted
            }
        });
    }
    if slots == 0 {
        return slots::make_room(listener, work);
    }
    Ok(())
}

#[inline(always)]
fn is_for_us(skb: Skb, work: &mut Work) -> bool {
    let (key, destination) = (&work.packet.key, &work.packet.destination);
    let martian =
        skb.interface() != LOOPBACK && (destination.is_loopback() || key.remote.is_loopback());
    // The namespace's own connections are never sent a bare SYN.
    let is_request = work.packet.is_tcp() && work.packet.segment.is_request();
    !martian
        && work.recent.is_local(destination)
        && (is_request || !kernel::is_own_connection(skb, key, destination))
}

#[inline(never)]
fn is_listed(work: &Work, service: ServiceId) -> bool {
    let key = &work.packet.key;
    let client = AllowKey {
        service,
        family: key.family,
        zero: 0,
        client: key.remote,
    };
    maps::ALLOWED
        .get(lpm_trie::Key::new(AllowKey::FIXED_BITS + 128, client))
        .is_some()
}

/// A new Pod can dial before its address is listed. Silence makes it ask again, and a refusal not.
#[inline(never)]
fn turn_away(work: &Work, listener: &Listener) -> Reason {
    let mut patience = listener.refuse_after.0;
    if patience == 0 {
        return Reason::NotAllowed;
    }
    if is_listed(work, ServiceId::KNOWN) {
        patience = patience.min(KNOWN_PATIENCE.0);
    }
    match maps::stranger(&work.packet.key).map(|since| work.now.since(since).0) {
        Some(age) if age < patience => {}
        Some(age) if age - patience < SAME_ATTEMPT.0 => return Reason::NotAllowed,
        _ => _ = maps::STRANGERS.insert(work.packet.key, work.now, 0),
    }
    Reason::Deferred
}

#[inline(always)]
fn choose_path(work: &Work, listener: &Listener) -> Result<PathId, Reason> {
    let tally = maps::tally(work.service).ok_or(Reason::Kernel)?;
    if work.packet.ttl <= 1 {
        return Err(Reason::TtlExceeded);
    }
    if listener.refuses(kernel::load(&tally.established).wrapping_add(1)) {
        return Err(Reason::MaxConnections);
    }
    let family = work.packet.key.family.index();
    let choice = match u32::from(listener.path_count[family]) {
        0 => {
            kernel::add(&mut tally.unreachable, 1);
            return Err(Reason::NoRoute);
        }
        1 => 0,
        count => kernel::random() % count,
    };
    Ok(listener.paths[family][kernel::opaque(choice as usize) % MAX_TARGETS])
}

#[inline(always)]
fn describe(flow: &mut Flow, skb: Skb, work: &Work, listener: &Listener, path: PathId) {
    let (packet, key) = (&work.packet, &work.packet.key);
    (flow.service, flow.path, flow.target_port) = (work.service, path, listener.target_port);
    (flow.protocol, flow.family) = (key.protocol, key.family);
    (flow.client, flow.client_port) = (key.remote, key.remote_port);
    (flow.local, flow.listen_port) = (packet.destination, key.local_port);
    (flow.client_interface, flow.next_hop) = (skb.interface(), Default::default());
    let family = key.family.index();
    flow.is_balanced = (listener.path_count[family] + listener.avoided_count[family] > 1).into();
    (flow.bytes, flow.tcp) = ([0; 2], Tracker::default());
    (flow.created, flow.last_seen, flow.last_payload) = (work.now, work.now, work.now);
}

/// Makes the flow, which has its source port, visible to the client's packets and counts it.
#[inline(always)]
fn publish(skb: Skb, work: &mut Work) -> Step {
    let (Some(flow), Some(tally)) = (maps::flow(work.handle.slot), maps::tally(work.service))
    else {
        return Err(Reason::Kernel);
    };
    next_hop::prime(flow, maps::settings().ok_or(Reason::Kernel)?, work);
    let mut flags = work.search.flags | State::BOTH_KEYS;
    if work.search.inherited != 0 && work.packet.is_tcp() {
        let (seq, stamp) = (work.packet.segment.seq, first_stamp(skb, work));
        flow.tcp
            .succeed(work.search.legacy, seq, stamp, kernel::random());
        flags |= State::SHIFTED;
    }
    if let Err(error) = index::enter(&work.packet.key, &work.handle) {
        index::remove(&work.search.key, &work.handle.of_target());
        if error == index::TAKEN {
            return Err(Reason::Contention);
        }
        if let Some(cursors) = maps::cursors() {
            cursors.index_error = error.into();
        }
        return Err(Reason::Kernel);
    }
    kernel::add(&mut tally.opened[flow.protocol.index()], 1);
    if let Some(cursors) = maps::cursors() {
        kernel::add(&mut cursors.live, 1);
    }
    if flow.is_balanced != 0 {
        health::attempt(flow, work.now);
    }
    let claimed = kernel::load(&flow.state);
    let state = claimed.in_phase(Phase::OPENING).with(flags);
    kernel::swap(&mut flow.state, claimed, state);
    log::record(flow, state);
    Ok(())
}

/// The timestamp of a SYN, or zero.
#[inline(always)]
fn first_stamp(skb: Skb, work: &mut Work) -> u32 {
    match usual::syn(skb, &work.packet) {
        Some(syn) => u32::from_be(syn.stamps.own),
        None => work
            .options
            .read(skb, &work.packet)
            .map_or(0, |()| work.options.stamp()),
    }
}
