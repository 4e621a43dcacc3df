//! A packet leaves the Pod. Only a flow that the Pod opens is captured, so a TCP segment that is no
//! SYN and has no flow belongs to an inbound connection or an older one, and goes direct.

use core::{hint::cold_path, mem};

use aya_ebpf::{
    bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use proxy_common::{
    address::{Macs, Port, Protocol},
    capture::{Captured, DNS_PORT, Decision, Endpoint, FIRST_OUTER_PORT, Gateway, OUTER_PORTS},
    flow::tcp::SYN,
    reason::{Reason, Step},
    tunnel::{self, Header, Stamp, seal},
};

use super::{
    decide::decide,
    flows,
    maps::{self, GATEWAYS, NODE, RECENT, Scratch},
    primer,
};
use crate::{
    kernel::{self, Skb},
    packet::{
        Packet,
        headers::{ETHERTYPE_V4, ETHERTYPE_V6},
        icmp::Kind,
        parse,
        reject::reject,
    },
};

/// The ICMPv6 types of multicast listeners and neighbour discovery.
const LINK_MESSAGES: core::ops::RangeInclusive<u8> = 130..=143;

#[classifier]
pub fn outfall_pod_out(ctx: TcContext) -> i32 {
    let skb = Skb::new(&ctx);
    let Some((pod, scratch)) = maps::begin(skb) else {
        return TC_ACT_UNSPEC;
    };
    if scratch.is_priming {
        return TC_ACT_UNSPEC;
    }
    match send(skb, pod, scratch) {
        Ok(()) => TC_ACT_UNSPEC,
        Err(Reason::NotAllowed) => bounce(skb, pod, scratch, Kind::PORT_UNREACHABLE),
        Err(Reason::TooBig) => bounce(skb, pod, scratch, Kind::TOO_BIG),
        Err(_) => TC_ACT_SHOT,
    }
}

/// `Ok` lets the packet go, wrapped or as it is.
#[inline(always)]
fn send(skb: Skb, pod: &Endpoint, scratch: &mut Scratch) -> Step {
    let packet = &mut scratch.packet;
    if !matches!(skb.ethertype() as u16, ETHERTYPE_V4 | ETHERTYPE_V6) {
        return Ok(());
    }
    parse::network(skb, packet)?;
    packet.tuple.zone = maps::index(skb);
    if packet.is(Packet::FRAGMENT) {
        cold_path();
        flows::set_datagram_key(&mut scratch.key, packet);
        if packet.is(Packet::LATER) {
            // With no entry, its first fragment has not been sent.
            let flow =
                flows::find_current(pod, &scratch.key, packet.now).ok_or(Reason::Fragment)?;
            return wrap_later_fragment(skb, scratch, flow);
        }
        let _ = RECENT.remove(&scratch.key);
    }
    let flow = match packet.tuple.protocol {
        Protocol::TCP | Protocol::UDP => flow_of(skb, pod, scratch)?,
        _ => flow_of_other(skb, pod, scratch)?,
    };
    let flow = flow.filter(|flow| flow.has(Captured::WRAPPED));
    let is_wrapped = flow.is_some();
    let needs_primer = match flow {
        Some(flow) => prepare(skb, pod, scratch, flow)?,
        None => false,
    };
    if scratch.packet.is(Packet::MORE) {
        cold_path();
        remember_datagram(pod, scratch, is_wrapped)?;
    }
    if is_wrapped {
        scratch.wrapper.put_on(skb, &scratch.packet)?;
    }
    if needs_primer {
        cold_path();
        primer::send(skb, scratch)?;
    }
    Ok(())
}

type Found = Result<Option<&'static mut Captured>, Reason>;

/// For TCP, UDP and ping.
#[inline(always)]
fn flow_of(skb: Skb, pod: &Endpoint, scratch: &mut Scratch) -> Found {
    let packet = &mut scratch.packet;
    parse::transport(skb, packet)?;
    if !packet.is_tcp() {
        if let Some(flow) = flows::find_current(pod, &packet.tuple, packet.now) {
            flow.last_seen = packet.now;
            return Ok(Some(flow));
        }
    } else if !packet.segment.has(SYN) {
        return Ok(flows::find(pod, &packet.tuple));
    }
    open(pod, scratch)?;
    Ok(flows::find(pod, &scratch.packet.tuple))
}

/// No other protocol is carried, so towards a captured destination it is refused.
#[inline(always)]
fn flow_of_other(skb: Skb, pod: &Endpoint, scratch: &mut Scratch) -> Found {
    let packet = &mut scratch.packet;
    if parse::echo(skb, packet).is_ok() {
        return match packet.is_echo_request() {
            true => flow_of(skb, pod, scratch),
            false => Ok(None),
        };
    }
    check_other(skb, pod, scratch).map(|()| None)
}

#[inline(never)]
fn check_other(skb: Skb, pod: &Endpoint, scratch: &mut Scratch) -> Step {
    let packet = &mut scratch.packet;
    let is_link_message = |kind: &mut u8| LINK_MESSAGES.contains(kind);
    if packet.tuple.protocol == Protocol::ICMP6
        && skb.pulled(packet.l4).is_some_and(is_link_message)
    {
        return Ok(());
    }
    decide(
        pod,
        &packet.tuple,
        &mut scratch.destination,
        &mut scratch.decision,
    );
    let is_direct = scratch.decision.action == Decision::DIRECT;
    if !packet.is_icmp() {
        packet.data = packet.l4;
        return is_direct.then_some(()).ok_or(Reason::NotAllowed);
    }
    // An error goes direct if what it quotes has come direct. This gives `packet` that flow's key.
    let may_go = match scratch.icmp.read(skb, packet) {
        Ok(()) => !flows::find(pod, &packet.tuple).is_some_and(|flow| flow.has(Captured::WRAPPED)),
        Err(_) => is_direct,
    };
    may_go.then_some(()).ok_or(Reason::NoFlow)
}

/// Decides on a flow's first packet, and remembers what must be.
#[inline(never)]
fn open(pod: &Endpoint, scratch: &mut Scratch) -> Step {
    let Scratch {
        packet,
        decision,
        new,
        ..
    } = scratch;
    let tuple = &packet.tuple;
    flows::forget(tuple);
    if !packet.may_open() {
        return Ok(());
    }
    decide(pod, tuple, &mut scratch.destination, decision);
    (new.pod, new.last_seen, new.state) = (pod.id, packet.now, 0);
    match decision.action {
        // Lookups are many and short, and would crowd the other flows out.
        Decision::DIRECT if packet.is_tcp() || tuple.destination_port == DNS_PORT => return Ok(()),
        Decision::DIRECT => {}
        Decision::WRAP if tuple.source == pod.addresses[tuple.family.index()] => {
            (new.state, new.gateway, new.sealed) =
                (Captured::WRAPPED, decision.gateway, Stamp::default());
            new.header = Header::new(tuple.family, pod.id, decision.rule, pod.mtu);
            let spread = (tuple.source_port.get() >> 1) ^ tuple.destination_port.get();
            new.outer_port = Port::new(FIRST_OUTER_PORT + spread % OUTER_PORTS);
        }
        Decision::REFUSE => return Err(Reason::NotAllowed),
        _ => return Err(Reason::Deferred),
    }
    flows::remember(tuple, new).map(drop).ok_or(Reason::Kernel)
}

/// Sees whether a wrapped flow's packet can go, makes its wrapper, and says if it needs a primer.
#[inline(always)]
fn prepare(
    skb: Skb,
    pod: &Endpoint,
    scratch: &mut Scratch,
    flow: &mut Captured,
) -> Result<bool, Reason> {
    let Scratch {
        packet, wrapper, ..
    } = scratch;
    let (tuple, family) = (&packet.tuple, packet.tuple.family);
    let gateway = GATEWAYS.get(flow.gateway.0.into()).ok_or(Reason::Kernel)?;
    let address = &gateway.addresses[family.index()];
    if flow.has(Captured::REVOKED) || address.is_unspecified() {
        return Err(Reason::NotAllowed);
    }
    let len = packet.l4 - packet.l3 + packet.segment_len(skb.segment_size());
    if len + tunnel::overhead(family) > pod.mtu.into() {
        return Err(Reason::TooBig);
    }
    flows::follow(flow, tuple, packet, Captured::FIN_SENT)?;
    wrapper.address(
        family,
        (&tuple.source, flow.outer_port),
        (address, tunnel::PORT),
    );

    let offset = NODE.get(0).ok_or(Reason::Kernel)?.clock_offset;
    let now = Stamp::from_nanos(kernel::nanos().wrapping_add(offset));
    // Another CPU may be sealing it anew, and clears the stamp meanwhile.
    let before = kernel::load(&flow.sealed);
    kernel::barrier();
    *wrapper.header() = flow.header;
    kernel::barrier();
    let mut needs_primer = false;
    if before != now || kernel::load(&flow.sealed) != now {
        cold_path();
        needs_primer = primer::is_due(flow, packet);
        match needs_primer {
            // The flow does not keep this seal, so that its next packet asks too.
            true => seal::apply(wrapper.header(), tuple, &gateway.key, now),
            false => reseal(flow, wrapper.header(), packet, gateway, now),
        }
    }
    if packet.is(Packet::MORE) {
        scratch.new = *flow;
        scratch.new.header = *wrapper.header();
    }
    Ok(needs_primer)
}

#[inline(never)]
fn reseal(
    flow: &mut Captured,
    header: &mut Header,
    packet: &Packet,
    gateway: &Gateway,
    now: Stamp,
) {
    let is_first = flow.sealed == Stamp::default();
    seal::apply(header, &packet.tuple, &gateway.key, now);
    flow.sealed = Stamp::default();
    kernel::barrier();
    flow.header = *header;
    kernel::barrier();
    flow.sealed = now;
    // After a flush of the node's conntrack, a packet with no primer can lose the race for a new
    // entry. The proxy follows the flow's second packet to the lasting port only with a later seal.
    if is_first {
        seal::apply(header, &packet.tuple, &gateway.key, now.previous());
    }
}

/// For a first fragment that is about to leave. If it is wrapped, `new` has a copy of its flow.
#[inline(never)]
fn remember_datagram(pod: &Endpoint, scratch: &mut Scratch, is_wrapped: bool) -> Step {
    let new = &mut scratch.new;
    (new.pod, new.last_seen) = (pod.id, scratch.packet.now);
    new.state = Captured::WRAPPED * u16::from(is_wrapped);
    flows::remember(&scratch.key, new)
        .map(drop)
        .ok_or(Reason::Kernel)
}

/// It goes as its first did, under the same seal.
#[inline(never)]
fn wrap_later_fragment(skb: Skb, scratch: &mut Scratch, first: &Captured) -> Step {
    if !first.has(Captured::WRAPPED) {
        return Ok(());
    }
    let (tuple, wrapper) = (&scratch.packet.tuple, &mut scratch.wrapper);
    let gateway = GATEWAYS.get(first.gateway.0.into()).ok_or(Reason::Kernel)?;
    let to = (&gateway.addresses[tuple.family.index()], tunnel::PORT);
    wrapper.address(tuple.family, (&tuple.source, first.outer_port), to);
    *wrapper.header() = first.header;
    wrapper.put_on(skb, &scratch.packet)
}

/// Hands the Pod a RST or an ICMP error, as if its destination had sent it.
#[inline(never)]
fn bounce(skb: Skb, pod: &Endpoint, scratch: &mut Scratch, kind: Kind) -> i32 {
    let Scratch { packet, icmp, .. } = scratch;
    let inner_mtu = u32::from(pod.mtu).saturating_sub(tunnel::overhead(packet.tuple.family));
    (icmp.kind, icmp.mtu) = (kind, inner_mtu);
    let step = reject(skb, packet, icmp, &mut scratch.header).and_then(|()| {
        let macs = skb.header::<Macs>(0).ok_or(Reason::Malformed)?;
        mem::swap(&mut macs.source, &mut macs.destination);
        skb.redirect_to_ingress(skb.interface())
    });
    if step.is_ok() {
        TC_ACT_REDIRECT
    } else {
        TC_ACT_SHOT
    }
}
