//! The maps of the programs that the agent attaches inside Pods. One set serves a whole node.
//!
//! A filter's class id tells a program which entry of `PODS` it runs for. A flow's first packet is
//! looked up in `DESTINATIONS`, and the answer is kept in `RECENT`, which may evict. An established
//! TCP connection that is wrapped also has an entry in `ESTABLISHED`, which does not.

use core::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Address, Family, Port, Protocol},
    time::{Span, Tick},
    tunnel::{Header, Key, PodId, Stamp},
};

/// Raise it whenever a map that outlives the agent is added or removed, or a field of one changes.
pub const LAYOUT_VERSION: u32 = 1;

/// The length of `PODS`, whose first entry is never used.
pub const MAX_PODS: u32 = 4096;
pub const MAX_GATEWAYS: u32 = 256;
pub const MAX_DESTINATIONS: u32 = 1 << 20;
pub const MAX_DNS_SERVERS: u32 = 1024;
pub const MAX_RECENT: u32 = 1 << 16;
pub const MAX_ESTABLISHED: u32 = 1 << 18;
/// The outer source ports of a Pod. Each takes one conntrack entry on a node that masquerades.
pub const OUTER_PORTS: u16 = 16;
/// It lies above Linux's ephemeral ports, which end at 60999.
pub const FIRST_OUTER_PORT: u16 = 61_008;
/// The length of `OUTER_FLOWS`, which ends with the agent. A lost entry only costs primers.
pub const MAX_OUTER_FLOWS: u32 = 8192;
/// The length of the queue `DOWNLOADS`, which ends with the agent. Its entries are ports of the node.
pub const MAX_DOWNLOAD_MARKS: u32 = 1024;
/// A download leaves one mark there for so many bytes. It is a power of two.
pub const DOWNLOAD_MARK: u32 = 4 << 20;
pub const DNS_PORT: Port = Port::new(53);
/// A flow of datagrams that has been silent for this long is looked up again.
pub const IDLE: Span = Span::of(Duration::from_secs(120));

/// The one entry of `NODE`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Node {
    /// [`LAYOUT_VERSION`], which stays first.
    pub version: u64,
    /// The wall clock less the monotonic one, in nanoseconds.
    pub clock_offset: u64,
}

/// An entry of `PODS`. With an `id` of zero, the programs leave every packet alone.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Endpoint {
    pub id: PodId,
    /// The entries of `DESTINATIONS` that it shares with all Pods that the same policies select.
    pub selection: Owner,
    /// Of its interface.
    pub mtu: u16,
    /// Non-zero if what comes from `DNS_SERVERS` is dropped. The agent has seen it by then on a
    /// packet socket, and hands it to the Pod once its addresses are in force. That holds for
    /// port 53, and for all fragments of UDP.
    pub holds_answers: u16,
    /// By family. A packet from any other address is never wrapped, but dropped.
    pub addresses: [Address; 2],
}

/// An index of `GATEWAYS`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct GatewayId(pub u16);

/// A group of proxies.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Gateway {
    /// By family. With zero, flows of that family are refused.
    pub addresses: [Address; 2],
    pub key: Key,
    /// A hash of the group's name, by which the next agent finds the entry again.
    pub name: u64,
}

/// Whose an entry of `DESTINATIONS` is. A Pod goes by the node's, its selection's and its own.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Owner(pub u32);

impl Owner {
    pub const NODE: Self = Self(0);
    /// Selections have the numbers from here on.
    pub const FIRST_SELECTION: u32 = MAX_PODS;

    /// For the addresses that the Pod at this index has looked up.
    #[inline(always)]
    pub const fn pod(index: u16) -> Self {
        Self(index as u32)
    }
}

/// A key of `DESTINATIONS`, after its prefix length. Protocol and port are both zero for "any".
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Destination {
    pub owner: Owner,
    pub port: Port,
    pub protocol: Protocol,
    pub family: Family,
    pub address: Address,
}

