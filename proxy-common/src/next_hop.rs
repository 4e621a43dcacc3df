//! The next-hop cache: the kernel's routing answers, kept where the programs can read them.
//!
//! A redirect skips the kernel's routing, and `bpf_fib_lookup` works only with `ip_forward`. So the
//! gateway asks the kernel, and writes down a [`Route`] for each target and each client. A route
//! names [`Hop`]s, which many routes share. A flow remembers its hop in each direction, until the
//! gateway raises the cache's generation because some answer has changed.

use core::net::IpAddr;

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Address, Family, Macs},
    flow::Tuple,
};

pub const MAX_HOPS: u32 = 8192;
/// The clients whose routes are cached. The kernel routes each packet to any others.
pub const MAX_CLIENT_ROUTES: u32 = 1 << 16;
/// The pairs of a routed network and a local address in `NETWORKS`. With more, it is left empty.
pub const MAX_NETWORKS: u32 = 4096;
/// The next hops of a multipath route that flows are spread over.
pub const MAX_MULTIPATH: usize = 8;

/// An index of `HOPS`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct HopId(pub u16);

impl HopId {
    /// Its entry is always blank, and so leads nowhere.
    pub const NONE: Self = Self(0);
}

/// How packets leave.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Hop {
    /// Zero if packets cannot leave.
    pub interface: u32,
    pub mtu: u32,
    pub macs: Macs,
    pub kind: u16,
    pub neighbour_family: Family,
    /// In `LINKS`, non-zero if replies go back through the link whatever the routes say.
    pub is_way_back: u8,
    pub neighbour: Address,
}

impl Hop {
    /// Sent as it is with `macs`, which a device without link addresses ignores.
    pub const DIRECT: u16 = 0;
    /// `macs` is a copy of the neighbour table, good while the gateway's lease runs.
    pub const CACHED: u16 = 1;
    /// The kernel finds the neighbour's link address.
    pub const UNRESOLVED: u16 = 2;
    /// The kernel finds the neighbour too.
    pub const BY_ROUTE: u16 = 3;
    /// An IPsec policy covers the packet. Such a hop has no interface.
    pub const PROTECTED: u16 = 4;
}

/// The hops towards one address. One that has more weight is listed more often.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Route {
    /// Zero if there is no route.
    pub count: u16,
    pub hops: [HopId; MAX_MULTIPATH],
}

impl Route {
    /// Gives each hop a share of the flows that is as near to its weight as the list allows.
    pub fn weighted(hops: &[(HopId, u32)]) -> Self {
        let hops = &hops[..hops.len().min(MAX_MULTIPATH)];
        let total: u32 = hops.iter().map(|(_, weight)| weight).sum();
        let (mut route, mut listed) = (Self::default(), [0; MAX_MULTIPATH]);
        let mut least_error = u32::MAX;
        // Each place goes to the hop that is furthest behind, and the truest length is kept.
        for length in 1..=MAX_MULTIPATH as u32 {
            let lag = |at: usize, listed: &[u32]| {
                i64::from(hops[at].1 * length) - i64::from(listed[at] * total)
            };
            let neediest = (0..hops.len()).max_by_key(|&at| (listed[at] == 0, lag(at, &listed)));
            let Some(next) = neediest else { break };
            listed[next] += 1;
            route.hops[length as usize - 1] = hops[next].0;
            let lags = (0..hops.len()).map(|at| lag(at, &listed).unsigned_abs() as u32);
            let error = lags.sum::<u32>() * 840 / length;
            if length as usize >= hops.len() && error < least_error {
                (route.count, least_error) = (length as u16, error);
            }
        }
        route.hops[route.count.into()..].fill(HopId::NONE);
        route
    }

    pub fn hops(&self) -> &[HopId] {
        &self.hops[..MAX_MULTIPATH.min(self.count.into())]
    }

    /// The place in `hops` for a flow whose ports are these two words.
    #[inline(always)]
    pub const fn place(&self, client_port: u16, source_port: u16) -> usize {
        let hash = ((client_port as u32) << 16 | source_port as u32).wrapping_mul(0x9e37_79b1);
        (((hash >> 16) * self.count as u32) >> 16) as usize
    }
}

/// A key of `CLIENT_ROUTES`, and a request in `ROUTE_MISSES`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct RouteKey {
    pub peer: Address,
    pub local: Address,
    /// Where the peer's packets arrive.
    pub interface: u32,
}

impl RouteKey {
    /// The way back to the sender of a packet that arrived by `interface`.
    #[inline(always)]
    pub const fn back_to(tuple: &Tuple, interface: u32) -> Self {
        Self {
            peer: tuple.source,
            local: tuple.destination,
            interface,
        }
    }
}

/// A key of `NETWORKS`, after its prefix length.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct NetworkKey {
    pub local: Address,
    pub peer: Address,
}

impl NetworkKey {
    pub const BITS: u32 = 256;

    /// The key of a network, with its prefix length.
    pub fn of(local: IpAddr, network: IpAddr, prefix: u8) -> (u32, Self) {
        let host_bits = if network.is_ipv4() { 32 } else { 128 } - u32::from(prefix);
        let (local, peer) = (local.into(), network.into());
        (Self::BITS - host_bits, Self { local, peer })
    }
}

/// A flow's hop in one direction, and the generation of the cache that it came from.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct CachedHop(pub u32);

impl CachedHop {
    /// No cache has the generation zero, so such a hop is looked up again before it is used.
    #[inline(always)]
    pub const fn new(hop: HopId, generation: u32) -> Self {
        Self(generation << 16 | hop.0 as u32)
    }

    #[inline(always)]
    pub const fn id(self) -> HopId {
        HopId(self.0 as u16)
    }

    #[inline(always)]
    pub const fn is_of(self, generation: u32) -> bool {
        self.0 >> 16 == generation
    }

    /// From 1 to 65,535, and round again.
    pub const fn generation_after(generation: u32) -> u32 {
        generation % 0xffff + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(weights: &[u32]) -> Vec<usize> {
        let hops: Vec<_> = (1..).map(HopId).zip(weights.iter().copied()).collect();
        let route = Route::weighted(&hops);
        let listed = |id| route.hops().iter().filter(|hop| **hop == id).count();
        hops.iter().map(|(id, _)| listed(*id)).collect()
    }

    #[test]
    fn hops_are_listed_by_their_weights() {
        assert_eq!(shares(&[5]), [1]);
        assert_eq!(shares(&[1, 1, 1]), [1, 1, 1]);
        assert_eq!(shares(&[30, 10]), [3, 1]);
        assert_eq!(shares(&[256, 1]), [7, 1]);
        assert_eq!(Route::weighted(&[]), Route::default());
    }

    #[test]
    fn flows_spread_evenly_over_the_places() {
        let route = Route::weighted(&[(HopId(1), 1), (HopId(2), 1), (HopId(3), 1)]);
        let mut flows = [0; 3];
        for port in 0..3000_u16 {
            flows[route.place(port.to_be(), 7)] += 1;
        }
        assert!(flows.iter().all(|count| (900..1100).contains(count)));
    }
}
