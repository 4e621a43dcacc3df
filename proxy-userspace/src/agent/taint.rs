//! Lifts the taint that keeps Pods off a new node until the agent is ready there.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::{sync::watch, time::sleep};
use tracing::info;

use super::{
    health::Health,
    view::{OwnNode, View},
};
use crate::{k8s::api, net::outage::Outage};

const KEY: &str = "outfall.dev/agent-not-ready";
const LOOK: Duration = Duration::from_millis(500);

/// It runs until the process ends, since the taint may come at any time.
pub async fn lift(client: Client, name: String, view: watch::Receiver<View>, health: Arc<Health>) {
    let nodes = Api::<Node>::all(client);
    let mut outage = Outage::of(format!("lift the taint {KEY}"), "Pods stay off this node");
    loop {
        let was_ready = health.readiness().is_ok();
        // This also gives the runtime the time to load its new config.
        sleep(LOOK).await;
        let patch = view.borrow().own_node.values().find_map(|node| patch(node));
        let Some(patch) = patch.filter(|_| was_ready && health.readiness().is_ok()) else {
            continue;
        };
        match nodes
            .patch(&name, &PatchParams::default(), &Patch::Merge(patch))
            .await
        {
            Ok(_) => {
                outage.worked();
                info!("lifted the taint {KEY}");
            }
            // The watch will bring the newer Node.
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            Err(cause) => outage.failed(&api::Error::from(cause)),
        }
    }
}

/// Taints are replaced as a whole, so the version keeps another's new one from being lost.
fn patch(node: &OwnNode) -> Option<Value> {
    let others = Vec::from_iter(node.taints.iter().filter(|taint| taint.key != KEY));
    (others.len() < node.taints.len()).then(|| {
        json!({"metadata": {"resourceVersion": node.resource_version}, "spec": {"taints": others}})
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_agents_taint_is_lifted_and_only_from_the_version_that_was_seen() {
        let node = |taints: Value| OwnNode {
            resource_version: Some("7".into()),
            taints: serde_json::from_value(taints).unwrap(),
            runtime: String::new(),
        };
        let other = json!({"key": "gpu", "value": "a", "effect": "NoSchedule"});
        assert_eq!(patch(&node(json!([other]))), None);
        let lifted = json!({"metadata": {"resourceVersion": "7"}, "spec": {"taints": [other]}});
        let tainted = node(json!([{"key": KEY, "effect": "NoExecute"}, other]));
        assert_eq!(patch(&tainted), Some(lifted));
    }
}
