//! Is a drain needed at all? The datapath outlives its process, so if the network namespace stays
//! and another process will come to it, the proxy can exit at once.
//!
//! This file reads the API, `verdict` decides, and `placement` knows where a DaemonSet puts Pods.

mod placement;
#[cfg(test)]
mod tests;
mod verdict;

use std::{
    sync::{MutexGuard, PoisonError},
    time::Duration,
};

use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::info;
use verdict::{Doubt, Verdict};

use super::Trigger;
use crate::{
    k8s::{
        Cluster,
        api::Error,
        objects::{Node, Object, Pod},
    },
    model::handover::NextProcess,
};

const TIME_LIMIT: Duration = Duration::from_secs(5);
/// For a Pod whose grace period is all but over.
const LEAST_TIME: Duration = Duration::from_secs(1);
/// kubelet reports a node's shutdown while it stops the Pods, and not before. The pause also
/// outlasts the 1 s that a hard eviction gives the hook, so that its SIGTERM finds the hook waiting.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(1500);
/// How long after a hook its SIGTERM needs no second look.
const HOOK_TO_SIGNAL: Duration = Duration::from_secs(3);
/// Any workload can pose as a hook, so this far apart are the reads that hooks cause.
const SPACING: Duration = Duration::from_secs(1);

pub struct HandoverCheck {
    cluster: Cluster,
    /// When the latest check for a hook began. It is locked for as long as that runs.
    hook_began: tokio::sync::Mutex<Option<Instant>>,
    /// The hooks that called before that check began share its answer.
    hook_answer: std::sync::Mutex<Option<Answer>>,
}

#[derive(Clone, Copy)]
struct Answer {
    began: Instant,
    ended: Instant,
    next_process: Option<NextProcess>,
}

impl HandoverCheck {
    pub(super) fn new(cluster: Cluster) -> Self {
        Self {
            cluster,
            hook_began: Default::default(),
            hook_answer: Default::default(),
        }
    }

    /// Who will take the datapath over, by reads that begin after this call. In any doubt
    /// nobody will.
    pub async fn next_process(&self, trigger: Trigger) -> Option<NextProcess> {
        let (client, name) = (
            self.cluster.client.as_ref()?,
            self.cluster.options.pod.as_ref()?,
        );
        if self.cluster.facts().pod_deleted && !self.cluster.options.host_network {
            return None;
        }
        let called = Instant::now();
        if trigger == Trigger::Signal {
            let is_recent = |answer: Answer| {
                answer.next_process.is_some() && answer.ended.elapsed() < HOOK_TO_SIGNAL
            };
            let hook_agrees = self.hook_answer().is_some_and(is_recent);
            return self.find_next_process(client, name, hook_agrees).await;
        }
        let mut last_began = self.hook_began.lock().await;
        if let Some(answer) = self.hook_answer().filter(|answer| answer.began >= called) {
            return answer.next_process;
        }
        sleep_until(last_began.map_or(called, |began| began + SPACING)).await;
        let began = *last_began.insert(Instant::now());
        let next_process = self.find_next_process(client, name, false).await;
        let ended = Instant::now();
        *self.hook_answer() = Some(Answer {
            began,
            ended,
            next_process,
        });
        next_process
    }

    /// Whether the Pod is deleted and takes its network namespace with it, so that no process
    /// can follow. In any doubt it does not.
    pub async fn network_goes(&self) -> bool {
        let (Some(client), Some(name)) = (&self.cluster.client, &self.cluster.options.pod) else {
            return false;
        };
        // A signal can outrun the watch.
        let is_deleted = async {
            let pod = timeout(
                LEAST_TIME,
                read::<Pod>(Api::default_namespaced(client.clone()), name),
            )
            .await;
            matches!(pod, Ok(Ok(pod)) if pod.metadata.deletion_timestamp.is_some())
        };
        !self.cluster.options.host_network
            && (self.cluster.facts().pod_deleted
                || is_deleted.await
                || self.cluster.facts().pod_deleted)
    }

    fn hook_answer(&self) -> MutexGuard<'_, Option<Answer>> {
        self.hook_answer
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    async fn find_next_process(
        &self,
        client: &Client,
        name: &str,
        looked_before: bool,
    ) -> Option<NextProcess> {
        let looks = async {
            let verdict = self.look(client, name).await?;
            if verdict == Verdict::Restart && !looked_before {
                sleep(SECOND_LOOK_AFTER).await;
                return self.look(client, name).await;
            }
            Ok(verdict)
        };
        let limit = self.cluster.facts().drain_by.map_or(TIME_LIMIT, |end| {
            let left = end.saturating_duration_since(Instant::now().into_std());
            left.clamp(LEAST_TIME, TIME_LIMIT)
        });
        let verdict = timeout(limit, looks).await;
        match verdict.unwrap_or_else(|_| Err(Error::Silent.to_string())) {
            Ok(Verdict::NewImage | Verdict::Restart) => Some(NextProcess::Container),
            Ok(Verdict::Replacement) => Some(NextProcess::Pod),
            Err(doubt) => {
                info!("no handover: {doubt}");
                None
            }
        }
    }

    async fn look(&self, client: &Client, name: &str) -> Result<Verdict, Doubt> {
        let pod: Pod = read(Api::default_namespaced(client.clone()), name).await?;
        if (self.cluster.pod.uid.get()).is_some_and(|uid| *uid != pod.uid().unwrap_or_default()) {
            return Err("another Pod has taken this one's name".into());
        }
        let node = read::<Node>(Api::all(client.clone()), &pod.spec.node_name);
        if pod.metadata.deletion_timestamp.is_none() {
            let has_new_image = self.cluster.pod.images.have_just_changed(&pod);
            return verdict::of_a_living_pod(&pod, has_new_image, node.await);
        }
        if !self.cluster.options.host_network {
            return Err("the Pod is deleted, and its network goes with it".into());
        }
        let owner = pod.controller("DaemonSet");
        let owner = owner.ok_or("the Pod is deleted, and belongs to no DaemonSet")?;
        let (node, set, namespace) = tokio::try_join!(
            node,
            read(Api::default_namespaced(client.clone()), &owner.name),
            read(Api::all(client.clone()), client.default_namespace()),
        )?;
        verdict::of_a_deleted_pod(&pod, &node, &set, &namespace)
    }
}

async fn read<K: Object>(api: Api<K>, name: &str) -> Result<K, Doubt> {
    let kind = K::kind(&());
    match api.get_opt(name).await.map_err(Error::from) {
        Ok(Some(object)) => Ok(object),
        Ok(None) => Err(format!("{kind} {name} is gone")),
        Err(cause) => Err(format!("cannot read {kind} {name}: {cause}")),
    }
}
