//! Works out how soon SIGKILL comes when nobody says so.
//!
//! The API gives the grace period of a deletion, but not that of kubelet's own eviction or of a
//! node's shutdown. kubelet keeps to one order in all of them, though. It runs the preStop hook
//! until that returns or the grace period is over, sends SIGTERM, and waits at least 2 s more.
//! So a SIGTERM that finds the hook still waiting means that those 2 s are all that is left.

use std::time::Duration;

use super::{Drainer, Inner};
use crate::k8s::Cluster;

/// kubelet's `minimumGracePeriodInSeconds`.
const LEAST_NOTICE: Duration = Duration::from_secs(2);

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
    pub fn is_hook_waiting(&self) -> bool {
        self.0.lock().is_hook_waiting()
    }

    /// Has drains end early enough to reset each open connection at this cost.
    pub fn allow_for_resets(&self, cost: Duration) {
        self.0.lock().reset_cost = cost;
    }
}

impl Inner {
    fn is_hook_waiting(&self) -> bool {
        // A remote caller is believed only where kubelet may be calling, and the API gives no time.
        let is_untold = |cluster: &Cluster| cluster.is_in_pod() && !cluster.facts().pod_deleted;
        let [local, remote] = self.hooks;
        local > 0 || (remote > 0 && self.cluster.as_ref().is_some_and(is_untold))
    }

    /// All the time that the resets may get, if SIGTERM can come at any moment with no more.
    pub(super) fn reset_window(&self) -> Option<Duration> {
        let facts = self.cluster.as_ref()?.facts();
        (facts.grace_is_unknown() && self.is_hook_waiting()).then_some(LEAST_NOTICE)
    }
}
