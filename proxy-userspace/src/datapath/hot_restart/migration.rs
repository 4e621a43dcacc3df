//! Moves a data plane's state into new maps, while it forwards.
//!
//! 1. The new programs go in ahead of the old, dormant.
//! 2. The tables are copied, and the flows again and again until few change between two rounds.
//!    The next-hop cache is filled afresh.
//! 3. The old programs are paused, and what has changed is copied. The new programs hold each RST.
//! 4. One write wakes the new programs, on all interfaces at once.
//!
//! A process that dies before the last step leaves the old programs, whose pause ends by itself.

use std::{
    collections::HashSet,
    io, thread,
    time::{Duration, Instant},
};

use bytemuck::pod_read_unaligned;
use proxy_common::{
    host::{AddressPair, Filter},
    maps::{FrontendKey, Globals, Settings},
};

use super::{
    flows::Copier,
    layout::{self, Conversion},
    layout_3::{self, Digests},
    old::OldDatapath,
};
use crate::datapath::{
    error::{Doing, Error},
    hooks::{self, Hooks},
    kernel::{MapIds, RawMap, Size},
    network::Netlink,
    routing::Router,
};

/// Only a gateway writes these, so one copy is enough.
const CONFIG: [&str; 9] = [
    "SOURCE_PORTS",
    "BACKENDS",
    "FRONTENDS",
    "ALLOWED",
    "LOCALS",
    "NAMES",
    "FLOATING",
    "LEASE",
    "TUNNEL",
];
/// By Service id.
const COUNTERS: [&str; 2] = ["COUNTERS", "TRAFFIC"];
/// Only the host's network has room for these.
const HOST_TUPLES: [&str; 2] = ["HOST_CONNS", "REMAPPED"];
const ROUNDS: usize = 4;
/// So many changed flows take about a millisecond.
const FEW: u32 = 200;
const ATTEMPTS: usize = 3;
const FIRST: [u8; 4] = 0_u32.to_ne_bytes();

pub fn run(
    netlink: &mut Netlink,
    old: &OldDatapath,
    hooks: &mut Hooks,
    size: Size,
) -> Result<(), Error> {
    let new = hooks.object().maps().clone();
    let inherited: Settings = old.single("SETTINGS")?;
    let mut awake = Settings {
        capacity: RawMap::open(&new, "FLOWS")?.entries,
        flags: inherited.flags & !Settings::PAUSED,
        epoch: inherited.epoch + 1,
        ..inherited
    };
    let mut digests = None;
    if old.has_layout_3() {
        layout_3::complete_settings(&mut awake);
        let addresses = netlink.addresses()?.into_iter();
        digests = Some(Digests::of(addresses.map(|entry| entry.address)));
    }
    let settings = RawMap::open(&new, "SETTINGS")?;
    let set = |base: &Settings, flags: u32| {
        let flags = base.flags | flags;
        settings.set(&FIRST, bytemuck::bytes_of(&Settings { flags, ..*base }))
    };
    set(&awake, Settings::DORMANT)?;
    for link in &old.links {
        match hooks.lead(netlink, link) {
            Err(error) if hooks::exists(netlink, link) => return Err(error),
            _ => {}
        }
    }
    for name in CONFIG {
        copy(old, &new, name, None, None)?;
    }
    if size.host_network {
        copy(old, &new, "WATCHED", None, None)?;
    }
    let mut router = Router::open(hooks.object())?;
    let links = netlink.links()?;
    router.follow_network(netlink, &links, &[])?;
    awake.routing = router.routing();
    let services = RawMap::open(&new, "NAMES")?.keys()?;
    let id = |key: &Vec<u8>| u32::from(pod_read_unaligned::<u16>(key));
    let services: Vec<_> = services
        .iter()
        .map(|key| id(key).to_ne_bytes().to_vec())
        .collect();

    let mut flows = Copier::new(old, &new)?;
    begin_filter(&new, &mut flows.filter)?;
    for _ in 0..ATTEMPTS {
        for _ in 0..ROUNDS {
            if flows.round()? < FEW {
                break;
            }
        }
        router.add_clients(netlink, &links, &flows.clients)?;
        set(&awake, Settings::DORMANT | Settings::HOLDING)?;
        let began = Instant::now();
        let copied = old.set_paused(true).and_then(|()| {
            tracing::info!("pausing for the last changes");
            await_running_programs();
            flows.round()?;
            for name in HOST_TUPLES.iter().filter(|_| size.host_network) {
                copy(old, &new, name, None, digests.as_ref())?;
            }
            finish_filter(&new, &mut flows.filter)?;
            let globals = Globals {
                next_unused: flows.used(),
                live: flows.live,
                ..old.single("GLOBALS")?
            };
            RawMap::open(&new, "GLOBALS")?.set(&FIRST, bytemuck::bytes_of(&globals))?;
            (COUNTERS.iter()).try_for_each(|name| copy(old, &new, name, Some(&services), None))
        });
        // Once the pause has run out, the copy is stale.
        if copied.is_ok() && began.elapsed() < Settings::LONGEST_PAUSE.duration() * 3 / 4 {
            set(&awake, 0)?;
            tracing::info!(
                from_layout = old.layout.version,
                from_capacity = inherited.capacity,
                capacity = awake.capacity,
                slots = flows.used(),
                paused = ?began.elapsed(),
                "migrated the data plane that was here"
            );
            return Ok(());
        }
        old.set_paused(false)?;
        copied?;
    }
    Err(io::Error::other("the last changes took too long to copy")).doing("migrate the flows")
}

