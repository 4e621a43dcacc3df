//! The entry points. `datapath/kernel/object.rs` loads them by these names.

mod control;
mod forward;
mod ingress;
mod pause;
mod scratch;
mod tunnel;
mod verdict;

use aya_ebpf::{
    bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use proxy_common::{maps::Settings, reason::Reason};

use crate::{host, kernel::Skb, maps, packet::headers::ETHERNET_LEN};

/// For devices with an Ethernet header, and loopback.
#[classifier]
pub fn outfall_eth(ctx: TcContext) -> i32 {
    ingress::run(Skb::new(&ctx), ETHERNET_LEN)
}

/// For devices with no link header, such as tun and WireGuard.
#[classifier]
pub fn outfall_ip(ctx: TcContext) -> i32 {
    ingress::run(Skb::new(&ctx), 0)
}

/// At the egress of a device with an Ethernet header, on the host's network only.
#[classifier]
pub fn outfall_out_eth(ctx: TcContext) -> i32 {
    egress(Skb::new(&ctx), ETHERNET_LEN)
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
fn egress(skb: Skb, link_len: u32) -> i32 {
    let (Some(scratch), Some(settings)) = (scratch::get(link_len), maps::settings()) else {
        return TC_ACT_UNSPEC;
    };
    if !settings.has(Settings::HOST_NETWORK) || settings.has(Settings::DORMANT) {
        return TC_ACT_UNSPEC;
    }
    let may_be_local_client =
        link_len != 0 && settings.has(Settings::FLOATING) && !host::marks::is_own(skb);
    let packet = &mut scratch.packet;
    match host::egress::handle(skb, packet, &mut scratch.host, &mut scratch.icmp) {
        Ok(()) | Err(Reason::NotOurs) if may_be_local_client => {
            match host::local_clients::take_back(skb, packet, &mut scratch.solicitation) {
                Ok(()) => TC_ACT_REDIRECT,
                Err(_) => TC_ACT_UNSPEC,
            }
        }
        Ok(()) | Err(Reason::NotOurs) => TC_ACT_UNSPEC,
        Err(_) => TC_ACT_SHOT,
    }
}
