//! A packet arrives. This sorts out what does not take [the usual way](super::forward).

use core::hint::cold_path;

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use proxy_common::maps::Settings;

use super::{forward, pause, scratch, tunnel, verdict};
use crate::{classify, host, kernel::Skb, maps, packet::parse, send, track::fragments::REPLAY};

#[inline(always)]
pub fn run(skb: Skb, link_len: u32) -> i32 {
    let Some(settings) = maps::settings() else {
        return TC_ACT_UNSPEC;
    };
    let Some(scratch) = scratch::get(link_len) else {
        return TC_ACT_UNSPEC;
    };
    let (packet, header) = (&mut scratch.packet, &mut scratch.header);
    if settings.has(Settings::DORMANT) {
        cold_path();
        if settings.has(Settings::HOLDING) {
            pause::hold_reset(skb, packet);
        }
        return TC_ACT_UNSPEC;
    }

    // Two kinds of clone come round from this program itself.
    let mark = skb.mark();
    if mark == send::fragment::REST {
        cold_path();
        let sent = send::fragment::resume(skb, packet, header, &mut scratch.next);
        return verdict::sent(skb, settings, sent);
    }
    if host::marks::is_restored(skb, settings) {
        return TC_ACT_UNSPEC;
    }
    if mark == REPLAY {
        cold_path();
        if scratch.fragments.restore(skb, packet, header).is_err() {
            return TC_ACT_SHOT;
        }
    }

    if !parse::is_for_this_device(skb) || parse::network(skb, packet).is_err() {
        cold_path();
        return verdict::unparsed(skb, settings, scratch);
    }
    if settings.is_paused(packet.now) {
        cold_path();
        return pause::verdict(skb, packet);
    }
    let has_tunnel = settings.has(Settings::TUNNEL);
    let parsed = if has_tunnel && classify::tunnel::is_wrapped(skb, packet) {
        tunnel::unwrap(skb, scratch)
    } else if packet.is_icmp() && !(has_tunnel && tunnel::is_answer_to_ping(skb, packet)) {
        cold_path();
        let step = forward::icmp_error(skb, settings, scratch);
        return verdict::of(skb, settings, scratch, step, true);
    } else {
        let parsed = parse::transport(skb, packet);
        if parsed.is_ok() && settings.has(Settings::HOST_NETWORK) && host::filter::lets_in(packet) {
            return TC_ACT_UNSPEC;
        }
        parsed
    };
    let step = match parsed {
        Ok(()) => forward::forward(skb, settings, scratch),
        stopped => stopped,
    };
    verdict::of(skb, settings, scratch, step, false)
}
