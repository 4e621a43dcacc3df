//! Loads the embedded programs, onto new maps or onto the previous process's.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, AsRawFd},
};

use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    maps::{Map, MapData},
    programs::{ProgramError, ProgramFd, SchedClassifier},
};
use bytemuck::Pod;
use proxy_common::{
    host::{MAX_HOST_CONNECTIONS, MAX_REMAPPED},
    index,
    maps::MAX_BACKENDS,
};

use super::{Array, Window, syscall};
use crate::datapath::error::{Doing, Error, absent};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/outfall.bpf.o"));
static POD_OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/pod.bpf.o"));

/// Every program of every release has a name that starts so.
pub const PROGRAM_PREFIX: &str = "outfall_";

/// The maps that outlive the process.
const STATE: &[&str] = &[
    "SETTINGS",
    "GLOBALS",
    "LAYOUT",
    "FRONTENDS",
    "BACKENDS",
    "LOCALS",
    "ALLOWED",
    "NAMES",
    "COUNTERS",
    "TRAFFIC",
    "HEALTH",
    "SUSPECTS",
    "FLOWS",
    "SALT",
    "BUCKETS",
    "OVERFLOW",
    "CLOSED",
    "ASSURED",
    "PENDING_SYNS",
    "HELD_RESETS",
    "EVENTS",
    "SOURCE_PORTS",
    "PORT_BITMAPS",
    "FILTER",
    "WATCHED",
    "HOST_CONNS",
    "REMAPPED",
    "FLOATING",
    "LEASE",
    "CHANGES",
    "IMPORTS",
    "TUNNEL",
    "REFUSALS",
    "DATAGRAMS",
    "HELD_FRAGMENTS",
    "HOPS",
    "CLIENT_ROUTES",
    "ROUTE_MISSES",
    "NETWORKS",
    "LINKS",
    "POLICIES",
];

/// Carries the programs' own log lines to `tracing`.
pub type Log = aya_log::EbpfLogger<&'static dyn log::Log>;

/// What a device puts before the IP header. Each has a program of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Framing {
    Ethernet,
    Bare,
}

/// Where on a device a program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hook {
    Ingress,
    Egress,
}

pub struct Object {
    ebpf: Ebpf,
    state: MapIds,
}

/// What the maps' sizes depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub flows: u32,
    /// Whether there is room for host connections.
    pub host_network: bool,
}

impl Size {
    pub const LEAST: Self = Self {
        flows: 1,
        host_network: false,
    };

    /// The entries of each map that has no fixed size.
    pub fn entries(self) -> Vec<(&'static str, u32)> {
        let flows = self.flows;
        let shared = |entries| if self.host_network { entries } else { 1 };
        vec![
            ("FLOWS", flows),
            ("CLOSED", flows),
            ("BUCKETS", index::buckets(flows)),
            ("OVERFLOW", index::overflow_entries(flows)),
            ("WATCHED", shared(2 * MAX_BACKENDS)),
            ("HOST_CONNS", shared(MAX_HOST_CONNECTIONS)),
            ("REMAPPED", shared(MAX_REMAPPED)),
        ]
    }
}

/// The kernel's ids of a data plane's maps, by name.
pub type MapIds = HashMap<String, u32>;

impl Object {
    /// The maps of the programs in Pods that outlive the agent.
    pub const POD_STATE: &[&str] = &[
        "NODE",
        "PODS",
        "GATEWAYS",
        "DESTINATIONS",
        "DNS_SERVERS",
        "RECENT",
        "ESTABLISHED",
    ];

    /// The programs that run in Pods, on new maps or on the previous agent's.
    pub fn for_pods(inherited: Option<&MapIds>) -> Result<Self, Error> {
        Self::from_bytes(EbpfLoader::new(), POD_OBJECT, Self::POD_STATE, inherited)
    }

    /// Makes empty maps.
    pub fn create(size: Size) -> Result<Self, Error> {
        Self::open(size, None)
    }

    /// Takes over maps, which must have this release's layout.
    pub fn adopt(maps: &MapIds) -> Result<Self, Error> {
        Self::open(Size::LEAST, Some(maps))
    }

    fn open(size: Size, inherited: Option<&MapIds>) -> Result<Self, Error> {
        let mut loader = EbpfLoader::new();
        for (name, entries) in size.entries() {
            loader.map_max_entries(name, entries);
        }
        loader.map_max_entries("AYA_LOGS", 4096);
        Self::from_bytes(loader, OBJECT, STATE, inherited)
    }

    fn from_bytes(
        mut loader: EbpfLoader<'_>,
        bytes: &[u8],
        names: &[&str],
        inherited: Option<&MapIds>,
    ) -> Result<Self, Error> {
        let mut ebpf = loader
            // The programs have no relocations against the kernel's types.
            .btf(None)
            .verifier_log_level(VerifierLogLevel::DEBUG)
            .load(bytes)
            .doing("create the eBPF maps")?;
        let mut state = HashMap::new();
        for &name in names {
            let action = format!("open the map {name}");
            let fresh = data(&mut ebpf, name).doing(&action)?;
            if let Some(inherited) = inherited {
                let id = inherited
                    .get(name)
                    .ok_or_else(|| absent("such map to adopt"))
                    .doing(&action)?;
                substitute(fresh, &MapData::from_id(*id).doing(&action)?).doing(&action)?;
            }
            state.insert(name.to_owned(), fresh.info().doing(&action)?.id());
        }
        Ok(Self { ebpf, state })
    }

    pub fn maps(&self) -> &MapIds {
        &self.state
    }

