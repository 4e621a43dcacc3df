//! The one way that every packet takes: classify, track, translate, send.
//!
//! Any step may stop it with a [`Reason`], which [`super::verdict`] acts on. Until the packet is
//! translated it is as it came, so that it can still go to the stack or be quoted in an error.

use core::hint::cold_path;

use proxy_common::{
    flow::{Direction, Handle, Phase, Slot, State, tcp},
    maps::Settings,
    nat::Rewrite,
    next_hop::Hop,
    reason::{Reason, Step},
};

use super::scratch::Scratch;
use crate::{
    classify, host,
    kernel::Skb,
    maps::{self, FLOWS, Lookup, TRAFFIC},
    packet::{Packet, options},
    send::{self, mtu, next_hop},
    table::{index, slots},
    track::{self, fragments},
    translate,
};

/// For TCP, UDP and ping, with all headers read.
#[inline(always)]
pub fn forward(skb: Skb, settings: &Settings, scratch: &mut Scratch) -> Step {
    let slot = find_flow(skb, settings, scratch)?;
    // Early, so that the steps below run while this load waits for memory.
    let traffic = TRAFFIC
        .lookup(slot.flow.service.0.into())
        .ok_or(Reason::Kernel)?;

    // Decide what the packet becomes and where it goes, and whether it may.
    if scratch.packet.is(Packet::UNWRAPPED) {
        scratch.service = slot.flow.service;
        track::tunnel::follow_peer(&scratch.packet, slot, &scratch.handle)?;
    }
    next_hop::follow_client(skb, slot, &scratch.handle)?;
    let state = plan(slot, settings, scratch)?;
    if slot.flow.is_floating() {
        track::floating::check(&scratch.packet, slot, &scratch.handle)?;
        plan_wrapper(slot, scratch)?;
    }
    if state.phase() == Phase::CLOSED {
        cold_path();
        track::check_late(skb, &scratch.packet, state)?;
    }
    check_route(slot, scratch)?;
    let changes_form = translate::needs_new_header(&scratch.packet, &scratch.rewrite);
    let mut needs_new_header = false;
    if changes_form || !mtu::surely_fits(&scratch.packet, &scratch.next.hop) {
        check_size(skb, scratch)?;
        needs_new_header = changes_form || scratch.will_fragment != 0;
    }

    let Scratch {
        packet,
        handle,
        rewrite,
        next,
        ..
    } = scratch;
    if packet.is_tcp() && tcp::needs_options(&packet.segment, state) {
        cold_path();
        plan_options(skb, packet, slot, handle, rewrite)?;
    }
    track::count(skb, packet, &mut slot.flow, traffic, handle.direction);
    track::update(packet, slot, handle)?;

    if needs_new_header {
        cold_path();
        return send_with_new_header(skb, scratch);
    }
    translate::in_place(skb, packet, rewrite)?;
    send::transmit(skb, packet, packet.tuple.family, next)
}

/// The flow that the packet is part of, or opens.
#[inline(always)]
fn find_flow(
    skb: Skb,
    settings: &Settings,
    scratch: &mut Scratch,
) -> Result<&'static mut Slot, Reason> {
    let Scratch { packet, handle, .. } = scratch;
    if packet.is(Packet::LATER) {
        cold_path();
        find_first_fragment(skb, scratch)?;
    } else if let Some(slot) = track::find(packet, settings, handle, &mut scratch.ports.retry) {
        return Ok(slot);
    } else {
        cold_path();
        open_flow(skb, scratch)?;
    }
    FLOWS.lookup(scratch.handle.slot).ok_or(Reason::Kernel)
}

#[inline(always)]
fn find_first_fragment(skb: Skb, scratch: &mut Scratch) -> Step {
    let Scratch { packet, handle, .. } = scratch;
    (scratch.fragments).find(skb, packet, &mut scratch.sums, handle)?;
    if packet.is(Packet::UNWRAPPED) {
        let slot = FLOWS.lookup(handle.slot).ok_or(Reason::Kernel)?;
        classify::tunnel::check_seal(&packet.wrapper, slot.flow.original())?;
    }
    Ok(())
}

#[inline(never)]
fn open_flow(skb: Skb, scratch: &mut Scratch) -> Step {
    let Scratch { packet, handle, .. } = scratch;
    handle.direction = Direction::ORIGINAL;
    packet.is_floating = (packet.is(Packet::UNWRAPPED)
        || maps::floating(&packet.tuple.destination).is_some())
    .into();
    let frontend = if packet.is_floating != 0 {
        classify::floating::frontend(packet, &mut scratch.service)?
    } else if host::ingress::claim(skb, packet) {
        return Err(Reason::NotOurs);
    } else {
        classify::frontend(skb, packet).ok_or(Reason::NotOurs)?
    };
    scratch.service = frontend.service;
    let backend = classify::backend(packet, frontend)?;
    if packet.is_tcp() {
        options::read(skb, packet)?;
    }
    let slot = track::create(skb, packet, (frontend, backend), &mut scratch.ports, handle)?;
    scratch.next.prime(skb, packet, slot, handle);
    Ok(())
}

