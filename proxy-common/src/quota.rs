//! How the table and the SNAT ports are shared when they run short.
//!
//! One rule serves throughout, the dynamic threshold of switch buffers (Choudhury and Hahne): a
//! user may hold up to [`ALPHA`] times what is still free. A flood thus stops at seven eighths,
//! two floods at fourteen fifteenths, and whoever holds little always finds room.

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Address, Port, Protocol},
    flow::Tuple,
    time::Tick,
};

const ALPHA: u32 = 7;
/// So few handshakes are no flood, however small the table is.
const LEAST_BACKLOG: u32 = 32;

/// How many more slots a Service may take that holds `held`.
#[inline(always)]
pub const fn slots_left(free: u32, held: u32, is_shared: bool) -> u32 {
    if is_shared {
        (ALPHA * free).saturating_sub(held).div_ceil(ALPHA + 1)
    } else {
        free
    }
}

/// Whether what is `left` is kept for the clients that are known to complete their handshakes.
#[inline(always)]
pub const fn is_backlog_full(handshakes: u32, left: u32) -> bool {
    handshakes >= LEAST_BACKLOG && handshakes / ALPHA >= left
}

/// The list of SNAT ports, cut into at most [`PortBitmap::GROUPS`] groups of equal size.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PortQuota {
    pub group_size: u32,
    /// The ports at the head of the list that are taken in turn.
    pub in_turn: u32,
    /// The groups that may be searched when none of the next in turn is free.
    pub groups: u32,
}

impl PortQuota {
    /// For a Service that holds `held` of the `ports` towards one target. If it shares the target,
    /// the last eighth is a reserve, of which it may use less the more it holds.
    #[inline(always)]
    pub const fn new(ports: u32, held: u32, is_shared: bool) -> Self {
        let group_size = ports.saturating_sub(1) / PortBitmap::GROUPS + 1;
        let all = ports.div_ceil(group_size);
        let reserve = if is_shared { all / (ALPHA + 1) } else { 0 };
        let barred = held / (ALPHA * group_size);
        Self {
            group_size,
            in_turn: if reserve == 0 {
                ports
            } else {
                (all - reserve) * group_size
            },
            groups: all - if barred < reserve { barred } else { reserve },
        }
    }
}

/// The SNAT ports between two addresses, for one target port and protocol. It is a digest, since
/// it only names hints and figures.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct PortPool(u64);

impl PortPool {
    #[inline(always)]
    pub const fn new(source: &Address, target: &Address, port: Port, protocol: Protocol) -> Self {
        const ODD: u64 = 0xd6e8_feb8_6659_fd93;
        let addresses = source.digest().wrapping_mul(ODD).rotate_left(32) ^ target.digest();
        Self(addresses.wrapping_mul(ODD) ^ ((port.0 as u64) << 8 | protocol.0 as u64))
    }

    /// The pool that the port of a flow with this reply tuple comes from.
    #[inline(always)]
    pub const fn of(reply: &Tuple) -> Self {
        Self::new(
            &reply.destination,
            &reply.source,
            reply.source_port,
            reply.protocol,
        )
    }
}

/// What is known of a pool that has run short, so that no packet searches all of it again.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PortBitmap {
    /// A bit for each group that was found taken. A flow that closes clears its group's.
    pub full: [u64; PortBitmap::WORDS],
    /// When some bits were last cleared anyway, since ports also come free by age.
    pub reviewed: Tick,
    /// The word where the next review begins.
    pub next_review: u32,
}

impl PortBitmap {
    pub const WORDS: usize = 64;
    pub const GROUPS: u32 = 64 * Self::WORDS as u32;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each of several Services holds once they have flooded a table in turn.
    fn flooded(capacity: u32, services: usize) -> Vec<u32> {
        let mut held = vec![0; services];
        for turn in 0..capacity as usize * services {
            let free = capacity - held.iter().sum::<u32>();
            held[turn % services] += slots_left(free, held[turn % services], true).min(1);
        }
        held
    }

    #[test]
    fn floods_leave_room_for_a_service_that_holds_little() {
        assert_eq!(flooded(1024, 1), [896]);
        for services in 1..=8 {
            let free = 1024 - flooded(1024, services).iter().sum::<u32>();
            assert!(slots_left(free, 50, true) > 0, "{services} floods");
        }
        assert_eq!(slots_left(1, 1023, false), 1);
    }

    #[test]
    fn every_count_of_ports_is_covered_by_its_groups() {
        for ports in 1..=65_535 {
            let alone = PortQuota::new(ports, ports, false);
            assert!(alone.groups <= PortBitmap::GROUPS && alone.groups * alone.group_size >= ports);
            assert_eq!(alone.in_turn, ports);
            assert_eq!(PortQuota::new(ports, 0, true).groups, alone.groups);
            let flood = PortQuota::new(ports, ports, true);
            assert!(flood.in_turn <= ports && flood.in_turn >= ports / 8 * 7);
            assert!(ports < 8 || flood.groups * flood.group_size == flood.in_turn);
        }
    }
}
