//! A packet arrives in the Pod. What comes wrapped is let in only as the reply of a wrapped flow.

use aya_ebpf::{
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use proxy_common::{
    address::{Port, Protocol},
    capture::{Captured, DNS_PORT, DOWNLOAD_MARK, Endpoint, FIRST_OUTER_PORT, OUTER_PORTS},
    reason::{Reason, Step},
    tunnel,
};

use super::{
    flows,
    maps::{self, DNS_SERVERS, DOWNLOADS, GATEWAYS, Scratch},
};
use crate::{
    kernel::{Lookup, Skb},
    packet::{Packet, parse, wrapper},
};

#[classifier]
pub fn outfall_pod_in(ctx: TcContext) -> i32 {
    let skb = Skb::new(&ctx);
    let Some((pod, scratch)) = maps::begin(skb) else {
        return TC_ACT_UNSPEC;
    };
    if parse::network(skb, &mut scratch.packet).is_err() {
        return TC_ACT_UNSPEC;
    }
    let step = match wrapper::outer_ports(skb, &scratch.packet) {
        Some((tunnel::PORT, port)) if is_outer(port) => unwrap(skb, pod, scratch),
        _ => note_direct(skb, pod, scratch),
    };
    if step.is_ok() {
        TC_ACT_UNSPEC
    } else {
        TC_ACT_SHOT
    }
}

#[inline(always)]
fn is_outer(port: Port) -> bool {
    port.get().wrapping_sub(FIRST_OUTER_PORT) < OUTER_PORTS
}

/// A keepalive has no inner packet, and so ends here too.
#[inline(always)]
fn unwrap(skb: Skb, pod: &Endpoint, scratch: &mut Scratch) -> Step {
    let Scratch { packet, key, .. } = scratch;
    wrapper::take_off(skb, packet)?;
    if packet.peer.pod != pod.id {
        return Err(Reason::NoFlow);
    }
    // The stack makes nothing of it without its first.
    if packet.is(Packet::LATER) {
        return Ok(());
    }
    let is_error = packet.is_icmp() && parse::echo(skb, packet).is_err();
    if is_error {
        scratch.icmp.read(skb, packet)?;
    } else {
        parse::transport(skb, packet)?;
    }
    key.set_inverse_of(&packet.tuple);
    key.zone = maps::index(skb);
    let flow = flows::find(pod, key).ok_or(Reason::NoFlow)?;
    let gateway = GATEWAYS.get(flow.gateway.0.into()).ok_or(Reason::Kernel)?;
    if flow.state & (Captured::WRAPPED | Captured::REVOKED) != Captured::WRAPPED
        || gateway.addresses[key.family.index()] != packet.peer.address
    {
        return Err(Reason::NoFlow);
    }
    if is_error {
        return Ok(());
    }
    flow.last_seen = packet.now;
    mark_download(packet);
    flows::follow(flow, key, packet, Captured::FIN_RECEIVED)
}

/// Tells the agent at which port of the node much arrives, so that it can have that merged (GRO).
#[inline(always)]
fn mark_download(packet: &Packet) {
    let (seq, len) = (packet.segment.seq, packet.segment.payload);
    // A higher bit differs if the segment passes a multiple of the mark.
    if packet.is_tcp() && seq ^ seq.wrapping_add(len) >= DOWNLOAD_MARK {
        let _ = DOWNLOADS.push(packet.wrapper.peer_port().get(), 0);
    }
}

/// Holds a DNS answer back, and remembers who has sent a datagram, so that the reply goes direct.
#[inline(never)]
fn note_direct(skb: Skb, pod: &Endpoint, scratch: &mut Scratch) -> Step {
    let Scratch {
        packet, key, new, ..
    } = scratch;
    let is_udp = packet.tuple.protocol == Protocol::UDP;
    let has_ports = !packet.is(Packet::LATER) && parse::transport(skb, packet).is_ok();
    let is_from_dns = has_ports && packet.tuple.source_port == DNS_PORT;
    if pod.holds_answers != 0
        && (is_from_dns || (is_udp && packet.is(Packet::FRAGMENT)))
        && DNS_SERVERS.lookup(&packet.tuple.source).is_some()
    {
        return Err(Reason::Held);
    }
    if !is_udp || !has_ports || is_from_dns {
        return Ok(());
    }
    key.set_inverse_of(&packet.tuple);
    key.zone = maps::index(skb);
    match flows::find_current(pod, key, packet.now) {
        Some(flow) => flow.last_seen = packet.now,
        None => {
            (new.pod, new.last_seen, new.state) = (pod.id, packet.now, 0);
            flows::remember(key, new);
        }
    }
    Ok(())
}
