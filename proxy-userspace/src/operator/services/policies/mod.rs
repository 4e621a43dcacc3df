//! Gives each EgressPolicy and ClusterEgressPolicy its entry in a group's config, and its status.
//!
//! A reconcile reads each `request`, holds its `targets` to the group's limits, and gives it one of
//! the group's `numbers`. The agents learn that from the `status`. Apart from the reconciles, a
//! `census` counts whom each selects of the `population`, and finds each `overlap`.

pub mod census;
mod numbers;
mod overlap;
pub mod population;
pub mod request;
pub mod status;
mod targets;

use std::collections::{BTreeMap, HashMap};

use self::{numbers::Numbers, request::Declared, targets::Limits};
use super::{desired::DesiredConfig, identity, request::Group, snapshot::Snapshot};
use crate::{model::settings::Policy, operator::api::NotReady};

/// A policy's entry in its group's config, or why it has none.
pub type Verdict = Result<Policy, NotReady>;

/// One for each of the snapshot's policies. `configs` are the last, whose numbers stay.
pub fn admit(snapshot: &Snapshot, configs: &BTreeMap<String, DesiredConfig>) -> Vec<Verdict> {
    let mut prepared = HashMap::new();
    let mut admit = |declared: &Declared| {
        let (request, name) = (
            &declared.request,
            &declared.resource.view().spec.proxy_group,
        );
        let wish = request.wish.as_ref().map_err(NotReady::clone)?;
        let namespace = declared.resource.view().metadata.namespace.as_ref();
        let fits = |group: &Group| {
            group.allows_policies && namespace.is_none_or(|own| group.check_namespace(own).is_ok())
        };
        let missing = || snapshot.no_such_group(name, fits);
        let group: &Group = snapshot.groups.get(name).ok_or_else(missing)?;
        identity::lack(group, snapshot).map_or(Ok(()), Err)?;
        let source_addresses = Vec::from_iter(wish.source_address);
        group.check_sources(&source_addresses)?;
        // Whoever may write a ClusterEgressPolicy administers the cluster.
        if let Some(namespace) = namespace {
            group.check_namespace(namespace)?;
            group.check_grants(namespace, None, &source_addresses)?;
        }
        let (limits, numbers) = prepared.entry(&group.name).or_insert_with(|| {
            let held = configs.get(name).map(|desired| desired.config().policies());
            (Limits::of(group), Numbers::new(held.unwrap_or_default()))
        });
        Ok(Policy {
            allowed_targets: limits.allowed_targets(wish)?,
            number: numbers.assign(declared, name)?,
            name: request.key.clone(),
            source_addresses,
        })
    };
    snapshot.policies.iter().map(&mut admit).collect()
}
