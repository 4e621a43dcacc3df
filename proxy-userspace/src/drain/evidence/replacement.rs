//! Finds a ready proxy on another, healthy node, while this node is cordoned or leaving.
//!
//! One is enough. So the search reads a page of Pods at a time and a few of their nodes, and then
//! watches the one pair that it found. Its cost does not grow with the cluster. In any doubt there
//! is no replacement, and this proxy keeps serving.

use std::{convert::Infallible, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use kube::{
    Api, Client, ResourceExt,
    api::{GetParams, ListParams},
};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::k8s::{
    Cluster, Facts,
    api::{Error, Outage},
    objects::{Node, Object, Pod},
    watch::{ObjectEvent, Watch},
};

const LOSS: &str = "this proxy keeps serving on its cordoned node";
const PODS_A_ROUND: u32 = 32;
const NODES_A_ROUND: usize = 4;
/// With its jitter, the pause between rounds grows from a second to a minute.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(Duration::from_secs(30))
    .with_jitter()
    .without_max_times();
/// The longest pause in a group that fits one page.
const PAUSE_AMONG_FEW: Duration = Duration::from_secs(5);
/// A stale view of a peer could leave a Service with no endpoint, so these watches are short.
const WATCH_SECONDS: u32 = 25;

pub async fn follow(cluster: Cluster) {
    let (Some(client), Some(node)) = (cluster.client.clone(), &cluster.options.node) else {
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
        client,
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
    client: Client,
    /// With the token for the next page.
    params: ListParams,
    outage: Outage,
}

impl Search {
    async fn run(&mut self, publish: &(impl Fn(bool) + Sync)) -> Infallible {
        let mut pauses = BACKOFF.build();
        loop {
            let mut is_large = self.params.continue_token.is_some();
            match self.round().await {
                Ok(None) => self.outage.worked(),
                Ok(Some(peer)) => {
                    self.rely_on(&peer, publish).await;
                    pauses = BACKOFF.build();
                }
                Err(cause) => {
                    self.outage.failed(&cause);
                    is_large = true;
                }
            }
            is_large |= self.params.continue_token.is_some();
            let pause = pauses.next().unwrap_or(PAUSE_AMONG_FEW);
            sleep(if is_large {
                pause
            } else {
                pause.min(PAUSE_AMONG_FEW)
            })
            .await;
        }
    }

    async fn round(&mut self) -> Result<Option<Pod>, Error> {
        let pods = Api::<Pod>::default_namespaced(self.client.clone());
        let nodes = Api::<Node>::all(self.client.clone());
        let page = pods.list(&self.params).await;
        // A token expires after some minutes, so any failure starts over.
        self.params.continue_token = None;
        let page = page?;
        self.params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        for peer in candidates(page.items) {
            match nodes
                .get_with(&peer.spec.node_name, &GetParams::any())
                .await
                .map_err(Error::from)
            {
                Ok(node) if node.is_healthy() => return Ok(Some(peer)),
                Ok(_) | Err(Error::Refused { code: 404, .. }) => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(None)
    }

    /// Counts on `peer` for as long as it and its node are seen to be fit.
    async fn rely_on(&mut self, peer: &Pod, publish: &(impl Fn(bool) + Sync)) {
        let (name, node) = (&peer.name_any(), &peer.spec.node_name);
        let is_fit = |pod: &Pod| pod.takes_traffic() && pod.metadata.uid == peer.metadata.uid;
        self.outage.worked();
        info!("Pod {name} on {node} is ready, so new connections can go there");
        publish(true);
        tokio::select! {
            () = self.while_seen(Api::default_namespaced, name, is_fit) => {}
            () = self.while_seen(Api::all, node, Node::is_healthy) => {}
        }
        publish(false);
        info!("no longer counting on Pod {name}");
    }

    async fn while_seen<K: Object>(
        &self,
        scope: fn(Client) -> Api<K>,
        name: &str,
        is_fit: impl Fn(&K) -> bool,
    ) {
        let mut watch = Watch::named(&self.client, scope, name, LOSS, Some(WATCH_SECONDS));
        while let ObjectEvent::Read(Some(object)) | ObjectEvent::Changed(Some(object)) =
            watch.next_version().await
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
