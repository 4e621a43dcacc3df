//! The maps. The loader sizes those of the flow table from `limits.flows`, and those of guests.

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    macros::map,
    maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, Queue, RingBuf},
};
use proxy_common::{
    address::{Address, Port},
    flow::{Flow, Handle, Key},
    fragment::{Datagram, Piece},
    guest::{Ends, Guest, Move},
    health::{ANSWER_RECORDS, Answers, Backend},
    index::{Bucket, Salt},
    ipsec::{MAX_POLICIES, Policy},
    next_hop::{
        Hop, HopId, MAX_CLIENT_ROUTES, MAX_HOPS, MAX_NETWORKS, NetworkKey, Route, RouteKey,
    },
    room::{Crowd, PortPool},
    tables::{
        AllowKey, Cursors, Description, ListenKey, Listener, MAX_ALLOW_RULES, MAX_LISTENERS,
        MAX_PATHS, MAX_SERVICES, Name, PORTS_PER_BLOCK, Path, PathId, PortBlock, ServiceId,
        Settings, Tally, Traffic,
    },
    tcp::Segment,
    time::Tick,
};

use crate::{kernel, relay::reopen::PendingSyn, work::Work};

pub const PROVEN_CLIENTS: u32 = 1 << 14;

#[map]
static FLOWS: Array<Flow> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static SALT: Array<Salt> = Array::with_max_entries(1, 0);
/// The flag starts it on a page, so that no bucket lies across two cache lines.
#[map]
static BUCKETS: Array<Bucket> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static SPILLED: HashMap<Key, Handle> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
/// Every closed slot, once, oldest first. To pop one is to own it.
#[map]
pub static CLOSED: Queue<u32> = Queue::with_max_entries(1, 0);
/// Datagrams in mid-passage. Losing one loses no flow, so this map may evict.
#[map]
pub static DATAGRAMS: LruHashMap<Key, Datagram> = LruHashMap::with_max_entries(2048, 0);
/// Fragments that came before their first.
#[map]
pub static EARLY: LruHashMap<Key, Piece> = LruHashMap::with_max_entries(1024, 0);
/// The pools of source ports that have run short. Losing one only costs a search.
#[map]
pub static CROWDS: LruHashMap<PortPool, Crowd> = LruHashMap::with_max_entries(512, 0);
/// Never written. A new entry of `CROWDS` is too large to be made on the stack.
#[map]
static BLANK_CROWD: Array<Crowd> = Array::with_max_entries(1, 0);
/// The clients that have completed a handshake, as far as their hashes differ.
#[map]
static PROVEN: Array<u32> = Array::with_max_entries(PROVEN_CLIENTS, 0);
/// SYNs that came on the tuples of live flows, by slot.
#[map]
pub static REOPENING: LruHashMap<u32, PendingSyn> = LruHashMap::with_max_entries(1024, 0);
/// RSTs that came while the predecessor was paused.
#[map]
pub static HELD_RESETS: HashMap<Key, Segment> =
    HashMap::with_max_entries(1 << 14, BPF_F_NO_PREALLOC);
#[map]
static ANSWERS: Array<Answers> = Array::with_max_entries(ANSWER_RECORDS, 0);
/// Backends that leave flows unanswered, until the gateway has taken note.
#[map]
pub static SUSPECTS: LruHashMap<Backend, u8> = LruHashMap::with_max_entries(1024, 0);
/// When each attempt of a client outside `allowFrom` began. Losing one only delays its refusal.
#[map]
pub static STRANGERS: LruHashMap<Key, Tick> = LruHashMap::with_max_entries(1024, 0);
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);
#[map]
static CURSORS: Array<Cursors> = Array::with_max_entries(1, 0);
#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
/// Only a successor reads it.
#[map]
static LAYOUT: Array<Description> = Array::with_max_entries(1, 0);
#[map]
static SOURCE_PORTS: Array<PortBlock> =
    Array::with_max_entries((1 << 16) / PORTS_PER_BLOCK as u32, 0);
#[map]
static LISTENERS: HashMap<ListenKey, Listener> =
    HashMap::with_max_entries(MAX_LISTENERS, BPF_F_NO_PREALLOC);
#[map]
pub static ALLOWED: LpmTrie<AllowKey, u8> =
    LpmTrie::with_max_entries(MAX_ALLOW_RULES, BPF_F_NO_PREALLOC);
#[map]
static PATHS: Array<Path> = Array::with_max_entries(MAX_PATHS, BPF_F_MMAPABLE);
#[map]
static HOPS: Array<Hop> = Array::with_max_entries(MAX_HOPS, BPF_F_MMAPABLE);
#[map]
static CLIENT_ROUTES: HashMap<RouteKey, Route> =
    HashMap::with_max_entries(MAX_CLIENT_ROUTES, BPF_F_NO_PREALLOC);
#[map]
pub static NETWORKS: LpmTrie<NetworkKey, Hop> =
    LpmTrie::with_max_entries(2 * MAX_NETWORKS, BPF_F_NO_PREALLOC);
