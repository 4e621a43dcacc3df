//! The maps. The loader sizes those with one entry here: see `Size` in `datapath/kernel/object.rs`.

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    macros::map,
    maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, Queue, RingBuf},
};
use proxy_common::{
    address::Address,
    floating::{FloatingLink, Imports, Lease, MAX_FLOATING},
    flow::{
        Handle, Slot, Tuple,
        tcp::{PendingSyn, Segment},
    },
    fragment::{Datagram, Piece},
    health::{BackendPort, HEALTH_RECORDS, Health},
    host::{AddressPair, Filter, HostConnection, Remap},
    index::{Bucket, HINT_PAGES, Hints, Salt},
    ipsec::{MAX_POLICIES, Policy},
    maps::{
        AllowKey, Backend, BackendId, Counters, Description, Frontend, FrontendKey, Globals,
        MAX_ALLOW_RULES, MAX_BACKENDS, MAX_FRONTENDS, MAX_SERVICES, Name, PORTS_PER_BLOCK,
        PortBlock, ServiceId, Settings, Traffic,
    },
    next_hop::{Hop, MAX_CLIENT_ROUTES, MAX_HOPS, MAX_NETWORKS, NetworkKey, Route, RouteKey},
    quota::{PortBitmap, PortPool},
    time::Tick,
    tunnel::{Refusal, Tunnel},
};

pub use crate::kernel::Lookup;

const ON_DEMAND: u32 = BPF_F_NO_PREALLOC;
pub const ASSURED_CLIENTS: u32 = 1 << 14;

// The whole datapath.

#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
#[map]
static GLOBALS: Array<Globals> = Array::with_max_entries(1, 0);
/// Only the next process reads it.
#[map]
static LAYOUT: Array<Description> = Array::with_max_entries(1, 0);

// Services.

#[map]
static FRONTENDS: HashMap<FrontendKey, Frontend> =
    HashMap::with_max_entries(MAX_FRONTENDS, ON_DEMAND);
#[map]
static BACKENDS: Array<Backend> = Array::with_max_entries(MAX_BACKENDS, BPF_F_MMAPABLE);
/// The addresses at which frontends are served.
#[map]
static LOCALS: HashMap<Address, u8> = HashMap::with_max_entries(4096, ON_DEMAND);
#[map]
pub static ALLOWED: LpmTrie<AllowKey, u8> = LpmTrie::with_max_entries(MAX_ALLOW_RULES, ON_DEMAND);
/// When each attempt of a client outside `allowFrom` began. Losing one only delays its refusal.
#[map]
pub static PENDING_DENIALS: LruHashMap<Tuple, Tick> = LruHashMap::with_max_entries(1024, 0);
#[map]
static NAMES: HashMap<ServiceId, Name> = HashMap::with_max_entries(MAX_SERVICES, ON_DEMAND);
#[map]
static COUNTERS: Array<Counters> = Array::with_max_entries(MAX_SERVICES, 0);
#[map]
pub static TRAFFIC: PerCpuArray<Traffic> = PerCpuArray::with_max_entries(MAX_SERVICES, 0);
#[map]
pub static HEALTH: Array<Health> = Array::with_max_entries(HEALTH_RECORDS, 0);
/// Backends that leave flows unanswered, until the gateway has taken note.
#[map]
pub static SUSPECTS: LruHashMap<BackendPort, u8> = LruHashMap::with_max_entries(1024, 0);

// The flow table.

#[map]
pub static FLOWS: Array<Slot> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static SALT: Array<Salt> = Array::with_max_entries(1, 0);
/// The flag starts it on a page, so that no bucket lies across two cache lines.
#[map]
pub static BUCKETS: Array<Bucket> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static HINTS: PerCpuArray<Hints> = PerCpuArray::with_max_entries(HINT_PAGES, 0);
#[map]
pub static OVERFLOW: HashMap<Tuple, Handle> = HashMap::with_max_entries(1, ON_DEMAND);
/// Every closed slot, once, oldest first. To pop one is to own it.
#[map]
pub static CLOSED: Queue<u32> = Queue::with_max_entries(1, 0);
/// The clients that have completed a handshake, as far as their hashes differ.
#[map]
pub static ASSURED: Array<u32> = Array::with_max_entries(ASSURED_CLIENTS, 0);
/// SYNs that came on the tuples of live flows, by slot.
#[map]
pub static PENDING_SYNS: LruHashMap<u32, PendingSyn> = LruHashMap::with_max_entries(1024, 0);
/// RSTs that came while the old programs of a migration were paused.
#[map]
pub static HELD_RESETS: HashMap<Tuple, Segment> = HashMap::with_max_entries(1 << 14, ON_DEMAND);
/// The flow log.
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

// SNAT ports.

#[map]
pub static SOURCE_PORTS: Array<PortBlock> =
    Array::with_max_entries((1 << 16) / PORTS_PER_BLOCK as u32, 0);
