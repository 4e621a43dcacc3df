//! A DaemonSet that must have a running Pod of its current template on each of its nodes.
//!
//! Readiness does not count, since a proxy on a cordoned node is unready by design.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::LocalBoxFuture;
use serde::Deserialize;

use super::{Check, Miss, Subject, within};
use crate::k8s::lookup::{Pod, Pods};

pub struct Rollout {
    pub pods: Pods,
    pub name: String,
}

#[derive(Deserialize)]
struct DaemonSet {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Deserialize)]
struct Metadata {
    generation: u64,
}

#[derive(Deserialize)]
struct Spec {
    selector: Selector,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Selector {
    match_labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    observed_generation: u64,
    desired_number_scheduled: usize,
    updated_number_scheduled: usize,
}

impl Rollout {
    async fn look(&self, limit: Duration) -> Result<(), Miss> {
        let set: Option<DaemonSet> = within(limit, self.pods.daemon_set(&self.name)).await?;
        let set = set.ok_or_else(|| Miss::NotYet("there is no such DaemonSet".into()))?;
        let labels = set.spec.selector.match_labels.iter();
        let labels: Vec<_> = labels
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        let mut pods = super::active_pods(&self.pods, &labels.join(","), limit).await?;
        pods.retain(|pod| pod.is_owned_by(&self.name));
        evaluate(&set, &pods).map_err(Miss::NotYet)
    }
}

fn evaluate(
    DaemonSet {
        metadata, status, ..
    }: &DaemonSet,
    pods: &[Pod],
) -> Result<(), String> {
    let wanted = status.desired_number_scheduled;
    let have = status.updated_number_scheduled.min(pods.len());
    if status.observed_generation < metadata.generation {
        Err("its controller has not seen the latest change".into())
    } else if let Some(pod) = pods.iter().find(|pod| !pod.has_started()) {
        Err(format!("Pod {} has not started", pod.name()))
    } else if have < wanted {
        Err(format!("{have} of {wanted} nodes have a current Pod"))
    } else {
        Ok(())
    }
}

impl Check for Rollout {
    fn subject(&self) -> Subject {
        Subject {
            component: format!("DaemonSet {}", self.name),
            url: self.pods.url(),
            goal: "each node runs a current Pod".into(),
        }
    }

    fn attempt(&self, limit: Duration) -> LocalBoxFuture<'_, Result<(), Miss>> {
        Box::pin(self.look(limit))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_roll_is_over_when_every_node_has_a_current_pod_that_has_started() {
        let is_over = |observed: u64, updated: u64, started: &[bool]| {
            let set = json!({
                "metadata": {"generation": 2},
                "spec": {"selector": {}},
                "status": {
                    "observedGeneration": observed,
                    "desiredNumberScheduled": 2,
                    "updatedNumberScheduled": updated,
                },
            });
            let pod = |started| json!({"status": {"containerStatuses": [{"started": started}]}});
            let pods: Vec<Pod> = from_value(started.iter().map(pod).collect()).unwrap();
            evaluate(&from_value(set).unwrap(), &pods).is_ok()
        };
        assert!(is_over(2, 2, &[true, true]));
        assert!(!is_over(1, 2, &[true, true]));
        assert!(!is_over(2, 1, &[true, true]));
        assert!(!is_over(2, 2, &[true, false]));
        assert!(!is_over(2, 2, &[true]));
    }
}
