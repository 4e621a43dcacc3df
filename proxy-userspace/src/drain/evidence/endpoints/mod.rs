//! The endpoint watch: what a drain needs from the API to use witnesses. It runs only in a drain.
//!
//! The witnesses' DaemonSet is read first, and without one nothing else is. Then `watches` feed
//! Services and slices into `routing`, which applies `matching` and `withdrawal` and says when a
//! marker is due. They feed nodes and witness Pods into the `node_list`. The drain holds a `handle`.

mod handle;
mod matching;
mod node_list;
pub mod objects;
pub mod routing;
#[cfg(test)]
mod tests;
mod watches;
mod withdrawal;

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::FusedFuture};
pub use handle::EndpointWatch;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client, runtime::watcher};
use node_list::Placement;
use tokio::{sync::watch, time::sleep};
use watches::Watches;

use super::marker::{MarkerPorts, Publisher};
use crate::{
    drain::decision::cluster_view::{ClusterView, WatchRequest},
    k8s::{
        Cluster,
        api::Outage,
        objects::Object,
        pod,
        watch::{Options, Table, Watch},
    },
};

pub const LOSS: &str = "witnesses cannot clear the drain";
/// A Node can take tens of kilobytes, and a page is held whole while it is parsed.
const PAGE: u32 = 250;
/// A Service's spec can undo a withdrawal too, and a drain writes nothing that would test that
/// watch. So if it has been silent for longer, a marker is verified only after a new list.
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// How long a drain waits to learn whether there are witnesses.
const FIRST_ANSWER: Duration = Duration::from_secs(2);

/// This Pod, and the names of what its release has for witnesses.
#[derive(Clone)]
pub struct Environment {
    pub client: Client,
    pub daemon_set: String,
    pub marker_service: String,
    pub node: String,
    pub pod: String,
    pub own: Arc<pod::OwnPod>,
    /// [`MAX_SILENCE`], but in tests.
    max_silence: Duration,
}

impl Environment {
    fn of(cluster: &Cluster) -> Result<Self, &'static str> {
        let options = cluster.options.clone();
        Ok(Self {
            client: cluster.client.clone().ok_or("there is no Kubernetes API")?,
            daemon_set: (options.witness_daemon_set).ok_or("--witness-daemon-set is not set")?,
            marker_service: (options.marker_service).ok_or("--marker-service is not set")?,
            node: options.node.ok_or("NODE_NAME is not set")?,
            pod: options.pod.ok_or("POD_NAME is not set")?,
            own: cluster.pod.clone(),
            max_silence: MAX_SILENCE,
        })
    }

    /// A drain has no time to lose, so its watches are retried within 1 s, or 5 s if refused.
    fn watch<K: Object, D: Send + 'static>(
        &self,
        scope: fn(Client) -> Api<K>,
        config: watcher::Config,
        digest: impl Fn(K) -> D + Clone + Send + Sync + 'static,
    ) -> Watch<D> {
        let options = Options {
            config: config.page_size(PAGE),
            backoff: (Duration::from_millis(50), Duration::from_millis(2500)),
            max_pause_while_down: Duration::from_secs(1),
        };
        let outage = Outage::of(format!("watch {}", K::plural(&())), LOSS);
        Watch::new(&self.client, scope, options, outage, digest)
    }
}

/// Keeps `out` up to date until the sender of `requests` is dropped.
async fn run(
    env: Environment,
    mut requests: watch::Receiver<WatchRequest>,
    ports: MarkerPorts,
    out: watch::Sender<ClusterView>,
) {
    let mut publisher = Publisher::new(env.clone(), ports);
    let named = watcher::Config::default().fields(&format!("metadata.name={}", env.daemon_set));
    let digest = |daemon_set: DaemonSet| Placement::of(&daemon_set);
    let mut daemon_sets = env.watch(Api::default_namespaced, named, digest);
    let mut placements = Table::new();
    let mut request = requests.borrow_and_update().clone();
    let mut watches: Option<Watches> = None;
    let mut first_answer = pin!(sleep(FIRST_ANSWER).fuse());
    loop {
        let work = async {
            match &mut watches {
                Some(watches) => watches.run(&request, &mut publisher, &out).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            never = work => match never {},
            event = daemon_sets.next() => drop(event.apply_to(&mut placements)),
            () = &mut first_answer, if !daemon_sets.is_synced() => {}
            changed = requests.changed() => match changed {
                Ok(()) => request = requests.borrow_and_update().clone(),
                Err(_) => break,
            },
        }
        let Some(placement) = placements.get(&env.daemon_set) else {
            publisher.void();
            watches = None;
            let cause = match daemon_sets.trouble() {
                _ if daemon_sets.is_synced() => {
                    format!("there is no DaemonSet {}", env.daemon_set)
                }
                Some(trouble) => trouble.into(),
                None if first_answer.is_terminated() => "the API server does not answer".into(),
                None => continue,
            };
            publish_view(&out, ClusterView::Unavailable(cause));
            continue;
        };
        if !(watches.as_ref()).is_some_and(|watches| watches.fits(placement, &request)) {
            publisher.void();
            watches = Some(Watches::new(&env, placement, &request));
        }
    }
    drop((watches, daemon_sets));
    publisher.close().await;
}

/// Wakes the drain only for news.
fn publish_view(out: &watch::Sender<ClusterView>, view: ClusterView) {
    out.send_if_modified(|published| {
        let is_news = *published != view;
        *published = view;
        is_news
    });
}