impl Destination {
    /// The bits before the address.
    pub const FIXED_BITS: u32 = 64;
}

/// What becomes of a new flow. Each of the Pod's three owners is asked for the flow's port and for
/// any, and of those six longest matches the one with the highest rank holds.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Decision {
    /// Zero counts as no entry, which is how a hole is cut into a wider one.
    pub rank: u64,
    pub action: u16,
    /// These two are for [`Self::WRAP`].
    pub gateway: GatewayId,
    pub rule: crate::tunnel::Rule,
}

impl Decision {
    pub const DIRECT: u16 = 0;
    pub const WRAP: u16 = 1;
    /// The Pod gets a RST or an ICMP error.
    pub const REFUSE: u16 = 2;
    /// The packet is dropped, so that the Pod asks again.
    pub const WAIT: u16 = 3;
}

/// An entry of `RECENT` and of `ESTABLISHED`. Its key is the tuple of the packets that leave the
/// Pod, with the Pod's index for a zone. A ping has its id for a source port, and no other port.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Captured {
    /// An entry of another Pod, which had the same index, counts for nothing.
    pub pod: PodId,
    pub last_seen: Tick,
    /// When `header` was sealed.
    pub sealed: Stamp,
    pub state: u16,
    pub gateway: GatewayId,
    pub outer_port: Port,
    pub header: Header,
}

impl Captured {
    /// Bits of `state`. With none the flow goes direct, and only `pod` and `last_seen` are set.
    pub const WRAPPED: u16 = 1;
    /// It has been put into `ESTABLISHED`.
    pub const ESTABLISHED: u16 = 2;
    pub const FIN_SENT: u16 = 4;
    pub const FIN_RECEIVED: u16 = 8;
    /// The agent has ended it. Its packets are refused until a SYN, or for datagrams at once, it is
    /// looked up again.
    pub const REVOKED: u16 = 16;
    /// A bit of a key's zone. The entry is a copy, for the later fragments of one datagram.
    pub const DATAGRAM_ZONE: u16 = 1 << 15;

    #[inline(always)]
    pub const fn has(&self, flag: u16) -> bool {
        self.state & flag != 0
    }
}

/// A key of `OUTER_FLOWS`: wrapped packets that share one conntrack entry on the Pod's node.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct OuterFlow {
    pub pod: PodId,
    pub gateway: GatewayId,
    pub port: Port,
    /// A [`Family::index`].
    pub family: u32,
}

/// An entry of `OUTER_FLOWS`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct OuterUse {
    last_sent: Tick,
    /// Since the last long silence.
    primers: u32,
}

impl OuterUse {
    /// A node must remember UDP for 20 s or more.
    const MEMORY: Span = Span::of(Duration::from_secs(16));
    /// So many CPUs can race for the entry.
    const PRIMERS: u32 = 8;

    /// Notes a packet. `has_entry` says that the node surely knows the outer flow.
    #[inline(always)]
    pub fn needs_primer(&mut self, now: Tick, has_entry: bool) -> bool {
        if now.since(self.last_sent) >= Self::MEMORY {
            self.primers = 0;
        }
        self.last_sent = now;
        let is_needed = !has_entry && self.primers < Self::PRIMERS;
        self.primers += u32::from(is_needed);
        is_needed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eight_packets_need_a_primer_at_first_and_after_each_long_silence() {
        let mut usage = OuterUse::default();
        let mut primers_at = |seconds, has_entry| {
            let now = Tick::default().after(Span::of(Duration::from_secs(seconds)));
            let primed = (0..100).filter(|_| usage.needs_primer(now, has_entry));
            primed.count()
        };
        assert_eq!(
            [1, 15, 30, 47].map(|at| primers_at(at, false)),
            [8, 0, 0, 8]
        );
        assert_eq!([60, 75].map(|at| primers_at(at, true)), [0, 0]);
        assert_eq!(primers_at(90, false), 0);
    }
}
