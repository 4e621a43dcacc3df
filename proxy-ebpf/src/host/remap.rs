//! Finds a host connection its port on the wire: the one that it asks for, else another.

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{
    address::Port,
    flow::{Phase, State, Tuple},
    host::{HostConnection, Remap},
    reason::{Reason, Step},
    time::Tick,
};

use super::{connections, filter};
use crate::{
    kernel::{self, EEXIST, Round, Skb},
    maps::{HOST_CONNS, Lookup, REMAPPED},
    packet::Packet,
    table::{index, lifecycle},
};

const ATTEMPTS: u32 = 64;
/// A connection is remapped to a port in the upper half.
const HIGH: u16 = 1 << 15;

const TAKEN: u32 = 0;
const CLAIMED: u32 = 1;
const MAP_FULL: u32 = 2;

/// The reply tuple of a host connection inside the node, and on the wire.
#[repr(C)]
pub struct Mapping {
    pub inner: Tuple,
    pub wire: Tuple,
    now: Tick,
    /// Of the last attempt to claim `wire`.
    outcome: u32,
    fence: u32,
}

impl Mapping {
    /// For a packet that leaves. True if its connection has been remapped.
    #[inline(always)]
    pub fn recall(&mut self, packet: &Packet) -> bool {
        self.inner.set_inverse_of(&packet.tuple);
        (self.wire, self.now) = (self.inner, packet.now);
        let remap = REMAPPED.lookup(&self.inner);
        remap
            .map(|remap| self.wire.destination_port = remap.port)
            .is_some()
    }

    #[inline(always)]
    pub fn is_recorded(&self) -> bool {
        HOST_CONNS.lookup(&self.wire).is_some_and(|connection| {
            connection.port == self.inner.destination_port
                && !connection.has_expired(self.inner.protocol, self.now)
        })
    }

    /// Tries the port that it was last remapped to, then its own, then others at random.
    #[inline(never)]
    pub fn record(&mut self, skb: Skb) -> Step {
        self.outcome = TAKEN;
        // One that has a listen port would come back to a port that says nothing.
        filter::add_pair(&self.inner);
        kernel::repeat(ATTEMPTS, (skb, &mut *self), attempt);
        let port = self.wire.destination_port;
        match kernel::load(&self.outcome) {
            TAKEN => Err(Reason::PortsExhausted),
            // Unrecorded, it is still better off sent than dropped.
            CLAIMED | MAP_FULL if port == self.inner.destination_port => {
                let _ = REMAPPED.remove(&self.inner);
                Ok(())
            }
            CLAIMED
                if REMAPPED
                    .insert(&self.inner, Remap { port, zero: 0 }, 0)
                    .is_ok() =>
            {
                Ok(())
            }
            _ => {
                let _ = HOST_CONNS.remove(&self.wire);
                Err(Reason::TableFull)
            }
        }
    }

    #[inline(never)]
    fn claim(&mut self) -> u32 {
        if !vacate(&self.wire, self.now) {
            return TAKEN;
        }
        let connection = HostConnection {
            last_seen: self.now,
            port: self.inner.destination_port,
            ..HostConnection::default()
        };
        let inserted = if connections::holds(&self.wire, self.now, false) {
            Err(EEXIST)
        } else {
            HOST_CONNS.insert(&self.wire, connection, BPF_NOEXIST.into())
        };
        match inserted {
            Ok(()) => {}
            // Another CPU may have recorded this very connection.
            Err(EEXIST) if self.is_recorded() => return CLAIMED,
            Err(EEXIST) => return TAKEN,
            Err(_) => return MAP_FULL,
        }
        kernel::fence(&mut self.fence);
        if index::find(&self.wire).is_some() {
            let _ = HOST_CONNS.remove(&self.wire);
            return TAKEN;
        }
        CLAIMED
    }
}

extern "C" fn attempt(round: u32, (skb, mapping): &mut (Skb, &mut Mapping)) -> Round {
    let (own, wire) = (mapping.inner.destination_port, &mut mapping.wire);
    if round == 1 {
        wire.destination_port = own;
    } else if round > 1 {
        wire.destination_port = Port::new(kernel::random() as u16 | HIGH);
    }
    if wire.destination_port != own && kernel::is_own_connection(*skb, wire) {
        return Round::Again;
    }
    mapping.outcome = mapping.claim();
    if kernel::load(&mapping.outcome) == TAKEN {
        Round::Again
    } else {
        Round::Done
    }
}

/// Whether no flow has the tuple, or one that has closed could be moved out.
#[inline(always)]
fn vacate(tuple: &Tuple, now: Tick) -> bool {
    index::find(tuple).is_none_or(|(slot, holder)| {
        kernel::load(&slot.flow.state).phase() == Phase::CLOSED
            && !lifecycle::holds_port(&slot.flow, now)
            && lifecycle::unindex(&mut slot.flow, &holder, State::INDEXED)
    })
}