/// Copies the rewrite and the next hop out of the flow, and returns its state.
#[inline(always)]
fn plan(slot: &mut Slot, settings: &Settings, scratch: &mut Scratch) -> Result<State, Reason> {
    let handle = &scratch.handle;
    scratch.service = slot.flow.service;
    scratch.rewrite.set_tuple(&slot.flow, handle.direction);
    scratch
        .next
        .find(slot, handle, settings, scratch.packet.now);
    slots::state_of(&slot.flow, handle)
}

/// A packet for the client of a wrapped flow goes into the tunnel.
#[inline(always)]
fn plan_wrapper(slot: &Slot, scratch: &mut Scratch) -> Step {
    if !slot.flow.is_wrapped() || scratch.handle.direction == Direction::ORIGINAL {
        return Ok(());
    }
    scratch.next.wrap(slot, &scratch.handle)
}

/// For a TCP segment that opens or closes, or has its sequence numbers adjusted.
#[inline(never)]
fn plan_options(
    skb: Skb,
    packet: &mut Packet,
    slot: &Slot,
    handle: &Handle,
    rewrite: &mut Rewrite,
) -> Step {
    options::read(skb, packet)?;
    rewrite.set_offsets(&slot.flow, handle.direction);
    if packet.segment.has(tcp::SYN) {
        rewrite.max_mss = mtu::max_mss(slot);
    }
    slots::state_of(&slot.flow, handle).map(drop)
}

#[inline(always)]
fn check_route(slot: &mut Slot, scratch: &Scratch) -> Step {
    let hop = &scratch.next.hop;
    if hop.interface != 0 {
        return Ok(());
    }
    cold_path();
    if hop.kind == Hop::PROTECTED {
        track::end_unsent(slot, scratch.handle.slot, scratch.packet.now);
        Err(Reason::IpsecPolicy)
    } else {
        Err(Reason::NoRoute)
    }
}

/// A new header would hide a bad checksum in the old one, so that is checked here too.
#[inline(never)]
fn check_size(skb: Skb, scratch: &mut Scratch) -> Step {
    let Scratch {
        packet, rewrite, ..
    } = scratch;
    let will_fragment = mtu::check(skb, packet, rewrite.tuple.family, &scratch.next.hop)?;
    scratch.will_fragment = will_fragment.into();
    if will_fragment || translate::needs_new_header(packet, rewrite) {
        scratch.sums.check_header(skb, packet)?;
    }
    Ok(())
}

/// Translates and sends a packet that changes family, has IP options, or is or becomes a fragment.
#[inline(never)]
fn send_with_new_header(skb: Skb, scratch: &mut Scratch) -> Step {
    let Scratch {
        packet,
        rewrite,
        fragments,
        header,
        next,
        ..
    } = scratch;
    let will_fragment = scratch.will_fragment != 0;
    if !packet.is(Packet::LATER) {
        fragments.id = match packet.is(Packet::DIVISIBLE) {
            true => fragments::new_id(&rewrite.tuple.destination),
            false => 0,
        };
        if packet.is(Packet::MORE) {
            fragments.remember(skb, packet, &scratch.handle)?;
        }
        translate::transport(skb, packet, rewrite, will_fragment, &mut scratch.sums)?;
    }
    translate::new_header(skb, packet, rewrite, (fragments.id, will_fragment), header)?;
    if will_fragment {
        return send::fragment::begin(skb, packet, header, next);
    }
    send::transmit(skb, packet, rewrite.tuple.family, next)
}

/// An ICMP error about a packet that the proxy sent is what conntrack calls RELATED. It goes on to
/// whoever sent that packet first.
#[inline(never)]
pub fn icmp_error(skb: Skb, settings: &Settings, scratch: &mut Scratch) -> Step {
    scratch.icmp.read(skb, &mut scratch.packet)?;
    let Some((slot, handle)) = index::find(&scratch.packet.tuple) else {
        host::ingress::claim_icmp_error(skb, &scratch.packet, &scratch.icmp);
        return Err(Reason::NotOurs);
    };
    scratch.handle = handle;
    scratch.rewrite.set_offsets(&slot.flow, handle.direction);
    if !plan(slot, settings, scratch)?.is_live() {
        return Err(
            match host::connections::is_remapped(&scratch.packet.tuple) {
                true => Reason::FlowEnded,
                false => Reason::NotOurs,
            },
        );
    }
    if slot.flow.is_floating() {
        track::floating::check_icmp_error(slot, handle.slot, scratch.packet.now)?;
        plan_wrapper(slot, scratch)?;
    }
    (scratch.icmp).verify(skb, &scratch.packet, &mut scratch.sums)?;
    track::note_icmp_error(&scratch.packet, &scratch.icmp, slot, &scratch.handle);
    check_route(slot, scratch)?;
    let Scratch {
        packet, rewrite, ..
    } = scratch;
    translate::icmp_error(skb, packet, rewrite, &mut scratch.icmp, &mut scratch.header)?;
    send::transmit(skb, packet, rewrite.tuple.family, &mut scratch.next)
}
