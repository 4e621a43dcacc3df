//! Gives each group of proxies its index in `GATEWAYS`, for as long as flows may lead there.

use std::{collections::BTreeMap, net::IpAddr};

use proxy_common::{
    address::{Address, Family},
    capture::{Gateway, GatewayId, MAX_GATEWAYS},
};

use crate::{
    datapath::{
        Error,
        kernel::{Array, Object},
    },
    model::{capture, settings::first_of_each_family},
};

/// The gateways that take new flows, by the hash of their names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GatewayIds(BTreeMap<u64, GatewayId>);

impl GatewayIds {
    pub fn get(&self, name: &str) -> Option<GatewayId> {
        self.0.get(&hash(name)).copied()
    }
}

impl<'a> FromIterator<(&'a str, GatewayId)> for GatewayIds {
    fn from_iter<I: IntoIterator<Item = (&'a str, GatewayId)>>(named: I) -> Self {
        let hashed = named.into_iter().map(|(name, id)| (hash(name), id));
        Self(hashed.collect())
    }
}

pub struct Gateways {
    map: Array<Gateway>,
    /// Of the map. A free entry has a name of zero.
    copy: Vec<Gateway>,
}

impl Gateways {
    pub fn open(object: &Object) -> Result<Self, Error> {
        let map = object.array("GATEWAYS")?;
        let copy = (0..MAX_GATEWAYS).map(|index| map.get(index));
        let copy = copy.collect::<Result<_, _>>()?;
        Ok(Self { map, copy })
    }

    /// Of all that the map holds.
    pub fn ids(&self) -> GatewayIds {
        let used = (0..).zip(&self.copy).filter(|(_, entry)| entry.name != 0);
        GatewayIds(
            used.map(|(id, entry)| (entry.name, GatewayId(id)))
                .collect(),
        )
    }

    pub fn get(&self, id: GatewayId) -> Option<&Gateway> {
        self.copy.get(usize::from(id.0))
    }

    /// Adds and updates, but removes nothing. A group for which there is no room gets no id.
    pub fn write(
        &mut self,
        groups: &BTreeMap<String, capture::Gateway>,
    ) -> Result<GatewayIds, Error> {
        let mut ids = Vec::new();
        for (name, group) in groups {
            let entry = Gateway {
                addresses: by_family(&group.addresses),
                key: group.key.0.into(),
                name: hash(name),
            };
            let find = |name: u64| self.copy.iter().position(|other| other.name == name);
            if let Some(index) = find(entry.name).or_else(|| find(0)) {
                self.set(index, entry)?;
                ids.push((name.as_str(), GatewayId(index as u16)));
            }
        }
        Ok(ids.into_iter().collect())
    }

    pub fn retain(&mut self, wanted: &GatewayIds) -> Result<(), Error> {
        for index in 0..self.copy.len() {
            if !wanted.0.contains_key(&self.copy[index].name) {
                self.set(index, Gateway::default())?;
            }
        }
        Ok(())
    }

    fn set(&mut self, index: usize, entry: Gateway) -> Result<(), Error> {
        if self.copy[index] != entry {
            self.map.set(index as u32, &entry)?;
            self.copy[index] = entry;
        }
        Ok(())
    }
}

/// The first of each family, or zero.
pub fn by_family(addresses: &[IpAddr]) -> [Address; 2] {
    let mut firsts = [Address::default(); 2];
    for address in first_of_each_family(addresses) {
        firsts[Family::of(address).index()] = address.into();
    }
    firsts
}

/// FNV-1a, and never zero. The next release must compute the same.
fn hash(name: &str) -> u64 {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    name.bytes().fold(0xcbf2_9ce4_8422_2325, step).max(1)
}
