//! The variables of the packet in hand. Only `programs` sees them all, and lends each stage its part.
//!
//! They live in a per-CPU map and not on the stack, which has only 512 bytes. The verifier also
//! tracks no values in a map, so it checks each step once and not once for each way to reach it.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use proxy_common::{flow::Handle, maps::ServiceId, nat::Rewrite, reason::Reason};

use crate::{
    host::{neighbours::Solicitation, remap::Mapping},
    kernel::Clock,
    maps::Lookup,
    packet::{IpBuilder, Packet, checksum::Checksummer, icmp::Message},
    send::next_hop::NextHop,
    track::{fragments::Fragments, snat_port::PortSearch},
};

#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);

/// What every packet needs comes first, in as few cache lines as can be.
#[repr(C)]
pub struct Scratch {
    clock: Clock,
    pub packet: Packet,
    /// The packet's flow and direction.
    pub handle: Handle,
    /// The Service that a drop is counted for.
    pub service: ServiceId,
    pub will_fragment: u8,
    pub rewrite: Rewrite,
    pub next: NextHop,
    /// Why the packet was stopped.
    pub reason: Reason,
    pub ports: PortSearch,
    pub host: Mapping,
    pub header: IpBuilder,
    pub icmp: Message,
    pub sums: Checksummer,
    pub fragments: Fragments,
    pub solicitation: Solicitation,
}

/// For a packet whose link header has this length. TC programs do not nest, so the caller has
/// this CPU's copy alone.
#[inline(always)]
pub fn get(link_len: u32) -> Option<&'static mut Scratch> {
    let scratch = SCRATCH.lookup(0)?;
    (scratch.packet.l3, scratch.packet.now) = (link_len, scratch.clock.now());
    Some(scratch)
}
