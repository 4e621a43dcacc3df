//! The maps of guests, which eBPF fills.

use std::sync::{Arc, Mutex};

use aya::maps::{HashMap, MapData, MapError};
use aya_obj::generated::BPF_NOEXIST;
use bytemuck::Pod;
use proxy_common::{
    flow::Key,
    guest::{Guest, MAX_GUESTS, Move},
};

use crate::datapath::{
    error::{Doing, Error},
    kernel::{self, Control, Object, Raw},
    lock,
};

type Map<V> = HashMap<MapData, Raw<Key>, Raw<V>>;

/// A sweep locks it apart from the reconciler, which it would hold up.
#[derive(Clone)]
pub struct GuestTable(Arc<Mutex<Maps>>);

struct Maps {
    guests: Map<Guest>,
    moved: Map<Move>,
    control: Control,
    was_full: bool,
}

impl GuestTable {
    pub(super) fn open(object: &Object, control: Control) -> Result<Self, Error> {
        Ok(Self(Arc::new(Mutex::new(Maps {
            guests: object.typed("GUESTS")?,
            moved: object.typed("MOVED")?,
            control,
            was_full: false,
        }))))
    }

    /// Enters a connection on its own port, unless eBPF knows of the tuple.
    pub(super) fn enter(&self, key: &Key, open: bool) -> Result<(), Error> {
        let mut maps = lock(&self.0);
        if get(&maps.moved, key).is_some() || maps.control.knows(key)? {
            return Ok(());
        }
        let mut guest = Guest::established(key.local_port, kernel::now());
        if !open {
            guest.received = 0;
        }
        match maps
            .guests
            .insert(Raw(*key), Raw(guest), BPF_NOEXIST.into())
        {
            // The sweep tells of a full table.
            Err(MapError::SyscallError(error))
                if matches!(
                    error.io_error.raw_os_error(),
                    Some(libc::EEXIST | libc::E2BIG)
                ) =>
            {
                Ok(())
            }
            entered => entered.doing("record a connection of the node's"),
        }
    }

    /// Removes what has expired. eBPF ignores such entries, so this only makes room.
    pub fn sweep(&self) -> Result<(), Error> {
        let Maps {
            guests,
            moved,
            was_full,
            ..
        } = &mut *lock(&self.0);
        let now = kernel::now();
        let left = remove(guests, |key, guest| guest.has_expired(key.protocol, now))?;
        remove(moved, |key, to| {
            let wire = Key {
                local_port: to.port,
                ..*key
            };
            get(guests, &wire).is_none_or(|guest| guest.port != key.local_port)
        })?;
        let is_full = left >= MAX_GUESTS as usize / 100 * 99;
        if is_full && !*was_full {
            tracing::warn!(
                "others on this node have {left} connections to Outfall's targets; past \
                 {MAX_GUESTS}, their ports may clash with those of flows"
            );
        }
        *was_full = is_full;
        Ok(())
    }
}

fn get<V: Pod>(map: &Map<V>, key: &Key) -> Option<V> {
    map.get(&Raw(*key), 0).ok().map(|Raw(value)| value)
}

/// Returns how many entries are left.
fn remove<V: Pod>(map: &mut Map<V>, is_over: impl Fn(&Key, &V) -> bool) -> Result<usize, Error> {
    // The walk starts again whenever eBPF deletes the key that it stands on, so it needs a bound.
    let keys = map.keys().take(2 * MAX_GUESTS as usize);
    let keys: Vec<_> = keys
        .collect::<Result<_, _>>()
        .doing("list the node's connections")?;
    let mut left = 0;
    for key in keys {
        // Should a packet come between the look and the removal, the next enters the guest again.
        match get(map, &key.0) {
            Some(value) if is_over(&key.0, &value) => drop(map.remove(&key)),
            Some(_) => left += 1,
            None => {}
        }
    }
    Ok(left)
}
