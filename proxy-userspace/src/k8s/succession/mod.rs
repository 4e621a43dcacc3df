//! Finds out, as the gateway is told to stop, whether anyone will take its data plane over.
//!
//! This file reads the API, `verdict` decides, and `placement` knows where a DaemonSet puts Pods.

mod placement;
#[cfg(test)]
mod tests;
mod verdict;

use std::time::Duration;

use placement::{DaemonSet, Namespace};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::info;
use verdict::{Doubt, Verdict};

use super::{
    Cluster,
    api::{Api, Error},
    objects::{Node, Object, Pod},
};
use crate::model::handover::Heir;

const TIME_LIMIT: Duration = Duration::from_secs(5);
/// For a Pod whose grace period is all but over.
const LEAST_TIME: Duration = Duration::from_secs(1);
/// kubelet reports a node's shutdown while it stops the Pods, and not before. The pause also
/// outlasts the 1 s that a hard eviction gives the hook, so that its SIGTERM finds the hook waiting.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(1500);
/// How long after a hook its SIGTERM needs no second look.
const HOOK_TO_SIGNAL: Duration = Duration::from_secs(3);
/// Any workload can pose as a hook, so this far apart are the inquiries that they cause.
const SPACING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Asker {
    Hook,
    Signal,
}

/// The latest inquiry of a hook. Those who called before it began share its answer.
#[derive(Default)]
pub(super) struct Inquiries {
    began: Mutex<Option<Instant>>,
    answer: std::sync::Mutex<Option<Answer>>,
}

#[derive(Clone, Copy)]
struct Answer {
    began: Instant,
    ended: Instant,
    heir: Option<Heir>,
}

impl Inquiries {
    fn answer(&self) -> std::sync::MutexGuard<'_, Option<Answer>> {
        (self.answer.lock()).unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl Cluster {
    /// Who will take the data plane over, by reads that begin after this call. In any doubt
    /// nobody will.
    pub async fn heir(&self, asker: Asker) -> Option<Heir> {
        let (api, name) = (self.api.as_ref()?, self.options.pod.as_ref()?);
        if self.facts().pod_deleted && !self.options.host_network {
            return None;
        }
        let (called, inquiries) = (Instant::now(), &self.inquiries);
        if asker == Asker::Signal {
            let is_recent = |it: Answer| it.heir.is_some() && it.ended.elapsed() < HOOK_TO_SIGNAL;
            let hook_agrees = inquiries.answer().is_some_and(is_recent);
            return self.inquire(api, name, hook_agrees).await;
        }
        let mut last_began = inquiries.began.lock().await;
        if let Some(answer) = inquiries.answer().filter(|it| it.began >= called) {
            return answer.heir;
        }
        sleep_until(last_began.map_or(called, |it| it + SPACING)).await;
        let began = *last_began.insert(Instant::now());
        let heir = self.inquire(api, name, false).await;
        let ended = Instant::now();
        *inquiries.answer() = Some(Answer { began, ended, heir });
        heir
    }

    /// Whether the Pod is deleted and takes its network namespace with it, so that there can be no
    /// heir. In any doubt it does not.
    pub async fn network_goes(&self) -> bool {
        let (Some(api), Some(name)) = (&self.api, &self.options.pod) else {
            return false;
        };
        // A signal can outrun the watch.
        let is_deleted = async {
            let pod = timeout(LEAST_TIME, read::<Pod>(api, name)).await;
            matches!(pod, Ok(Ok(pod)) if pod.metadata.deletion_timestamp.is_some())
        };
        !self.options.host_network
            && (self.facts().pod_deleted || is_deleted.await || self.facts().pod_deleted)
    }

    async fn inquire(&self, api: &Api, name: &str, looked_before: bool) -> Option<Heir> {
        let looks = async {
            let verdict = self.look(api, name).await?;
            if verdict == Verdict::Restart && !looked_before {
                sleep(SECOND_LOOK_AFTER).await;
                return self.look(api, name).await;
            }
            Ok(verdict)
        };
        let limit = self.facts().drain_by.map_or(TIME_LIMIT, |end| {
            let left = end.saturating_duration_since(Instant::now().into_std());
            left.clamp(LEAST_TIME, TIME_LIMIT)
        });
        let verdict = timeout(limit, looks).await;
        match verdict.unwrap_or_else(|_| Err(Error::Silent.to_string())) {
            Ok(Verdict::NewImage | Verdict::Restart) => Some(Heir::Container),
            Ok(Verdict::Replacement) => Some(Heir::Pod),
            Err(doubt) => {
                info!("no handover: {doubt}");
                None
            }
        }
    }

    async fn look(&self, api: &Api, name: &str) -> Result<Verdict, Doubt> {
        let pod: Pod = read(api, name).await?;
        if (self.pod.uid.get()).is_some_and(|uid| *uid != pod.metadata.uid) {
            return Err("another Pod has taken this one's name".into());
        }
        let node = read::<Node>(api, &pod.spec.node_name);
        if pod.metadata.deletion_timestamp.is_none() {
            let has_new_image = self.pod.images.have_just_changed(&pod);
            return verdict::of_a_living_pod(&pod, has_new_image, node.await);
        }
        if !self.options.host_network {
            return Err("the Pod is deleted, and its network goes with it".into());
        }
        let owner = pod.metadata.controller("DaemonSet");
        let owner = owner.ok_or("the Pod is deleted, and belongs to no DaemonSet")?;
        let (node, set, namespace) = tokio::try_join!(
            node,
            read::<DaemonSet>(api, &owner.name),
            read::<Namespace>(api, &api.namespace),
        )?;
        verdict::of_a_deleted_pod(&pod, &node, &set, &namespace)
    }
}

async fn read<T: Object>(api: &Api, name: &str) -> Result<T, Doubt> {
    match api.get_latest(name).await {
        Ok(Some(object)) => Ok(object),
        Ok(None) => Err(format!("{} {name} is gone", T::KIND)),
        Err(cause) => Err(format!("cannot read {} {name}: {cause}", T::KIND)),
    }
}
