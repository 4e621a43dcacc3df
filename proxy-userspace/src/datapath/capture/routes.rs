//! The gateways and rules that some entries wrap flows under, by which open flows are judged.

use std::collections::BTreeSet;

use proxy_common::{
    capture::GatewayId,
    tunnel::{Header, Rule},
};

use super::{compile::route, gateways::GatewayIds};
use crate::model::capture::Entry;

/// A gateway, and a rule's number and flags.
type Key = (u16, u16, u8);

/// Sorted.
#[derive(Clone, Default)]
pub struct Routes(Vec<Key>);

impl Routes {
    pub fn of(entries: &[Entry], gateways: &GatewayIds) -> Self {
        let routes = (entries.iter()).filter_map(|entry| route(&entry.action, gateways));
        let keys: BTreeSet<Key> = routes.map(key).collect();
        Self(keys.into_iter().collect())
    }

    /// `allowFrom` is asked only when a flow begins, so a flow that has lost admission goes on.
    pub fn provides(&self, route: (GatewayId, Rule)) -> bool {
        self.has_either(key(route))
    }

    /// Whether a flow that began without admission would have it now.
    pub fn newly_admits(&self, (gateway, rule): (GatewayId, Rule)) -> bool {
        let admitted = (gateway.0, rule.number, rule.flags | Header::ADMITTED);
        rule.flags & Header::ADMITTED == 0 && self.has(admitted)
    }

    /// Whether a flow that began under `old` may have to be ended or looked up again.
    pub fn outdates(&self, old: &Self) -> bool {
        let is_gained = |key: &Key| key.2 & Header::ADMITTED != 0 && !old.has(*key);
        old.0.iter().any(|key| !self.has_either(*key)) || self.0.iter().any(is_gained)
    }

    fn has(&self, key: Key) -> bool {
        self.0.binary_search(&key).is_ok()
    }

    fn has_either(&self, (gateway, number, flags): Key) -> bool {
        self.has((gateway, number, flags)) || self.has((gateway, number, flags ^ Header::ADMITTED))
    }
}

fn key((gateway, rule): (GatewayId, Rule)) -> Key {
    (gateway.0, rule.number, rule.flags)
}
