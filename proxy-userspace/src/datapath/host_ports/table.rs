//! The maps of host connections, which eBPF fills.

use std::sync::{Arc, Mutex};

use aya::maps::{HashMap, MapData, MapError};
use aya_obj::generated::BPF_NOEXIST;
use bytemuck::Pod;
use proxy_common::{
    flow::Tuple,
    host::{HostConnection, MAX_HOST_CONNECTIONS, Remap},
};

use crate::datapath::{
    error::{Doing, Error},
    kernel::{self, Control, Object, Raw},
    lock,
};

type Map<V> = HashMap<MapData, Raw<Tuple>, Raw<V>>;

/// The GC locks it apart from the reconciler, which it would hold up.
#[derive(Clone)]
pub struct HostTable(Arc<Mutex<Maps>>);

struct Maps {
    connections: Map<HostConnection>,
    remapped: Map<Remap>,
    control: Control,
    was_full: bool,
}

impl HostTable {
    pub(super) fn open(object: &Object, control: Control) -> Result<Self, Error> {
        Ok(Self(Arc::new(Mutex::new(Maps {
            connections: object.typed("HOST_CONNS")?,
            remapped: object.typed("REMAPPED")?,
            control,
            was_full: false,
        }))))
    }

    /// Records a connection on its own port, unless eBPF knows of the tuple.
    pub(super) fn record(&self, key: &Tuple, open: bool) -> Result<(), Error> {
        let mut maps = lock(&self.0);
        if get(&maps.remapped, key).is_some() || maps.control.knows(key)? {
            return Ok(());
        }
        let mut connection = HostConnection::established(key.destination_port, kernel::now());
        if !open {
            connection.received = 0;
        }
        match maps
            .connections
            .insert(Raw(*key), Raw(connection), BPF_NOEXIST.into())
        {
            // The GC tells of a full table.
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
    pub fn expire(&self) -> Result<(), Error> {
        let Maps {
            connections,
            remapped,
            was_full,
            ..
        } = &mut *lock(&self.0);
        let now = kernel::now();
        let left = remove(connections, |key, connection| {
            connection.has_expired(key.protocol, now)
        })?;
        remove(remapped, |key, to| {
            let wire = Tuple {
                destination_port: to.port,
                ..*key
            };
            get(connections, &wire).is_none_or(|connection| connection.port != key.destination_port)
        })?;
        let is_full = left >= MAX_HOST_CONNECTIONS as usize / 100 * 99;
        if is_full && !*was_full {
            tracing::warn!(
                "others on this node have {left} connections to Outfall's targets; past \
                 {MAX_HOST_CONNECTIONS}, their ports may clash with those of flows"
            );
        }
        *was_full = is_full;
        Ok(())
    }
}

fn get<V: Pod>(map: &Map<V>, key: &Tuple) -> Option<V> {
    map.get(&Raw(*key), 0).ok().map(|Raw(value)| value)
}

/// Returns how many entries are left.
fn remove<V: Pod>(map: &mut Map<V>, is_over: impl Fn(&Tuple, &V) -> bool) -> Result<usize, Error> {
    // The walk starts again whenever eBPF deletes the key that it stands on, so it needs a bound.
    let keys = map.keys().take(2 * MAX_HOST_CONNECTIONS as usize);
    let keys: Vec<_> = keys
        .collect::<Result<_, _>>()
        .doing("list the node's connections")?;
    let mut left = 0;
    for key in keys {
        // Should a packet come between the look and the removal, the next records the connection again.
        match get(map, &key.0) {
            Some(value) if is_over(&key.0, &value) => drop(map.remove(&key)),
            Some(_) => left += 1,
            None => {}
        }
    }
    Ok(left)
}
