//! This Pod's addresses, which may change under a running process.

use std::{
    net::IpAddr,
    sync::{Arc, PoisonError, RwLock},
};

/// Addresses in canonical form. Clones share them, so that those who sign an answer and those who
/// judge one never disagree.
#[derive(Clone, Debug, Default)]
pub struct OwnAddresses(Arc<RwLock<Vec<IpAddr>>>);

impl OwnAddresses {
    pub fn get(&self) -> Vec<IpAddr> {
        let addresses = self.0.read().unwrap_or_else(PoisonError::into_inner);
        addresses.clone()
    }

    /// True if that is a change.
    pub fn set(&self, addresses: &[IpAddr]) -> bool {
        let new = Vec::from_iter(addresses.iter().map(IpAddr::to_canonical));
        let mut current = self.0.write().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut *current, new) != *current
    }
}

impl From<Vec<IpAddr>> for OwnAddresses {
    fn from(addresses: Vec<IpAddr>) -> Self {
        let own = Self::default();
        own.set(&addresses);
        own
    }
}
