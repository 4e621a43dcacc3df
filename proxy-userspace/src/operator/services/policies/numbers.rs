//! The numbers by which wrapped packets name the policies of a group.
//!
//! A node whose agent is down goes on using a deleted policy's number. If that went to the next
//! policy, its Pods would leave under another's limits and address. So numbers are spread by a hash.

use std::{
    collections::{HashMap, HashSet},
    num::NonZeroU16,
};

use super::request::Declared;
use crate::{
    model::{ServiceName, capture::Action, settings::Policy},
    operator::{api::NotReady, names},
};

pub struct Numbers<'a> {
    held: HashMap<&'a ServiceName, NonZeroU16>,
    taken: HashSet<NonZeroU16>,
}

impl<'a> Numbers<'a> {
    /// Takes the policies of the group's last config.
    pub fn new(policies: &'a [Policy]) -> Self {
        let held = policies.iter().map(|policy| (&policy.name, policy.number));
        Self {
            held: held.collect(),
            taken: policies.iter().map(|policy| policy.number).collect(),
        }
    }

    /// The number that it has in the config, else that of its status, else a new one.
    pub fn assign(&mut self, declared: &Declared, group: &str) -> Result<NonZeroU16, NotReady> {
        if let Some(held) = self.held.get(&declared.request.key) {
            return Ok(*held);
        }
        let told = match declared.resource.view().action() {
            Action::Policy { number, .. } => Some(number),
            _ => None,
        };
        let digest = names::digest(&declared.request.revision.0);
        let first = u16::from_str_radix(&digest[..4], 16).unwrap_or_default();
        let candidates = told.into_iter().chain(first..=u16::MAX).chain(0..first);
        let mut candidates = candidates.filter_map(NonZeroU16::new);
        let free = candidates.find(|number| self.taken.insert(*number));
        free.ok_or_else(|| {
            let why = format!("ProxyGroup {group} has no number left for it; use another group");
            NotReady::new("GroupFull", why)
        })
    }
}
