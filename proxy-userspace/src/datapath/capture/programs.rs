//! The two programs, which are loaded once, and the filters by which each Pod runs them.

use std::{
    collections::BTreeMap,
    io,
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
};

use aya::{maps::MapInfo, programs::ProgramFd};
use proxy_common::capture::LAYOUT_VERSION;
use tracing::{debug, info, warn};

use super::sandbox::{Interface, Sandbox};
use crate::datapath::{
    error::{Doing, Error},
    hooks::clsact::{self, Classified},
    kernel::{Hook, MapIds, Object, RawMap, syscall},
};

/// Replies must be understood before the first packet is wrapped.
const HOOKS: [Hook; 2] = [Hook::Ingress, Hook::Egress];

pub struct Programs {
    /// In the order of [`HOOKS`], with their ids.
    loaded: [(u32, ProgramFd); 2],
}

/// What earlier processes have left in the Pods.
#[derive(Default)]
pub struct Inheritance {
    /// Those that this release can go on with.
    pub maps: Option<MapIds>,
    /// The Pods that run on these maps, by index.
    pub pods: BTreeMap<u16, Sandbox>,
    /// The Pods that run on other maps.
    pub strays: Vec<Sandbox>,
}

impl Programs {
    pub fn load(object: &mut Object) -> Result<Self, Error> {
        let ingress = object.load_holding_state("outfall_pod_in")?;
        let egress = object.load_holding_state("outfall_pod_out")?;
        let loaded = [ingress, egress];
        Ok(Self { loaded })
    }

    /// Puts the filters in place, each at one stroke. False if they were there.
    pub fn attach(&self, interface: &mut Interface, index: u16) -> Result<bool, Error> {
        let mut has_changed = false;
        for (hook, (id, program)) in HOOKS.into_iter().zip(&self.loaded) {
            let wanted = Classified {
                program: *id,
                class: index,
            };
            if find(interface, hook)? != Some(wanted) {
                put(interface, hook, program.as_fd(), index)
                    .doing(&format!("attach to {}", interface.link.name))?;
                has_changed = true;
            }
        }
        Ok(has_changed)
    }
}

fn put(at: &mut Interface, hook: Hook, program: BorrowedFd<'_>, index: u16) -> io::Result<()> {
    clsact::put_classified(&mut at.netlink, &at.link, hook, program, index)
}

fn find(at: &mut Interface, hook: Hook) -> Result<Option<Classified>, Error> {
    clsact::find_classified(&mut at.netlink, &at.link, hook)
        .doing(&format!("list the filters of {}", at.link.name))
}

/// The filter that decides where the Pod's packets go, whichever process has attached it.
pub fn attached(interface: &mut Interface) -> Result<Option<Classified>, Error> {
    find(interface, Hook::Egress)
}

/// Takes off the filters that have this index, or any. A Pod that has gone is no error.
pub fn detach(sandbox: &Sandbox, index: Option<u16>) -> Result<(), Error> {
    let detached = sandbox.visit().and_then(|interface| {
        let Some(mut at) = interface else {
            return Ok(());
        };
        for hook in HOOKS.into_iter().rev() {
            let filter = find(&mut at, hook)?;
            if filter.is_some_and(|filter| index.is_none_or(|index| index == filter.class)) {
                clsact::remove_classified(&mut at.netlink, &at.link, hook)
                    .doing(&format!("detach from {}", at.link.name))?;
            }
        }
        Ok(())
    });
    if sandbox.exists() { detached } else { Ok(()) }
}

impl Inheritance {
    /// Goes by the Pods' filters, since a search by name would also find the maps of other nodes
    /// that share the kernel.
    pub fn find(known: &[(PathBuf, String)]) -> Self {
        let mut by_program: BTreeMap<u32, Vec<(u16, Sandbox)>> = BTreeMap::new();
        for (path, name) in known {
            let found = Sandbox::find(path, name).and_then(|sandbox| {
                let mut interface = sandbox.interface()?;
                let filter = attached(&mut interface)?.or(find(&mut interface, Hook::Ingress)?);
                Ok(filter.map(|filter| (filter, sandbox)))
            });
            match found {
                Ok(Some((Classified { program, class }, sandbox))) => {
                    by_program
                        .entry(program)
                        .or_default()
                        .push((class, sandbox));
                }
                Ok(None) => {}
                Err(error) => debug!("no programs to adopt: {error}"),
            }
        }

        let mut found = Self::default();
        // The newest program has the highest id.
        for (program, pods) in by_program.into_iter().rev() {
            match readable_maps(program) {
                Ok(maps) if *found.maps.get_or_insert_with(|| maps.clone()) == maps => {
                    found.pods.extend(pods);
                    continue;
                }
                Ok(_) => {}
                Err(error) => warn!(pods = pods.len(), "starting on new maps: {error}"),
            }
            (found.strays).extend(pods.into_iter().map(|(_, sandbox)| sandbox));
        }
        if found.maps.is_some() {
            info!(pods = found.pods.len(), "adopted the Pods' programs");
        }
        found
    }
}

pub fn maps_of(program: u32) -> Result<MapIds, Error> {
    let action = "find the maps of a Pod's program";
    let program = syscall::program_info(program).doing(action)?;
    let mut maps = MapIds::new();
    for id in program.map_ids().doing(action)?.unwrap_or_default() {
        let info = MapInfo::from_id(id).doing(action)?;
        maps.insert(info.name_as_str().unwrap_or_default().to_owned(), id);
    }
    // Each load has its own scratch space.
    maps.retain(|name, _| Object::POD_STATE.contains(&name.as_str()));
    Ok(maps)
}

/// Raising [`LAYOUT_VERSION`] costs the wrapped TCP connections, which `Capture::cut_over` resets.
fn readable_maps(program: u32) -> Result<MapIds, Error> {
    let maps = maps_of(program)?;
    let node = RawMap::open(&maps, "NODE")?.at(0)?;
    match node.first_chunk().copied().map(u64::from_ne_bytes) {
        Some(version) if version == u64::from(LAYOUT_VERSION) => Ok(maps),
        version => Err(io::Error::other(format!(
            "they have layout {}, and this release has {LAYOUT_VERSION}",
            version.unwrap_or_default()
        )))
        .doing("adopt the maps of the Pods' programs"),
    }
}
