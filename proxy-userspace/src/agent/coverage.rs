//! Tells of what a plan cannot cover. It changes nothing.

use std::collections::HashMap;

use tracing::warn;

use super::{
    health::Metrics,
    members::{self, Known, Member},
    plan::Planner,
    view::View,
};
use crate::model::capture::Plan;

/// A Pod that has just ended shows its address for some seconds more.
const REVIEWS_BEFORE_WARNING: u32 = 10;

#[derive(Default)]
pub struct Coverage {
    /// For how many reviews each selected Pod has been without a sandbox, by UID.
    not_found: HashMap<String, u32>,
    has_warned_of_ranges: bool,
}

impl Coverage {
    /// Call it about once a second.
    pub fn review(
        &mut self,
        view: &View,
        members: &[Member],
        planner: &Planner,
        plan: &Plan,
        metrics: &Metrics,
    ) {
        let before = std::mem::take(&mut self.not_found);
        for (key, pod) in members::unplaced(view, members) {
            let known = Known {
                pod: Some(pod.clone()),
                namespace_labels: view.namespaces.get("", &key.namespace).cloned(),
            };
            if pod.is_terminating || !planner.is_selected(&known.identity(&key.namespace)) {
                continue;
            }
            let reviews = before
                .get(&pod.uid)
                .map_or(1, |reviews| reviews.saturating_add(1));
            if reviews == REVIEWS_BEFORE_WARNING {
                warn!(
                    namespace = key.namespace,
                    pod = key.name,
                    "cannot find a selected Pod's network namespace, so its packets leave directly"
                );
            }
            self.not_found.insert(pod.uid.clone(), reviews);
        }
        metrics.set_pods("not_found", self.not_found.len());

        let resources = &view.resources;
        let policies = resources
            .policies
            .values()
            .chain(resources.cluster_policies.values());
        let unreadable = policies.filter(|policy| policy.is_unreadable).count();
        metrics.unreadable_policies.set(unreadable as i64);

        let mut addresses = view.pods.values().flat_map(|pod| &pod.addresses);
        if !self.has_warned_of_ranges
            && let Some(address) =
                addresses.find(|address| !plan.exempt.iter().any(|range| range.contains(*address)))
        {
            warn!(
                "the Pod address {address} is in no node's podCIDRs, so a policy for a network \
                 around it captures traffic between Pods; name the Pods' range with --cluster-cidr"
            );
            self.has_warned_of_ranges = true;
        }
    }
}
