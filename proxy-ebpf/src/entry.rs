//! The programs, and the one place where a reason becomes a verdict.

use aya_ebpf::{
    bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use proxy_common::reason::Reason;

use crate::{
    admit, control, flow,
    kernel::{self, Skb},
    maps,
    packet::{
        self,
        reply::{self, Answer},
    },
    relay,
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

/// Never attached: the gateway runs it by hand.
#[classifier]
pub fn outfall_control(ctx: TcContext) -> i32 {
    control::serve(Skb::new(&ctx)).into()
}

#[inline(always)]
fn ingress(skb: Skb, link_len: u32) -> i32 {
    let Some(work) = maps::work() else {
        return TC_ACT_UNSPEC;
    };
    work.packet.l3 = link_len;
    match forward(skb, work) {
        Ok(()) => TC_ACT_REDIRECT,
        Err(Reason::NotOurs) => TC_ACT_UNSPEC,
        Err(reason) => stop(skb, work, reason),
    }
}

#[inline(always)]
fn forward(skb: Skb, work: &mut Work) -> Step {
    packet::parse(skb, &mut work.packet)?;
    work.now = kernel::now();
    if !flow::find(work) {
        admit::admit(skb, work)?;
    }
    relay::relay(skb, work)
}

#[inline(always)]
fn stop(skb: Skb, work: &mut Work, reason: Reason) -> i32 {
    if let Some(tally) = maps::tally(work.service) {
        kernel::add(&mut tally.drops[kernel::opaque(reason as usize) & 15], 1);
    }
    work.answer = match reason {
        // A route may come back, and the connection with it.
        Reason::NoRoute if !work.packet.may_open() => return TC_ACT_SHOT,
        Reason::NoFlow
        | Reason::FlowEnded
        | Reason::TableFull
        | Reason::PortsExhausted
        | Reason::NoRoute
        | Reason::NotAllowed
        | Reason::MaxConnections
        | Reason::Exiting => Answer::REFUSAL,
        Reason::TtlExceeded => Answer::TIME_EXCEEDED,
        Reason::TooBig => Answer::TOO_BIG,
        Reason::NotOurs
        | Reason::Fragment
        | Reason::Malformed
        | Reason::Contention
        | Reason::Kernel => return TC_ACT_SHOT,
    };
    match reply::answer(skb, work) {
        Ok(()) => TC_ACT_REDIRECT,
        Err(_) => TC_ACT_SHOT,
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