    /// Like [`Self::maps`], for one map that ends with this process.
    pub fn own_map(&mut self, name: &str) -> Result<MapIds, Error> {
        let action = format!("open the map {name}");
        let map = data(&mut self.ebpf, name).doing(&action)?;
        Ok([(name.to_owned(), map.info().doing(&action)?.id())].into())
    }

    pub fn log(&mut self) -> Result<Log, Error> {
        Log::init(&mut self.ebpf).doing("open the eBPF log")
    }

    pub(super) fn data(&self, name: &str) -> Result<MapData, Error> {
        let action = format!("open the map {name}");
        let id = self
            .state
            .get(name)
            .ok_or_else(|| absent("such map"))
            .doing(&action)?;
        MapData::from_id(*id).doing(&action)
    }

    pub fn typed<T: TryFrom<Map, Error = aya::maps::MapError>>(
        &self,
        name: &str,
    ) -> Result<T, Error> {
        Map::from_map_data(self.data(name)?)
            .and_then(T::try_from)
            .doing(&format!("open the map {name}"))
    }

    pub fn array<T: Pod>(&self, name: &str) -> Result<Array<T>, Error> {
        self.typed(name).map(Array)
    }

    /// The entries in use of an array that can be mapped, with their indexes.
    pub fn entries<T: Pod>(
        &self,
        name: &str,
        is_used: impl Fn(&T) -> bool,
    ) -> Result<Vec<(u16, T)>, Error> {
        let (map, count) = (self.data(name)?, self.array::<T>(name)?.0.len());
        let mut used = Vec::new();
        Window::each(map.fd().as_fd(), size_of::<T>(), count, |index, record| {
            used.extend(Some((index as u16, record.read(0))).filter(|(_, entry)| is_used(entry)));
            Ok(())
        })?;
        Ok(used)
    }

    /// Loads a new copy of a forwarding program, which holds all the state. Returns its id too.
    pub fn load_forwarder(&mut self, framing: Framing) -> Result<(u32, ProgramFd), Error> {
        let name = match framing {
            Framing::Ethernet => "outfall_eth",
            Framing::Bare => "outfall_ip",
        };
        self.load_holding_state(name)
    }

    /// Loads a new copy of a program, and makes it hold all the state. Returns its id too.
    pub fn load_holding_state(&mut self, name: &str) -> Result<(u32, ProgramFd), Error> {
        let (id, program) = self.load(name)?;
        for map in self.state.keys() {
            syscall::bind_map(program.as_fd(), self.data(map)?.fd().as_fd()).doing("bind a map")?;
        }
        Ok((id, program))
    }

    /// Loads a new copy of the program that looks at what others send.
    pub fn load_egress(&mut self, framing: Framing) -> Result<(u32, ProgramFd), Error> {
        self.load_holding_state(match framing {
            Framing::Ethernet => "outfall_out_eth",
            Framing::Bare => "outfall_out_ip",
        })
    }

    pub(super) fn load_control(&mut self) -> Result<SchedClassifier, Error> {
        let (id, _held) = self.load("outfall_control")?;
        let action = "open the control program";
        SchedClassifier::from_program_info(
            super::syscall::program_info(id).doing(action)?,
            "outfall_control".into(),
        )
        .doing(action)
    }

    fn load(&mut self, name: &str) -> Result<(u32, ProgramFd), Error> {
        let action = format!("load the eBPF program {name} (Linux 6.1 or later is needed)");
        let program = self
            .ebpf
            .program_mut(name)
            .ok_or_else(|| absent("such program"))
            .doing(&action)?;
        let program: &mut SchedClassifier = program.try_into().doing(&action)?;
        program.load().map_err(abridge).doing(&action)?;
        let info = program.info().doing(&action)?;
        tracing::debug!(
            name,
            steps = info.verified_instruction_count(),
            "program verified"
        );
        let held = info.fd().doing(&action)?;
        program.unload().doing(&action)?;
        Ok((info.id(), held))
    }
}

/// The verifier's log can run to megabytes, and its verdict is at the end.
fn abridge(error: ProgramError) -> io::Error {
    let ProgramError::LoadError {
        io_error,
        verifier_log,
    } = error
    else {
        return io::Error::other(error);
    };
    let log = verifier_log.to_string();
    tracing::debug!("the verifier says:\n{log}");
    let lines: Vec<&str> = log.trim_end_matches(['\0', '\n']).lines().collect();
    io::Error::other(format!(
        "{io_error}: {}",
        lines[lines.len().saturating_sub(4)..].join("; ")
    ))
}

fn data<'a>(ebpf: &'a mut Ebpf, name: &str) -> io::Result<&'a MapData> {
    match ebpf.map(name) {
        Some(
            Map::Array(data)
            | Map::PerCpuArray(data)
            | Map::HashMap(data)
            | Map::LpmTrie(data)
            | Map::LruHashMap(data)
            | Map::RingBuf(data)
            | Map::Queue(data),
        ) => Ok(data),
        _ => Err(absent("such map")),
    }
}

/// aya has written the number of `fresh`'s descriptor into the programs. Pointing that number at
/// `old` makes them load onto it, with no need to mount a BPF file system and pin it there.
fn substitute(fresh: &MapData, old: &MapData) -> io::Result<()> {
    let (from, to) = (old.fd().as_fd().as_raw_fd(), fresh.fd().as_fd().as_raw_fd());
    // SAFETY: both descriptors are open, and `to` stays open and stays `fresh`'s to close.
    if unsafe { libc::dup3(from, to, libc::O_CLOEXEC) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
