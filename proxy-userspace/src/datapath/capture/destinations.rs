//! The trie `DESTINATIONS`, which holds the tables of the node, of the selections and of the Pods.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{Arc, Mutex},
};

use aya::maps::{LpmTrie, MapData, MapError, lpm_trie::Key};
use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use proxy_common::{
    address::{Family, Port, Protocol},
    capture::{Decision, Destination, Owner},
};

use super::compile::{Plane, Prefix, Table};
use crate::datapath::{
    error::{Doing, Error},
    kernel::{Object, Raw, RawMap},
    lock,
};

/// The bits of an address before the IPv4 address that it holds.
const MAPPED_BITS: u32 = 96;

type Trie = LpmTrie<MapData, Raw<Destination>, Raw<Decision>>;

/// The thread that learns names has a clone.
#[derive(Clone)]
pub struct Destinations(Arc<Mutex<Trie>>);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct StoredKey {
    bits: u32,
    destination: Destination,
}

impl Destinations {
    /// Also gives what the trie holds.
    pub fn open(object: &Object) -> Result<(Self, BTreeMap<Owner, Table>), Error> {
        let mut tables: BTreeMap<Owner, Table> = BTreeMap::new();
        RawMap::open(object.maps(), "DESTINATIONS")?.each(|key: StoredKey, decision| {
            let table = tables.entry(key.destination.owner).or_default();
            table.extend(prefix(key).map(|prefix| (prefix, decision)));
        })?;
        let trie = object.typed("DESTINATIONS")?;
        Ok((Self(Arc::new(Mutex::new(trie))), tables))
    }

    pub fn insert(&self, owner: Owner, prefix: &Prefix, decision: &Decision) -> Result<(), Error> {
        match lock(&self.0).insert(&key(owner, prefix), Raw(*decision), 0) {
            Err(error) if is(&error, libc::ENOSPC) => Err(Error::Limit(
                "the Pods of this node have more than 1,048,576 destinations in all",
            )),
            inserted => inserted.doing("store a destination"),
        }
    }

    pub fn remove(&self, owner: Owner, prefix: &Prefix) -> Result<(), Error> {
        match lock(&self.0).remove(&key(owner, prefix)) {
            Err(error) if is(&error, libc::ENOENT) => Ok(()),
            removed => removed.doing("remove a destination"),
        }
    }

    /// Writes those of `wanted` that differ from `written`, which is a copy of the owner's table.
    pub fn extend<'a>(
        &self,
        owner: Owner,
        written: &mut Table,
        wanted: impl IntoIterator<Item = (&'a Prefix, &'a Decision)>,
    ) -> Result<(), Error> {
        for (prefix, decision) in wanted {
            if written.get(prefix) != Some(decision) {
                self.insert(owner, prefix, decision)?;
                written.insert(*prefix, *decision);
            }
        }
        Ok(())
    }

    /// Makes the owner's table `wanted`. It adds before it removes.
    pub fn sync(&self, owner: Owner, written: &mut Table, wanted: &Table) -> Result<(), Error> {
        let added = self.extend(owner, written, wanted);
        // Also when the trie is full, or it would stay so.
        let stale = written.keys().filter(|prefix| !wanted.contains_key(prefix));
        for prefix in stale.copied().collect::<Vec<_>>() {
            self.remove(owner, &prefix)?;
            written.remove(&prefix);
        }
        added
    }
}

fn is(error: &MapError, code: i32) -> bool {
    matches!(error, MapError::SyscallError(call) if call.io_error.raw_os_error() == Some(code))
}

fn bits_before(family: Family) -> u32 {
    Destination::FIXED_BITS + if family == Family::V4 { MAPPED_BITS } else { 0 }
}

fn key(owner: Owner, Prefix { network, plane }: &Prefix) -> Key<Raw<Destination>> {
    let destination = Destination {
        owner,
        port: Port::new(plane.port),
        protocol: Protocol(plane.protocol),
        family: Family::of(network.addr()),
        address: network.addr().into(),
    };
    let bits = bits_before(destination.family) + u32::from(network.prefix_len());
    Key::new(bits, Raw(destination))
}

fn prefix(StoredKey { bits, destination }: StoredKey) -> Option<Prefix> {
    let address = match (destination.family, IpAddr::from(destination.address)) {
        (Family::V6, IpAddr::V4(mapped)) => mapped.to_ipv6_mapped().into(),
        (_, address) => address,
    };
    let len = bits.checked_sub(bits_before(destination.family))?;
    Some(Prefix {
        network: IpNet::new(address, len as u8).ok()?,
        plane: Plane {
            protocol: destination.protocol.0,
            port: destination.port.get(),
        },
    })
}