/// Asks the gateway for entries of `CLIENT_ROUTES`. What finds no room is asked by the next packet.
#[map]
pub static ROUTE_MISSES: RingBuf = RingBuf::with_byte_size(1 << 16, 0);
#[map]
static POLICIES: Array<Policy> = Array::with_max_entries(2 * MAX_POLICIES, 0);
/// The namespace's own addresses.
#[map]
pub static LOCALS: HashMap<Address, u8> = HashMap::with_max_entries(4096, BPF_F_NO_PREALLOC);
/// By interface, the hop to a client there whose route is not cached.
#[map]
static LINKS: HashMap<u32, Hop> = HashMap::with_max_entries(1 << 14, BPF_F_NO_PREALLOC);
#[map]
static NAMES: HashMap<ServiceId, Name> = HashMap::with_max_entries(MAX_SERVICES, BPF_F_NO_PREALLOC);
#[map]
static TALLIES: Array<Tally> = Array::with_max_entries(MAX_SERVICES, 0);
#[map]
static TRAFFIC: PerCpuArray<Traffic> = PerCpuArray::with_max_entries(MAX_SERVICES, 0);
/// The addresses between which guests are recorded.
#[map]
pub static WATCHED: HashMap<Ends, u8> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
pub static GUESTS: HashMap<Key, Guest> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
pub static MOVED: HashMap<Key, Move> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map]
static WORK: PerCpuArray<Work> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
fn entry<T>(pointer: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: the kernel keeps a map's entry in place while the program runs, and any bytes are
    // a valid `T`. Other CPUs may write it too: fields that must be exact go through the atomics
    // in `kernel`, and for the rest either CPU's value will do.
    pointer.map(|pointer| unsafe { &mut *pointer })
}

/// This CPU's scratch space. TC programs do not nest, so the caller has it alone.
#[inline(always)]
pub fn work() -> Option<&'static mut Work> {
    entry(WORK.get_ptr_mut(0))
}

#[inline(always)]
pub fn flow(slot: u32) -> Option<&'static mut Flow> {
    entry(FLOWS.get_ptr_mut(slot))
}

#[inline(always)]
pub fn salt() -> Option<&'static Salt> {
    SALT.get(0)
}

#[inline(always)]
pub fn bucket(number: u32) -> Option<&'static mut Bucket> {
    entry(BUCKETS.get_ptr_mut(number))
}

#[inline(always)]
pub fn spilled(key: &Key) -> Option<Handle> {
    entry(SPILLED.get_ptr_mut(key)).map(|handle| *handle)
}

#[inline(always)]
pub fn datagram(key: &Key) -> Option<&'static mut Datagram> {
    entry(DATAGRAMS.get_ptr_mut(key))
}

#[inline(always)]
pub fn early(key: &Key) -> Option<&'static Piece> {
    entry(EARLY.get_ptr_mut(key)).map(|piece| &*piece)
}

#[inline(always)]
pub fn crowd(pool: &PortPool) -> Option<&'static mut Crowd> {
    entry(CROWDS.get_ptr_mut(pool))
}

#[inline(always)]
pub fn blank_crowd() -> Option<&'static Crowd> {
    BLANK_CROWD.get(0)
}

#[inline(always)]
pub fn proven(place: u32) -> Option<&'static mut u32> {
    entry(PROVEN.get_ptr_mut(place))
}

#[inline(always)]
pub fn pending_syn(slot: u32) -> Option<&'static PendingSyn> {
    entry(REOPENING.get_ptr_mut(slot)).map(|pending| &*pending)
}

#[inline(always)]
pub fn held_reset(key: &Key) -> Option<&'static Segment> {
    entry(HELD_RESETS.get_ptr_mut(key)).map(|segment| &*segment)
}

#[inline(always)]
pub fn answers(record: u32) -> Option<&'static mut Answers> {
    entry(ANSWERS.get_ptr_mut(record))
}

#[inline(always)]
pub fn guest(key: &Key) -> Option<&'static mut Guest> {
    entry(GUESTS.get_ptr_mut(key))
}

#[inline(always)]
pub fn moved(key: &Key) -> Option<Move> {
    entry(MOVED.get_ptr_mut(key)).map(|moved| *moved)
}

#[inline(always)]
pub fn stranger(key: &Key) -> Option<Tick> {
    entry(STRANGERS.get_ptr_mut(key)).map(|since| *since)
}

#[inline(always)]
pub fn cursors() -> Option<&'static mut Cursors> {
    entry(CURSORS.get_ptr_mut(0))
}

#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get(0)
}

#[inline(always)]
pub fn source_port(position: u32) -> Option<Port> {
    let block = SOURCE_PORTS.get(position / PORTS_PER_BLOCK as u32)?;
    Some(block[kernel::opaque(position as usize) % PORTS_PER_BLOCK])
}

#[inline(always)]
pub fn listener(key: &ListenKey) -> Option<&'static Listener> {
    entry(LISTENERS.get_ptr_mut(key)).map(|listener| &*listener)
}

#[inline(always)]
pub fn path(id: PathId) -> Option<&'static Path> {
    PATHS.get(id.0.into())
}

#[inline(always)]
pub fn hop(id: HopId) -> Option<&'static Hop> {
    HOPS.get(id.0.into())
}

#[inline(always)]
pub fn client_route(key: &RouteKey) -> Option<&'static Route> {
    entry(CLIENT_ROUTES.get_ptr_mut(key)).map(|route| &*route)
}

#[inline(always)]
pub fn link(interface: u32) -> Option<&'static Hop> {
    entry(LINKS.get_ptr_mut(interface)).map(|hop| &*hop)
}

#[inline(always)]
pub fn policy(number: u32) -> Option<&'static Policy> {
    POLICIES.get(number)
}

#[inline(always)]
pub fn tally(id: ServiceId) -> Option<&'static mut Tally> {
    entry(TALLIES.get_ptr_mut(id.0.into()))
}

#[inline(always)]
pub fn traffic(id: ServiceId) -> Option<&'static mut Traffic> {
    entry(TRAFFIC.get_ptr_mut(id.0.into()))
}
