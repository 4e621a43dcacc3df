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
use node_list::Placement;
use tokio::{sync::watch, time::sleep};
use watches::Watches;

use super::marker::{MarkerPorts, Publisher};
use crate::{
    drain::decision::cluster_view::{ClusterView, WatchRequest},
    k8s::{
        Cluster,
        api::Api,
        mirror::{Mirror, Scope, Table},
        pod,
    },
};

pub const LOSS: &str = "witnesses cannot clear the drain";
/// How long a drain waits to learn whether there are witnesses.
const FIRST_ANSWER: Duration = Duration::from_secs(2);

/// This Pod, and the names of what its release has for witnesses.
#[derive(Clone)]
pub struct Environment {
    pub api: Api,
    pub daemon_set: String,
    pub marker_service: String,
    pub node: String,
    pub pod: String,
    pub own: Arc<pod::Own>,
}

impl Environment {
    fn of(cluster: &Cluster) -> Result<Self, &'static str> {
        let options = cluster.options.clone();
        Ok(Self {
            api: cluster.api.clone().ok_or("there is no Kubernetes API")?,
            daemon_set: (options.witness_daemon_set).ok_or("--witness-daemon-set is not set")?,
            marker_service: (options.marker_service).ok_or("--marker-service is not set")?,
            node: options.node.ok_or("NODE_NAME is not set")?,
            pod: options.pod.ok_or("POD_NAME is not set")?,
            own: cluster.pod.clone(),
        })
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
    let scope = Scope::Named(env.daemon_set.clone());
    let mut daemon_sets = Mirror::new(&env.api, scope, Placement::of);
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
            update = daemon_sets.next() => drop(update.apply_to(&mut placements)),
            () = &mut first_answer, if !daemon_sets.is_listed() => {}
            changed = requests.changed() => match changed {
                Ok(()) => request = requests.borrow_and_update().clone(),
                Err(_) => break,
            },
        }
        let Some(placement) = placements.get(&env.daemon_set) else {
            publisher.void();
            watches = None;
            let cause = match daemon_sets.trouble() {
                _ if daemon_sets.is_listed() => {
                    format!("there is no DaemonSet {}", env.daemon_set)
                }
                Some(trouble) => trouble.into(),
                None if first_answer.is_terminated() => "the API server does not answer".into(),
                None => continue,
            };
            tell(&out, ClusterView::Unavailable(cause));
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
fn tell(out: &watch::Sender<ClusterView>, view: ClusterView) {
    out.send_if_modified(|told| {
        let is_news = *told != view;
        *told = view;
        is_news
    });
}
