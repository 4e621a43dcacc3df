//! The maps, which all Pods of a node share.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    macros::map,
    maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, Queue, lpm_trie},
};
use proxy_common::{
    address::Address,
    capture::{
        Captured, Decision, Destination, Endpoint, Gateway, MAX_DESTINATIONS, MAX_DNS_SERVERS,
        MAX_DOWNLOAD_MARKS, MAX_ESTABLISHED, MAX_GATEWAYS, MAX_OUTER_FLOWS, MAX_PODS, MAX_RECENT,
        Node, OuterFlow, OuterUse,
    },
    flow::Tuple,
};

use crate::{
    kernel::{Clock, Lookup, Skb},
    packet::{IpBuilder, Packet, headers::ETHERNET_LEN, icmp::Message, wrapper::Wrapper},
};

const ON_DEMAND: u32 = BPF_F_NO_PREALLOC;

#[map]
pub static NODE: Array<Node> = Array::with_max_entries(1, 0);
#[map]
static PODS: Array<Endpoint> = Array::with_max_entries(MAX_PODS, 0);
#[map]
pub static GATEWAYS: Array<Gateway> = Array::with_max_entries(MAX_GATEWAYS, 0);
#[map]
pub static DESTINATIONS: LpmTrie<Destination, Decision> =
    LpmTrie::with_max_entries(MAX_DESTINATIONS, ON_DEMAND);
#[map]
pub static DNS_SERVERS: HashMap<Address, u8> =
    HashMap::with_max_entries(MAX_DNS_SERVERS, ON_DEMAND);
#[map]
pub static RECENT: LruHashMap<Tuple, Captured> = LruHashMap::with_max_entries(MAX_RECENT, 0);
#[map]
pub static ESTABLISHED: HashMap<Tuple, Captured> =
    HashMap::with_max_entries(MAX_ESTABLISHED, ON_DEMAND);
#[map]
pub static OUTER_FLOWS: LruHashMap<OuterFlow, OuterUse> =
    LruHashMap::with_max_entries(MAX_OUTER_FLOWS, 0);
#[map]
pub static DOWNLOADS: Queue<u16> = Queue::with_max_entries(MAX_DOWNLOAD_MARKS, 0);
#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);

/// The variables of the packet in hand, for which the stack is too small.
#[repr(C)]
pub struct Scratch {
    clock: Clock,
    /// A primer passes the egress program too, in the middle of that program's run for its packet.
    pub is_priming: bool,
    pub packet: Packet,
    /// The tuple of its flow's outgoing packets.
    pub key: Tuple,
    pub wrapper: Wrapper,
    pub new: Captured,
    pub destination: lpm_trie::Key<Destination>,
    pub decision: Decision,
    pub icmp: Message,
    pub header: IpBuilder,
}

/// Of the Pod that the filter runs for. It is the zone of that Pod's flows.
#[inline(always)]
pub fn index(skb: Skb) -> u16 {
    skb.class_id() as u16
}

/// The Pod that the filter runs for, unless the agent has let it go, and this CPU's scratch space.
#[inline(always)]
pub fn begin(skb: Skb) -> Option<(&'static Endpoint, &'static mut Scratch)> {
    let pod = PODS.get(index(skb).into()).filter(|pod| pod.id.0 != 0)?;
    let scratch = SCRATCH.lookup(0)?;
    (scratch.packet.l3, scratch.packet.now) = (ETHERNET_LEN, scratch.clock.now());
    Some((pod, scratch))
}
