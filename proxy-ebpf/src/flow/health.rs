//! Notes which backends answer, and which clients complete their handshakes.

use proxy_common::{address::Address, flow::Flow, health::Answers, time::Tick};

use crate::maps;

/// For a flow that has just opened.
#[inline(never)]
pub fn attempt(flow: &Flow, now: Tick) {
    let backend = flow.backend();
    if maps::answers(backend.record()).is_some_and(|record| record.attempt(flow.protocol, now))
        && maps::SUSPECTS.get_ptr(backend).is_none()
    {
        let _ = maps::SUSPECTS.insert(backend, 1, 0);
    }
}

/// For a flow whose target has just answered.
#[inline(never)]
pub fn answered(flow: &Flow, now: Tick) {
    if let Some(record) = maps::answers(flow.backend().record()) {
        *record = Answers {
            last_answer: now,
            ..Answers::default()
        };
    }
}

/// The client's place in `PROVEN`, and what stands there once it has completed a handshake.
#[inline(always)]
fn proof(client: &Address) -> Option<(&'static mut u32, u32)> {
    let digest = client.digest();
    let hash = (digest ^ digest >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let place = maps::proven((hash >> 48) as u32 % maps::PROVEN_CLIENTS)?;
    Some((place, (hash >> 16) as u32 | 1))
}

#[inline(always)]
pub fn prove(client: &Address) {
    if let Some((place, tag)) = proof(client).filter(|(place, tag)| **place != *tag) {
        *place = tag;
    }
}

#[inline(always)]
pub fn is_proven(client: &Address) -> bool {
    proof(client).is_some_and(|(place, tag)| *place == tag)
}