/// The old programs may have had no filter, so it is made of what is copied: first of the config.
fn begin_filter(new: &MapIds, filter: &mut Filter) -> Result<(), Error> {
    for key in RawMap::open(new, "FRONTENDS")?.keys()? {
        filter.add_port(pod_read_unaligned::<FrontendKey>(&key).port);
    }
    for key in RawMap::open(new, "WATCHED")?.keys()? {
        filter.add_pair(&pod_read_unaligned(&key));
    }
    Ok(())
}

/// A host connection that is not remapped has a listen port, or addresses that are watched.
fn finish_filter(new: &MapIds, filter: &mut Filter) -> Result<(), Error> {
    for key in RawMap::open(new, "REMAPPED")?.keys()? {
        filter.add_pair(&AddressPair::of(&pod_read_unaligned(&key)));
    }
    RawMap::open(new, "FILTER")?.set(&FIRST, bytemuck::bytes_of(filter))
}

/// Makes a new map hold what the old one does, or its entries at `only`.
fn copy(
    old: &OldDatapath,
    new: &MapIds,
    name: &str,
    only: Option<&[Vec<u8>]>,
    digests: Option<&Digests>,
) -> Result<(), Error> {
    let Some((old_key, _)) = old.layout.maps.get(name) else {
        return Ok(());
    };
    let (from, to) = (old.map(name)?, RawMap::open(new, name)?);
    let keys = Conversion::new(old_key, from.key_size, &layout::ours().maps[name].0)?;
    let values = old.conversion(name)?;
    let listed = only.map_or_else(|| from.keys(), |keys| Ok(keys.to_vec()))?;
    // A walk starts over when a packet deletes the key that it stands on.
    for old_key in listed.into_iter().collect::<HashSet<_>>() {
        let Some(old_value) = from.get(&old_key)? else {
            continue;
        };
        let (mut key, mut value) = (vec![0; to.key_size], to.blank());
        keys.apply(&old_key, &mut key);
        if digests.is_some_and(|digests| !digests.complete_key(&old_key, &mut key)) {
            continue;
        }
        for (from, to) in old_value
            .chunks(from.stride())
            .zip(value.chunks_mut(to.stride()))
        {
            values.apply(from, to);
        }
        to.set(&key, &value)?;
    }
    Ok(())
}

/// Returns when each program that was running has ended.
fn await_running_programs() {
    // SAFETY: the call takes no pointer. It waits for an RCU grace period.
    if unsafe { libc::syscall(libc::SYS_membarrier, libc::MEMBARRIER_CMD_GLOBAL, 0, 0) } < 0 {
        // It is refused on a kernel with tickless cores.
        thread::sleep(Duration::from_millis(20));
    }
}
