//! Finds a ready proxy on another, healthy node, while this node is cordoned or leaving.
//!
//! One is enough. So the search reads a page of Pods at a time and a few of their nodes, and then
//! watches the one pair that it found. Its cost does not grow with the cluster. In any doubt there
//! is no replacement, and this proxy keeps serving.

use std::{convert::Infallible, time::Duration};

use kube::api::ListParams;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::k8s::{
    Cluster, Facts,
    api::{Api, Error, Outage, jittered},
    follower::{Follower, Sight},
    objects::{Node, Object, Pod},
};

const LOSS: &str = "this proxy keeps serving on its cordoned node";
const PODS_A_ROUND: u32 = 32;
const NODES_A_ROUND: usize = 4;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// The longest pause between rounds, in a group that fits one page and in a larger one.
const PAUSE_AMONG_FEW: Duration = Duration::from_secs(5);
const PAUSE_AMONG_MANY: Duration = Duration::from_secs(60);
/// Stale news of a peer could leave a Service with no endpoint, so these watches are short.
const WATCH_SPAN: Duration = Duration::from_secs(30);

pub async fn follow(cluster: Cluster) {
    let (Some(api), Some(node)) = (cluster.api.clone(), &cluster.options.node) else {
        return;
    };
    // Where turning unready resets connections, the drain that follows an eviction does less harm.
    let sheds = |facts: &Facts| {
        (facts.node_cordoned || facts.node_leaving) && !facts.service_proxy.resets_unready
    };

    let Some(peers) = &cluster.options.peer_selector else {
        cluster.until(sheds).await;
        return warn!("--peer-selector is not set, so {LOSS}");
    };
    let elsewhere = format!("spec.nodeName!={node},status.phase=Running");
    let params = ListParams::default().labels(peers).fields(&elsewhere);
    let mut search = Search {
        api,
        params: params.limit(PODS_A_ROUND),
        outage: Outage::of("look for other proxies".into(), LOSS),
    };
    let publish = |found| cluster.set_has_replacement(found);
    loop {
        cluster.until(sheds).await;
        tokio::select! {
            never = search.run(&publish) => match never {},
            _ = cluster.until(|facts| !sheds(facts)) => {}
        }
        publish(false);
    }
}

struct Search {
    api: Api,
    /// With the place of the next page.
    params: ListParams,
    outage: Outage,
}

impl Search {
    async fn run(&mut self, publish: &(impl Fn(bool) + Sync)) -> Infallible {
        let mut pause = FIRST_PAUSE;
        loop {
            let mut is_large = self.params.continue_token.is_some();
            match self.round().await {
                Ok(None) => self.outage.worked(),
                Ok(Some(peer)) => {
                    self.rely_on(&peer, publish).await;
                    pause = FIRST_PAUSE;
                }
                Err(cause) => {
                    self.outage.failed(&cause);
                    is_large = true;
                }
            }
            is_large |= self.params.continue_token.is_some();
            pause = pause.min(match is_large {
                true => PAUSE_AMONG_MANY,
                false => PAUSE_AMONG_FEW,
            });
            sleep(jittered(pause)).await;
            pause *= 2;
        }
    }

    async fn round(&mut self) -> Result<Option<Pod>, Error> {
        let page = self.api.list::<Pod>(&self.params).await;
        // A place expires after some minutes, so any failure starts over.
        self.params.continue_token = None;
        let page = page?;
        self.params.continue_token = page.metadata.next_page.filter(|token| !token.is_empty());
        for peer in candidates(page.items) {
            let node = self.api.get::<Node>(&peer.spec.node_name).await?;
            if node.is_some_and(|node| node.is_healthy()) {
                return Ok(Some(peer));
            }
        }
        Ok(None)
    }

    /// Counts on `peer` for as long as it and its node are seen to be fit.
    async fn rely_on(&mut self, peer: &Pod, publish: &(impl Fn(bool) + Sync)) {
        let (name, node) = (&peer.metadata.name, &peer.spec.node_name);
        let is_fit = |pod: &Pod| pod.takes_traffic() && pod.metadata.uid == peer.metadata.uid;
        self.outage.worked();
        info!("Pod {name} on {node} is ready, so new connections can go there");
        publish(true);
        tokio::select! {
            () = self.while_seen(name, is_fit) => {}
            () = self.while_seen(node, Node::is_healthy) => {}
        }
        publish(false);
        info!("no longer counting on Pod {name}");
    }

    async fn while_seen<T: Object>(&self, name: &str, is_fit: impl Fn(&T) -> bool) {
        let mut follower = Follower::new(self.api.clone(), name, LOSS).renewing_within(WATCH_SPAN);
        while let Sight::Read(Some(object)) | Sight::Changed(Some(object)) = follower.next().await
            && is_fit(&object)
        {}
    }
}

/// A few Pods that take traffic, each on another node. Chance spreads the watches over the peers,
/// and lets the next round try others.
fn candidates(mut pods: Vec<Pod>) -> Vec<Pod> {
    pods.retain(Pod::takes_traffic);
    pods.sort_by(|a, b| a.spec.node_name.cmp(&b.spec.node_name));
    pods.dedup_by(|a, b| a.spec.node_name == b.spec.node_name);
    fastrand::shuffle(&mut pods);
    pods.truncate(NODES_A_ROUND);
    pods
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_round_asks_about_few_nodes_and_rounds_reach_every_one_with_a_ready_proxy() {
        fastrand::seed(1);
        let pod = |n: u32| {
            let status = if n % 16 < 10 { "True" } else { "False" };
            let pod = serde_json::json!({
                "spec": {"nodeName": (n % 16).to_string()},
                "status": {"conditions": [{"type": "Ready", "status": status}]},
            });
            serde_json::from_value(pod).unwrap()
        };
        let mut asked = BTreeSet::new();
        for _ in 0..30 {
            let round = candidates((0..PODS_A_ROUND).map(pod).collect());
            let nodes: BTreeSet<_> = round.into_iter().map(|pod| pod.spec.node_name).collect();
            assert_eq!(nodes.len(), NODES_A_ROUND);
            asked.extend(nodes);
        }
        assert_eq!(asked, (0..10).map(|n| n.to_string()).collect());
    }
}
