//! What flows need to know of host connections.

use proxy_common::{flow::Tuple, maps::Settings, time::Tick};

use crate::{
    kernel,
    maps::{self, HOST_CONNS, Lookup, REMAPPED},
};

#[inline(always)]
pub fn is_enabled() -> bool {
    maps::settings().is_some_and(|settings| settings.has(Settings::HOST_NETWORK))
}

/// Whether a host connection has this reply tuple on the wire. With `evict`, one that has closed
/// gives it up.
#[inline(never)]
pub fn holds(reply: &Tuple, now: Tick, evict: bool) -> bool {
    let Some(connection) = HOST_CONNS.lookup(reply) else {
        return false;
    };
    if connection.has_expired(reply.protocol, now) || (evict && connection.is_closed()) {
        let _ = HOST_CONNS.remove(reply);
        return false;
    }
    true
}

/// Whether one has taken the tuple that a flow has just inserted into the index.
#[inline(always)]
pub fn has_raced_for(reply: &Tuple, fence: &mut u32) -> bool {
    kernel::fence(fence);
    HOST_CONNS.lookup(reply).is_some()
}

/// Whether a host connection believes that it has this tuple, and has another on the wire. What
/// comes late for the flow that caused the remapping must not reach it.
#[inline(always)]
pub fn is_remapped(reply: &Tuple) -> bool {
    is_enabled() && REMAPPED.lookup(reply).is_some()
}
