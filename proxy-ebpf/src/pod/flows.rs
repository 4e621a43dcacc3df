//! The Pod's flows. Forgetting a wrapped connection would send its segments direct, so from its
//! handshake to its end it has an entry that is never evicted.

use core::hint::cold_path;

use aya_ebpf::bindings::BPF_EXIST;
use proxy_common::{
    address::{Port, Protocol},
    capture::{Captured, Endpoint, IDLE},
    flow::{
        Tuple,
        tcp::{ACK, FIN, RST, SYN},
    },
    reason::{Reason, Step},
    time::Tick,
};

use super::maps::{ESTABLISHED, RECENT};
use crate::{kernel::Lookup, packet::Packet};

const BOTH_FINS: u16 = Captured::FIN_SENT | Captured::FIN_RECEIVED;

#[inline(always)]
pub fn find(pod: &Endpoint, key: &Tuple) -> Option<&'static mut Captured> {
    let flow = RECENT.lookup(key).or_else(|| {
        cold_path();
        restore(key)
    });
    flow.filter(|flow| flow.pod == pod.id)
}

/// Likewise, for datagrams, whose flows end in silence.
#[inline(always)]
pub fn find_current(pod: &Endpoint, key: &Tuple, now: Tick) -> Option<&'static mut Captured> {
    find(pod, key).filter(|flow| now.since(flow.last_seen) < IDLE && !flow.has(Captured::REVOKED))
}

#[inline(never)]
fn restore(key: &Tuple) -> Option<&'static mut Captured> {
    let kept = (key.protocol == Protocol::TCP).then(|| ESTABLISHED.lookup(key))??;
    remember(key, kept)
}

#[inline(always)]
pub fn remember(key: &Tuple, flow: &Captured) -> Option<&'static mut Captured> {
    RECENT.insert(key, flow, 0).ok()?;
    RECENT.lookup(key)
}

/// For a tuple on which another connection begins.
#[inline(never)]
pub fn forget(key: &Tuple) {
    let _ = RECENT.remove(key);
    let _ = ESTABLISHED.remove(key);
}

/// Makes `key` that of the packet's datagram, under which later fragments find their first.
#[inline(always)]
pub fn set_datagram_key(key: &mut Tuple, packet: &Packet) {
    *key = packet.tuple;
    key.source_port = Port(packet.id as u16);
    key.destination_port = Port((packet.id >> 16) as u16);
    key.zone |= Captured::DATAGRAM_ZONE;
}

/// Follows a wrapped connection through one segment. `fin` is the flag that a FIN in it sets. It
/// fails if the connection cannot be kept, and must not become established.
#[inline(always)]
pub fn follow(flow: &mut Captured, key: &Tuple, packet: &Packet, fin: u16) -> Step {
    let flags = packet.segment.flags & (SYN | ACK | FIN | RST);
    if !packet.is_tcp() || (flags == ACK && flow.has(Captured::ESTABLISHED)) {
        return Ok(());
    }
    cold_path();
    change_state(flow, key, flags, fin)
}

#[inline(never)]
fn change_state(flow: &mut Captured, key: &Tuple, flags: u8, fin: u16) -> Step {
    flow.state |= fin * u16::from(flags & FIN != 0);
    if flags & RST != 0 || flow.state & BOTH_FINS == BOTH_FINS {
        // Should the Pod not believe the RST, its next segment brings the entry back.
        flow.state &= !Captured::ESTABLISHED;
        let _ = ESTABLISHED.remove(key);
    } else if flow.has(Captured::ESTABLISHED) {
        let _ = ESTABLISHED.insert(key, &*flow, BPF_EXIST.into());
    } else if fin == Captured::FIN_SENT && flags & SYN == 0 {
        flow.state |= Captured::ESTABLISHED;
        if ESTABLISHED.insert(key, &*flow, 0).is_err() {
            flow.state &= !Captured::ESTABLISHED;
            return Err(Reason::TableFull);
        }
    }
    Ok(())
}
