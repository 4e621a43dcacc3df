//! The programs, and the one place where a reason becomes a verdict.

use aya_ebpf::{
    bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use proxy_common::{address::Protocol, reason::Reason, tables::Settings};

use crate::{
    admit, control,
    flow::{self, fragments},
    guests,
    kernel::{self, Skb},
    maps, next_hop,
    packet::{self, Packet, icmp::Complaint, parse, reply, split},
    pause, relay,
    work::{Step, Work},
};

/// For devices with an Ethernet header, and loopback.
#[classifier]
pub fn outfall_eth(ctx: TcContext) -> i32 {
    ingress(Skb::new(&ctx), packet::ETHERNET_LEN)
}

/// For devices with no link header, such as tun and WireGuard.
#[classifier]
pub fn outfall_ip(ctx: TcContext) -> i32 {
    ingress(Skb::new(&ctx), 0)
}

/// At the egress of a device with an Ethernet header, on the host's network only.
#[classifier]
pub fn outfall_out_eth(ctx: TcContext) -> i32 {
    egress(Skb::new(&ctx), packet::ETHERNET_LEN)
}

/// Likewise, for a device with no link header.
#[classifier]
pub fn outfall_out_ip(ctx: TcContext) -> i32 {
    egress(Skb::new(&ctx), 0)
}

/// Never attached: the gateway runs it by hand.
#[classifier]
pub fn outfall_control(ctx: TcContext) -> i32 {
    control::serve(Skb::new(&ctx)).cast_signed()
}

#[inline(always)]
fn ingress(skb: Skb, link_len: u32) -> i32 {
    let (Some(work), Some(settings)) = (maps::work(), maps::settings()) else {
        return TC_ACT_UNSPEC;
    };
    work.packet.l3 = link_len;
    if settings.flags & Settings::DORMANT != 0 {
        if settings.flags & Settings::HOLDING != 0 {
            pause::hold_reset(skb, work);
        }
        return TC_ACT_UNSPEC;
    }
    let mark = skb.mark();
    if mark == split::CLONE {
        return sent(skb, settings, split::resume(skb, work));
    }
    if guests::arrive::is_settled(skb) {
        return TC_ACT_UNSPEC;
    }
    work.now = work.recent.now();
    if mark == fragments::REPLAY && fragments::restore(skb, work).is_err() {
        return TC_ACT_SHOT;
    }
    if let Some(step) = express(skb, settings, work, false) {
        return sent(
            skb,
            settings,
            step.inspect_err(|&reason| count_drop(work, reason)),
        );
    }
    if parse::link(skb, &mut work.packet).is_err() || parse::network(skb, &mut work.packet).is_err()
    {
        return TC_ACT_UNSPEC;
    }
    if settings.is_paused(work.now) {
        return pause::verdict(skb, work);
    }
    let is_error = matches!(work.packet.key.protocol, Protocol::ICMP | Protocol::ICMP6);
    let Err(reason) = (if is_error {
        relay::errors::relay(skb, work)
    } else {
        forward(skb, settings, work)
    }) else {
        return sent(skb, settings, Ok(()));
    };
    stop(skb, settings, work, reason, is_error)
}

#[inline(always)]
fn egress(skb: Skb, link_len: u32) -> i32 {
    let (Some(work), Some(settings)) = (maps::work(), maps::settings()) else {
        return TC_ACT_UNSPEC;
    };
    if settings.flags & (Settings::GUESTS | Settings::DORMANT) != Settings::GUESTS {
        return TC_ACT_UNSPEC;
    }
    work.packet.l3 = link_len;
    match guests::depart::depart(skb, work) {
        Ok(()) | Err(Reason::NotOurs) => TC_ACT_UNSPEC,
        Err(_) => TC_ACT_SHOT,
    }
}

#[inline(always)]
fn express(skb: Skb, settings: &Settings, work: &mut Work, admitted: bool) -> Option<Step> {
    let is_open = work.packet.l3 != 0 && settings.flags & Settings::PAUSED == 0;
    is_open.then(|| relay::express::relay(skb, settings, work, admitted))?
}

#[inline(always)]
fn forward(skb: Skb, settings: &Settings, work: &mut Work) -> Step {
    work.has_flow = 0;
    parse::transport(skb, &mut work.packet)?;
    let foreseen = admit::foresee(settings, work);
    if work.packet.is(Packet::LATER) {
        fragments::recall(skb, work)?;
    } else if !flow::find(work) {
        if guests::are_expected() && guests::arrive::packet(skb, work) {
            return Err(Reason::NotOurs);
        }
        admit::admit(skb, work, foreseen)?;
        let handle = work.handle;
        if let Some(step) = express(skb, settings, work, true) {
            return step;
        }
        // It may have left the generation of a flow that has taken the slot since.
        work.handle = handle;
    }
    work.has_flow = 1;
    relay::relay(skb, work)
}

#[inline(always)]
fn stop(skb: Skb, settings: &Settings, work: &mut Work, reason: Reason, is_error: bool) -> i32 {
    if work.packet.shape & Packet::FRAGMENT == Packet::MORE && !is_error {
        fragments::disown(skb, work, reason == Reason::NotOurs);
    }
    let complaint = match reason {
        Reason::NotOurs => return TC_ACT_UNSPEC,
        Reason::Held => return TC_ACT_SHOT,
        // A route may come back, and the connection with it.
        Reason::NoRoute | Reason::IpsecPolicy if !work.packet.may_open() => None,
        Reason::NoFlow
        | Reason::FlowEnded
        | Reason::TableFull
        | Reason::PortsExhausted
        | Reason::NoRoute
        | Reason::IpsecPolicy
        | Reason::NotAllowed
        | Reason::MaxConnections
        | Reason::Exiting => Some(Complaint::REFUSAL),
        Reason::TtlExceeded => Some(Complaint::TIME_EXCEEDED),
        Reason::TooBig => Some(Complaint::TOO_BIG),
        Reason::Fragment
        | Reason::Malformed
        | Reason::Contention
        | Reason::Kernel
        | Reason::Deferred => None,
    };
    count_drop(work, reason);
    // No error is ever answered with another.
    let Some(complaint) = complaint.filter(|_| !is_error) else {
        return TC_ACT_SHOT;
    };
    work.message.complaint = complaint;
    next_hop::to_sender(skb, settings, work);
    sent(skb, settings, reply::answer(skb, work))
}

#[inline(always)]
fn count_drop(work: &Work, reason: Reason) {
    if let Some(tally) = maps::tally(work.service) {
        kernel::add(
            &mut tally.drops[kernel::opaque(reason as usize) % Reason::ROOM],
            1,
        );
    }
}

#[inline(always)]
fn sent(skb: Skb, settings: &Settings, step: Step) -> i32 {
    if step.is_ok() {
        guests::mark_own(skb, settings);
        TC_ACT_REDIRECT
    } else {
        TC_ACT_SHOT
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that could panic does not load.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
