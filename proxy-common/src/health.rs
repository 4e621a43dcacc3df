//! Passive health checks: the programs note which target addresses leave new flows unanswered, and
//! the gateway decides what follows.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Port, Protocol},
    maps::BackendId,
    time::{Span, Tick},
};

/// The entries of `HEALTH`. Two backends that share one can only hide each other's silence.
pub const HEALTH_RECORDS: u32 = 1 << 15;

/// One port of one backend, and a key of `SUSPECTS`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct BackendPort {
    pub backend: BackendId,
    pub port: Port,
    pub protocol: Protocol,
    pub zero: u8,
}

impl BackendPort {
    #[inline(always)]
    pub const fn new(backend: BackendId, port: Port, protocol: Protocol) -> Self {
        Self {
            backend,
            port,
            protocol,
            zero: 0,
        }
    }

    /// Its index in `HEALTH`. The addresses of one Service get different ones.
    #[inline(always)]
    pub const fn record(self) -> u32 {
        let port = ((self.port.0 as u32) << 8 | self.protocol.0 as u32).wrapping_mul(0x9e37_79b1);
        ((port >> 16) + self.backend.0 as u32) % HEALTH_RECORDS
    }
}

/// How a backend has met its latest flows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Health {
    /// The flows that have opened since the last answer, and when the first of them did.
    pub unanswered: u32,
    pub since: Tick,
    /// Zero for never.
    pub last_answer: Tick,
}

impl Health {
    /// Notes a new flow, and says whether those before it have waited suspiciously long. A probe
    /// confirms that for TCP. UDP has none, and so needs more evidence.
    #[inline(always)]
    pub fn attempt(&mut self, protocol: Protocol, now: Tick) -> bool {
        const TCP: (u32, Span) = (1, Span::of(Duration::from_millis(500)));
        const UDP: (u32, Span) = (3, Span::of(Duration::from_secs(2)));
        let earlier = self.unanswered;
        self.unanswered = earlier.saturating_add(1);
        if earlier == 0 {
            self.since = now;
        }
        let (flows, patience) = if protocol == Protocol::TCP { TCP } else { UDP };
        earlier >= flows && now.since(self.since) > patience
    }
}