/// The pools that have run short. Losing one only costs a search.
#[map]
pub static PORT_BITMAPS: LruHashMap<PortPool, PortBitmap> = LruHashMap::with_max_entries(512, 0);
/// Never written. A new entry of `PORT_BITMAPS` is too large to be made on the stack.
#[map]
pub static BLANK_BITMAP: Array<PortBitmap> = Array::with_max_entries(1, 0);
#[map]
pub static FILTER: Array<Filter> = Array::with_max_entries(1, 0);
/// The addresses between which host connections are recorded.
#[map]
pub static WATCHED: HashMap<AddressPair, u8> = HashMap::with_max_entries(1, ON_DEMAND);
#[map]
pub static HOST_CONNS: HashMap<Tuple, HostConnection> = HashMap::with_max_entries(1, ON_DEMAND);
#[map]
pub static REMAPPED: HashMap<Tuple, Remap> = HashMap::with_max_entries(1, ON_DEMAND);

// Floating addresses.

#[map]
static FLOATING: HashMap<Address, FloatingLink> =
    HashMap::with_max_entries(MAX_FLOATING, ON_DEMAND);
#[map]
static LEASE: Array<Lease> = Array::with_max_entries(1, 0);
#[map]
pub static CHANGES: RingBuf = RingBuf::with_byte_size(1 << 21, 0);
#[map]
pub static IMPORTS: Array<Imports> = Array::with_max_entries(1, 0);

// The tunnel from Pods.

#[map]
static TUNNEL: Array<Tunnel> = Array::with_max_entries(1, 0);
/// The latest, for `outfall flows`.
#[map]
pub static REFUSALS: LruHashMap<Tuple, Refusal> = LruHashMap::with_max_entries(1024, 0);

// Fragments.

/// Datagrams in mid-passage. Losing one loses no flow, so this map may evict.
#[map]
pub static DATAGRAMS: LruHashMap<Tuple, Datagram> = LruHashMap::with_max_entries(2048, 0);
/// Fragments that came before their first.
#[map]
pub static HELD_FRAGMENTS: LruHashMap<Tuple, Piece> = LruHashMap::with_max_entries(1024, 0);

// The next-hop cache.

#[map]
pub static HOPS: Array<Hop> = Array::with_max_entries(MAX_HOPS, BPF_F_MMAPABLE);
#[map]
pub static CLIENT_ROUTES: HashMap<RouteKey, Route> =
    HashMap::with_max_entries(MAX_CLIENT_ROUTES, ON_DEMAND);
/// Asks the gateway for entries of `CLIENT_ROUTES`. What finds no room is asked by the next packet.
#[map]
pub static ROUTE_MISSES: RingBuf = RingBuf::with_byte_size(1 << 16, 0);
/// By network, and then by interface, the hop to a client whose route is not cached.
#[map]
pub static NETWORKS: LpmTrie<NetworkKey, Hop> =
    LpmTrie::with_max_entries(2 * MAX_NETWORKS, ON_DEMAND);
#[map]
pub static LINKS: HashMap<u32, Hop> = HashMap::with_max_entries(1 << 14, ON_DEMAND);
#[map]
pub static POLICIES: Array<Policy> = Array::with_max_entries(2 * MAX_POLICIES, 0);

#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get(0)
}

#[inline(always)]
pub fn globals() -> Option<&'static mut Globals> {
    GLOBALS.lookup(0)
}

#[inline(always)]
pub fn counters(id: ServiceId) -> Option<&'static mut Counters> {
    COUNTERS.lookup(id.0.into())
}

#[inline(always)]
pub fn frontend(key: FrontendKey) -> Option<&'static Frontend> {
    Some(FRONTENDS.lookup(&key)?)
}

#[inline(always)]
pub fn backend(id: BackendId) -> Option<&'static Backend> {
    BACKENDS.get(id.0.into())
}

/// Whether the tuple leads to a frontend, at an address where that is served.
#[inline(always)]
pub fn is_served(tuple: &Tuple) -> bool {
    frontend(FrontendKey::of(tuple)).is_some() && is_local(&tuple.destination)
}

/// Whether frontends are served at the address.
#[inline(always)]
pub fn is_local(address: &Address) -> bool {
    LOCALS.lookup(address).is_some() || floating(address).is_some()
}

#[inline(always)]
pub fn floating(address: &Address) -> Option<&'static FloatingLink> {
    let has_any = settings()?.has(Settings::FLOATING);
    Some(has_any.then(|| FLOATING.lookup(address))??)
}

#[inline(always)]
pub fn lease() -> Option<&'static Lease> {
    LEASE.get(0)
}

#[inline(always)]
pub fn tunnel() -> Option<&'static Tunnel> {
    TUNNEL.get(0)
}
