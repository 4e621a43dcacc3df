//! A primer is a copy of a wrapped packet that goes just ahead of it, and that the proxy drops.
//!
//! When two CPUs race for a new conntrack entry under a masquerade, the loser's packet leaves the
//! node from a port that is forgotten after a second. Whether its primer has won or lost, a packet
//! finds the entry that lasts.

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{
    capture::{Captured, OuterFlow, OuterUse},
    flow::tcp::SYN,
    reason::Step,
    tunnel::Header,
};

use super::maps::{OUTER_FLOWS, Scratch};
use crate::{
    kernel::{Lookup, Skb},
    packet::Packet,
};

/// For a packet that needs a new seal. That is often enough to note that its outer port is in use.
#[inline(never)]
pub fn is_due(flow: &Captured, packet: &Packet) -> bool {
    let key = OuterFlow {
        pod: flow.pod,
        gateway: flow.gateway,
        port: flow.outer_port,
        family: packet.tuple.family.index() as u32,
    };
    let usage = OUTER_FLOWS.lookup(&key).or_else(|| {
        let _ = OUTER_FLOWS.insert(&key, &OuterUse::default(), BPF_NOEXIST.into());
        OUTER_FLOWS.lookup(&key)
    });
    // The proxy's keepalives keep the entry of an open connection.
    let is_open = packet.is_tcp() && !packet.segment.has(SYN);
    usage.is_some_and(|usage| usage.needs_primer(packet.now, is_open))
}

/// For a packet that has its wrapper on.
#[inline(never)]
pub fn send(skb: Skb, scratch: &mut Scratch) -> Step {
    scratch.wrapper.header().flags |= Header::PRIMER;
    scratch.wrapper.write_datagram(skb, &scratch.packet)?;
    scratch.is_priming = true;
    // The packet is no worse off without it.
    let _ = skb.clone_to_egress();
    scratch.is_priming = false;
    scratch.wrapper.header().flags &= !Header::PRIMER;
    scratch.wrapper.write_datagram(skb, &scratch.packet)
}
