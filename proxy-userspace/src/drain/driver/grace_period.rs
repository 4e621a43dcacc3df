//! Works out how soon SIGKILL comes.
//!
//! The API gives the grace period of a deletion, but not that of kubelet's own eviction or of a
//! node's shutdown. kubelet keeps to one order in all of them, though. It runs the preStop hook
//! until that returns or the grace period is over, sends SIGTERM, and waits at least 2 s more.
//! So a SIGTERM that finds the hook still waiting means that those 2 s are all that is left.

use std::time::Duration;

use super::{Drainer, Inner};
use crate::k8s::Cluster;

/// kubelet's `minimumGracePeriodInSeconds`.
const MINIMUM_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// Where a call that claims to be the preStop hook comes from.
#[derive(Clone, Copy)]
pub enum Hook {
    /// Loopback.
    Local,
    /// Anywhere, as an `httpGet` hook does. Any workload can pose as one.
    Remote,
}

/// Counts a hook as waiting until it is dropped.
pub struct Waiting(Drainer, Hook);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.0.lock().hooks[self.1 as usize] -= 1;
    }
}

impl Drainer {
    pub fn hook_waits(&self, hook: Hook) -> Waiting {
        self.0.lock().hooks[hook as usize] += 1;
        Waiting(self.clone(), hook)
    }

    /// At a signal, this means that the grace period is over.
    pub(super) fn is_hook_waiting(&self) -> bool {
        self.0.lock().is_hook_waiting(&self.0.cluster)
    }

    /// Keeps the deadline within a deletion's grace period, which a second deletion can shorten.
    pub(super) async fn follow_grace_period(self) {
        let mut known = None;
        loop {
            known = self
                .0
                .cluster
                .until(|facts| facts.drain_by != known)
                .await
                .drain_by;
            if let Some(time) = known {
                self.cap_deadline(time);
            }
        }
    }

    /// Has drains end early enough to reset each open connection at this cost.
    pub fn allow_for_resets(&self, cost: Duration) {
        self.0.lock().reset_cost = cost;
    }
}

impl Inner {
    fn is_hook_waiting(&self, cluster: &Cluster) -> bool {
        // A remote caller is believed only where kubelet may be calling, and the API gives no time.
        let [local, remote] = self.hooks;
        local > 0 || (remote > 0 && cluster.is_in_pod() && !cluster.facts().pod_deleted)
    }

    /// All the time that the resets may get, if SIGTERM can come at any moment with no more.
    pub(super) fn reset_window(&self, cluster: &Cluster) -> Option<Duration> {
        let is_urgent = cluster.facts().grace_is_unknown() && self.is_hook_waiting(cluster);
        is_urgent.then_some(MINIMUM_GRACE_PERIOD)
    }
}
