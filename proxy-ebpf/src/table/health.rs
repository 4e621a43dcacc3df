//! Notes which backends answer, and which clients complete their handshakes.

use proxy_common::{address::Address, flow::Slot, health::Health, time::Tick};

use crate::maps::{ASSURED, ASSURED_CLIENTS, HEALTH, Lookup, SUSPECTS};

/// For a flow that has just opened.
#[inline(never)]
pub fn attempt(slot: &Slot, now: Tick) {
    let backend = slot.backend_port();
    let is_silent = |health: &mut Health| health.attempt(backend.protocol, now);
    if HEALTH.lookup(backend.record()).is_some_and(is_silent) && SUSPECTS.lookup(&backend).is_none()
    {
        let _ = SUSPECTS.insert(backend, 1, 0);
    }
}

/// For a flow whose target has just answered.
#[inline(never)]
pub fn answered(slot: &Slot, now: Tick) {
    if let Some(health) = HEALTH.lookup(slot.backend_port().record()) {
        *health = Health {
            last_answer: now,
            ..Health::default()
        };
    }
}

/// The client's entry of `ASSURED`, and what stands there once it has completed a handshake.
#[inline(always)]
fn assurance(client: &Address) -> Option<(&'static mut u32, u32)> {
    let digest = client.digest();
    let hash = (digest ^ digest >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let entry = ASSURED.lookup((hash >> 48) as u32 % ASSURED_CLIENTS)?;
    Some((entry, (hash >> 16) as u32 | 1))
}

#[inline(always)]
pub fn assure(client: &Address) {
    if let Some((entry, tag)) = assurance(client).filter(|(entry, tag)| **entry != *tag) {
        *entry = tag;
    }
}

#[inline(always)]
pub fn is_assured(client: &Address) -> bool {
    assurance(client).is_some_and(|(entry, tag)| *entry == tag)
}
