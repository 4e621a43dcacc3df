//! Who may open a connection: `allowFrom`, and nobody once the proxy is exiting.

use core::time::Duration;

use aya_ebpf::maps::lpm_trie;
use proxy_common::{
    address::{Address, Family},
    maps::{AllowKey, Frontend, ServiceId, Settings},
    reason::{Reason, Step},
    time::Span,
};

use crate::{
    kernel,
    maps::{self, ALLOWED, Lookup, PENDING_DENIALS},
    packet::Packet,
};

/// Later than this after its refusal was due, a tuple may be another client's.
const SAME_ATTEMPT: Span = Span::of(Duration::from_secs(60));
/// The longest that a known Pod is ignored. Its address may just have passed to another Pod.
const KNOWN_POD_DELAY: Span = Span::of(Duration::from_secs(3));

#[inline(always)]
pub fn check(packet: &Packet, frontend: &Frontend) -> Step {
    let tuple = &packet.tuple;
    if frontend.restricted != 0 && !is_listed(&tuple.source, tuple.family, frontend.service) {
        return Err(deny(packet, frontend));
    }
    Ok(())
}

/// For a client that is allowed. A drain must know of it, even if the connection is then refused.
#[inline(always)]
pub fn arrive(frontend: &Frontend, is_floating: bool) -> Step {
    let (Some(counters), Some(settings)) = (maps::counters(frontend.service), maps::settings())
    else {
        return Err(Reason::Kernel);
    };
    *match is_floating {
        true => &mut counters.last_floating_arrival,
        false => &mut counters.last_arrival,
    } = kernel::nanos();
    if settings.has(Settings::EXITING) {
        return Err(Reason::Exiting);
    }
    Ok(())
}

#[inline(never)]
pub fn is_listed(address: &Address, family: Family, service: ServiceId) -> bool {
    let client = AllowKey {
        service,
        family,
        zero: 0,
        client: *address,
    };
    let key = lpm_trie::Key::new(AllowKey::FIXED_BITS + 128, client);
    ALLOWED.get(&key).is_some()
}

/// A new Pod can dial before its address is listed. Silence makes it ask again, and a refusal not.
#[inline(never)]
fn deny(packet: &Packet, frontend: &Frontend) -> Reason {
    let mut delay = frontend.refuse_after.0;
    if delay == 0 {
        return Reason::NotAllowed;
    }
    if is_listed(&packet.tuple.source, packet.tuple.family, ServiceId::KNOWN) {
        delay = delay.min(KNOWN_POD_DELAY.0);
    }
    let began = PENDING_DENIALS.lookup(&packet.tuple);
    match began.map(|began| packet.now.since(*began).0) {
        Some(age) if age < delay => {}
        Some(age) if age - delay < SAME_ATTEMPT.0 => return Reason::NotAllowed,
        _ => _ = PENDING_DENIALS.insert(&packet.tuple, &packet.now, 0),
    }
    Reason::Deferred
}
