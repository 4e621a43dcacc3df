//! Typed access to the maps of Services, and to others that the gateway writes or reads one entry at a time.

use std::{collections::HashMap, hash::Hash};

use aya::maps::{self, LpmTrie, MapData, PerCpuArray, PerCpuValues, lpm_trie};
use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use proxy_common::{
    address::{Address, Family},
    maps::{AllowKey, Counters, Frontend, FrontendKey, Name, ServiceId, Traffic},
};

use super::Object;
use crate::datapath::error::{Doing, Error};

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Raw<T>(pub T);

// SAFETY: bytemuck's `Pod` promises all that aya's asks for.
unsafe impl<T: Pod> aya::Pod for Raw<T> {}

pub struct Maps {
    pub counters: Array<Counters>,
    pub frontends: CachedMap<FrontendKey, Frontend>,
    pub locals: CachedMap<Address, u8>,
    names: maps::HashMap<MapData, u16, Raw<Name>>,
    traffic: PerCpuArray<MapData, Raw<Traffic>>,
    allowed: LpmTrie<MapData, Raw<AllowKey>, u8>,
}

/// A range of clients that a Service admits.
pub type AllowRule = (ServiceId, IpNet);

impl Maps {
    pub fn open(object: &Object) -> Result<Self, Error> {
        Ok(Self {
            names: object.typed("NAMES")?,
            counters: Array(object.typed("COUNTERS")?),
            frontends: CachedMap::new(object.typed("FRONTENDS")?)?,
            locals: CachedMap::new(object.typed("LOCALS")?)?,
            traffic: object.typed("TRAFFIC")?,
            allowed: object.typed("ALLOWED")?,
        })
    }

    pub fn names(&self) -> Result<Vec<(u16, Name)>, Error> {
        let entries = self
            .names
            .iter()
            .map(|entry| entry.map(|(id, Raw(name))| (id, name)));
        entries
            .collect::<Result<_, _>>()
            .doing("read the Services' names")
    }

    pub fn set_name(&mut self, id: u16, name: &Name) -> Result<(), Error> {
        self.names
            .insert(id, Raw(*name), 0)
            .doing("store a Service's name")
    }

    pub fn remove_name(&mut self, id: u16) -> Result<(), Error> {
        self.names.remove(&id).doing("remove a Service's name")
    }

    /// The sum over all CPUs.
    pub fn traffic(&self, id: ServiceId) -> Result<Traffic, Error> {
        let mut total = Traffic::default();
        for Raw(cpu) in self
            .traffic
            .get(&id.0.into(), 0)
            .doing("read packet counters")?
            .iter()
        {
            for direction in 0..2 {
                total.packets[direction] += cpu.packets[direction];
                total.bytes[direction] += cpu.bytes[direction];
            }
        }
        Ok(total)
    }

    pub fn clear_counters(&mut self, id: ServiceId) -> Result<(), Error> {
        let action = "clear a Service's counters";
        let cpus = self.traffic.get(&id.0.into(), 0).doing(action)?.len();
        let zeros = PerCpuValues::try_from(vec![Raw(Traffic::zeroed()); cpus]).doing(action)?;
        self.traffic.set(id.0.into(), zeros, 0).doing(action)?;
        self.counters.set(id.0, &Counters::zeroed())
    }

    pub fn allow_rules(&self) -> Result<Vec<AllowRule>, Error> {
        let action = "read the allowFrom rules";
        let rule = |key: lpm_trie::Key<Raw<AllowKey>>| {
            let Raw(data) = key.data();
            let bits = key.prefix_len() - bits_before(data.family);
            let address = match (data.family, std::net::IpAddr::from(data.client)) {
                (Family::V6, std::net::IpAddr::V4(mapped)) => mapped.to_ipv6_mapped().into(),
                (_, address) => address,
            };
            Ok((data.service, IpNet::new(address, bits as u8).doing(action)?))
        };
        self.allowed
            .keys()
            .map(|key| rule(key.doing(action)?))
            .collect()
    }

    pub fn allow(&mut self, rule: &AllowRule) -> Result<(), Error> {
        self.allowed
            .insert(&allow_key(rule), 1, 0)
            .doing("add an allowFrom rule")
    }

    pub fn disallow(&mut self, rule: &AllowRule) -> Result<(), Error> {
        self.allowed
            .remove(&allow_key(rule))
            .doing("remove an allowFrom rule")
    }
}

fn bits_before(family: Family) -> u32 {
    AllowKey::FIXED_BITS + if family == Family::V4 { 96 } else { 0 }
}

fn allow_key(&(service, range): &AllowRule) -> lpm_trie::Key<Raw<AllowKey>> {
    let family = Family::of(range.network());
    let key = AllowKey {
        service,
        family,
        zero: 0,
        client: range.network().into(),
    };
    lpm_trie::Key::new(
        bits_before(family) + u32::from(range.prefix_len()),
        Raw(key),
    )
}

pub struct Array<T: Pod>(pub(super) maps::Array<MapData, Raw<T>>);

impl<T: Pod> Array<T> {
    pub fn get(&self, index: impl Into<u32>) -> Result<T, Error> {
        Ok(self.0.get(&index.into(), 0).doing("read a map")?.0)
    }

    pub fn set(&mut self, index: impl Into<u32>, value: &T) -> Result<(), Error> {
        self.0
            .set(index.into(), Raw(*value), 0)
            .doing("write a map")
    }
}

/// A hash map and a copy of it, so that only differences are written.
pub struct CachedMap<K: Pod, V: Pod> {
    map: maps::HashMap<MapData, Raw<K>, Raw<V>>,
    copy: HashMap<K, V>,
}

impl<K: Pod + Eq + Hash, V: Pod + PartialEq> CachedMap<K, V> {
    pub fn new(map: maps::HashMap<MapData, Raw<K>, Raw<V>>) -> Result<Self, Error> {
        let entries = map
            .iter()
            .map(|entry| entry.map(|(Raw(key), Raw(value))| (key, value)));
        let copy = entries.collect::<Result<_, _>>().doing("read a map")?;
        Ok(Self { map, copy })
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.copy.values()
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.copy.keys()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.copy.iter()
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.copy.get(key)
    }

    pub fn len(&self) -> usize {
        self.copy.len()
    }

    /// Writes one entry, atomically. True if it was not so before.
    pub fn set(&mut self, key: &K, value: &V) -> Result<bool, Error> {
        let differs = self.copy.get(key) != Some(value);
        if differs {
            (self.map.insert(Raw(*key), Raw(*value), 0)).doing("write a map")?;
            self.copy.insert(*key, *value);
        }
        Ok(differs)
    }

    /// True if any entry was removed.
    pub fn retain(&mut self, is_wanted: impl Fn(&K) -> bool) -> Result<bool, Error> {
        let stale: Vec<K> = self.keys().filter(|key| !is_wanted(key)).copied().collect();
        for key in &stale {
            self.map.remove(&Raw(*key)).doing("delete from a map")?;
            self.copy.remove(key);
        }
        Ok(!stale.is_empty())
    }

    /// Makes the map hold exactly `wanted`. It adds before it removes.
    pub fn sync(&mut self, wanted: &HashMap<K, V>) -> Result<(), Error> {
        for (key, value) in wanted {
            self.set(key, value)?;
        }
        self.retain(|key| wanted.contains_key(key)).map(drop)
    }
}
