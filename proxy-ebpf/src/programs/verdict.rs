//! The one place where a reason becomes a verdict: pass to the stack, drop, or reject.

use aya_ebpf::bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC};
use proxy_common::{
    floating::Lease,
    flow::Direction,
    maps::Settings,
    reason::{Reason, Step},
};

use super::scratch::Scratch;
use crate::{
    host,
    kernel::{self, Skb},
    maps,
    packet::{Packet, icmp::Kind, parse, reject::reject},
    send::{self, echo, mtu},
    table::{lease, log},
};

#[inline(always)]
pub fn of(skb: Skb, settings: &Settings, scratch: &mut Scratch, step: Step, is_icmp: bool) -> i32 {
    let Err(reason) = step else {
        return sent(skb, settings, step);
    };
    // As an argument, it would have the verifier check all that follows once for each reason.
    scratch.reason = reason;
    stopped(skb, settings, scratch, is_icmp)
}

#[inline(never)]
fn stopped(skb: Skb, settings: &Settings, scratch: &mut Scratch, is_icmp: bool) -> i32 {
    let reason = kernel::load(&scratch.reason);
    let Scratch {
        packet, next, icmp, ..
    } = scratch;
    let is_unwrapped = packet.is(Packet::UNWRAPPED);
    if packet.shape & Packet::FRAGMENT == Packet::MORE && !is_icmp && !is_unwrapped {
        (scratch.fragments).disown(skb, packet, reason == Reason::NotOurs);
    }
    if is_unwrapped && matches!(reason, Reason::NotAllowed | Reason::Forbidden) {
        log::refuse(
            &packet.tuple,
            &packet.peer,
            scratch.service,
            reason,
            packet.now,
        );
    }
    let floating = maps::floating(&packet.tuple.destination);
    let answer = match reason {
        Reason::NotOurs if is_unwrapped => return TC_ACT_SHOT,
        Reason::NotOurs if floating.is_some() => {
            return match is_icmp {
                true => sent(skb, settings, answer_icmp(skb, scratch)),
                false => TC_ACT_SHOT,
            };
        }
        Reason::NotOurs => return TC_ACT_UNSPEC,
        Reason::Held | Reason::Closed | Reason::Primer => return TC_ACT_SHOT,
        // A route may come back, and the connection with it.
        Reason::NoRoute | Reason::IpsecPolicy if !packet.may_open() => None,
        // The next owner may have one.
        Reason::NoRoute if floating.is_some_and(|link| link.is_faulty != 0) => None,
        // TCP gets a RST instead.
        Reason::NoFlow
        | Reason::FlowEnded
        | Reason::TableFull
        | Reason::PortsExhausted
        | Reason::NoRoute
        | Reason::IpsecPolicy
        | Reason::NotAllowed
        | Reason::MaxConnections
        | Reason::Forbidden
        | Reason::Exiting => Some(Kind::PORT_UNREACHABLE),
        Reason::TtlExceeded => Some(Kind::TIME_EXCEEDED),
        Reason::TooBig => Some(Kind::TOO_BIG),
        Reason::Fragment
        | Reason::Malformed
        | Reason::Contention
        | Reason::Kernel
        | Reason::Deferred
        | Reason::NotOwner
        | Reason::BadSeal
        | Reason::ClockSkew
        | Reason::NoPolicy
        | Reason::Moving => None,
    };
    if let Some(counters) = maps::counters(scratch.service) {
        let at = kernel::opaque(reason as usize) % Reason::CAPACITY;
        kernel::add(&mut counters.drops[at], 1);
    }
    // No error is ever answered with another.
    let Some(kind) = answer.filter(|_| !is_icmp) else {
        return TC_ACT_SHOT;
    };
    (icmp.kind, icmp.mtu) = (
        kind,
        mtu::for_sender(packet, scratch.rewrite.tuple.family, &next.hop),
    );
    next.find_sender(skb, packet, &scratch.handle);
    if next.hop.interface == 0 || reject(skb, packet, icmp, &mut scratch.header).is_err() {
        return TC_ACT_SHOT;
    }
    sent(
        skb,
        settings,
        send::transmit(skb, packet, packet.tuple.family, next),
    )
}

/// For a frame that is no IP packet to this host's link address. It may ask for a floating address.
#[inline(never)]
pub fn unparsed(skb: Skb, settings: &Settings, scratch: &mut Scratch) -> i32 {
    if !settings.has(Settings::FLOATING) || parse::is_for_another_host(skb) {
        return TC_ACT_UNSPEC;
    }
    match answer_neighbour(skb, scratch) {
        Err(Reason::NotOurs) => TC_ACT_UNSPEC,
        step => sent(skb, settings, step),
    }
}

#[inline(always)]
fn answer_neighbour(skb: Skb, scratch: &mut Scratch) -> Step {
    host::neighbours::answer(skb, scratch.packet.now, &mut scratch.solicitation)?;
    skb.redirect(skb.interface())
}

/// For ICMP to a floating address that concerns no flow: a neighbour's check, or a ping.
#[inline(always)]
fn answer_icmp(skb: Skb, scratch: &mut Scratch) -> Step {
    if answer_neighbour(skb, scratch).is_ok() {
        return Ok(());
    }
    let Scratch { packet, next, .. } = scratch;
    if !lease::grants(Lease::ANSWERS, packet.now) {
        return Err(Reason::NotOwner);
    }
    echo::reply(skb, packet)?;
    scratch.handle.direction = Direction::ORIGINAL;
    next.find_sender(skb, packet, &scratch.handle);
    if next.hop.interface == 0 {
        return Err(Reason::NoRoute);
    }
    send::transmit(skb, packet, packet.tuple.family, next)
}

/// After an attempt to transmit.
#[inline(always)]
pub fn sent(skb: Skb, settings: &Settings, step: Step) -> i32 {
    if step.is_err() {
        return TC_ACT_SHOT;
    }
    host::marks::mark_own(skb, settings);
    TC_ACT_REDIRECT
}
