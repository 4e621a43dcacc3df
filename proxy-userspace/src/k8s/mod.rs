//! What a proxy learns from the Kubernetes API. It must work without it too.
//!
//! Each part is a task of its own, and does without the others: `pod`, `node`, `service_proxy` and
//! `config_map`. They `watch` slim `objects` through the client of `api`, and callers see only the
//! latest [`Facts`].

pub mod addresses;
pub mod api;
mod config_map;
pub mod informer;
pub mod lookup;
pub mod networks;
mod node;
pub mod objects;
pub mod pod;
mod retry_after;
pub mod service_proxy;
pub mod watch;

use std::{path::Path, sync::Arc, time::Instant};

use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use tokio::sync::watch::Sender;
use tracing::{info, warn};

use crate::{
    config::{Edit, Edits, Format},
    model::drain::ServiceProxy,
};

/// Who the proxy is in its cluster. A part whose name is missing stays off.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// By default the service account's.
    pub namespace: Option<String>,
    pub pod: Option<String>,
    pub node: Option<String>,
    pub config_map: Option<String>,
    /// A label selector for the Pods that serve the same Services.
    pub peer_selector: Option<String>,
    /// The selectorless Service under which drains publish their markers.
    pub marker_service: Option<String>,
    pub witness_daemon_set: Option<String>,
    /// The network namespace outlives the Pod.
    pub host_network: bool,
}

/// What only the Kubernetes API can tell. Without it, all are false.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    pub pod_deleted: bool,
    /// When a drain of the deleted Pod must end, for its last steps to come before SIGKILL.
    pub drain_by: Option<Instant>,
    /// The node is being deleted, or has the autoscaler's taint.
    pub node_leaving: bool,
    /// The node is cordoned, or otherwise marked for removal.
    pub node_cordoned: bool,
    /// The node is under pressure or not ready, as when kubelet evicts Pods or shuts down.
    pub node_stops_pods: bool,
    /// A proxy on another, healthy node is ready. Looked for only while this node sheds.
    pub has_replacement: bool,
    pub service_proxy: ServiceProxy,
}

impl Facts {
    /// Whether a stop is likely to be kubelet's own, whose grace period the API does not give.
    pub fn grace_is_unknown(&self) -> bool {
        self.node_stops_pods && !self.pod_deleted
    }
}

/// A handle to the proxy's view of its cluster. Clones share it.
#[derive(Clone)]
pub struct Cluster {
    pub client: Option<Client>,
    pub options: Options,
    facts: Sender<Facts>,
    pub pod: Arc<pod::OwnPod>,
}

impl Cluster {
    /// Sends nothing yet. Needs a tokio runtime.
    pub fn new(options: Options) -> Self {
        Self {
            client: connect(&options),
            options,
            facts: Sender::default(),
            pod: Arc::default(),
        }
    }

    /// Starts to follow the Pod and its node, and returns at once.
    pub fn follow(&self) {
        let Some(client) = &self.client else {
            return;
        };
        match self.options.pod.clone() {
            Some(name) => {
                let (own, facts) = (self.pod.clone(), self.facts.clone());
                tokio::spawn(pod::follow(client.clone(), name, own, facts));
            }
            None => info!(
                "POD_NAME is not set, so {}, nor is an Event left",
                pod::LOSS
            ),
        }
        match self.options.node.clone() {
            Some(name) => {
                tokio::spawn(node::follow(client.clone(), name, self.facts.clone()));
                tokio::spawn(service_proxy::follow(client.clone(), self.facts.clone()));
            }
            None => info!("NODE_NAME is not set, so {}", node::LOSS),
        }
    }

    /// Whether kubelet runs this process, with or without access to the API.
    pub fn is_in_pod(&self) -> bool {
        is_in_pod()
    }

    pub fn facts(&self) -> Facts {
        *self.facts.borrow()
    }

    pub fn set_has_replacement(&self, found: bool) {
        self.facts
            .send_modify(|facts| facts.has_replacement = found);
    }

    /// Waits until the facts are `wanted`, which without the API is for ever.
    pub async fn until(&self, wanted: impl FnMut(&Facts) -> bool) -> Facts {
        // `self` holds a sender, so the wait cannot fail.
        let _ = self.facts.subscribe().wait_for(wanted).await;
        self.facts()
    }

    /// Has the Pod read anew, since a hook or a signal can outrun the watch. However often this is
    /// called, the API server gets one such read a second.
    pub fn recheck_pod(&self) {
        self.pod.recheck.notify_one();
    }

    /// Whether the config is followed through the API.
    pub fn has_config_map(&self) -> bool {
        self.client.is_some() && self.options.config_map.is_some()
    }

    /// Sets a label of the Pod, or removes it.
    pub async fn label_pod(&self, key: &str, value: Option<&str>) -> Result<(), String> {
        let both = self.client.as_ref().zip(self.options.pod.as_ref());
        let (client, name) = both.ok_or("there is no Kubernetes API")?;
        let patch = serde_json::json!({"metadata": {"labels": {key: value}}});
        let pods = Api::<objects::Pod>::default_namespaced(client.clone());
        let patched = pods
            .patch(name, &PatchParams::default(), &Patch::Merge(patch))
            .await;
        patched
            .map(drop)
            .map_err(|cause| api::Error::from(cause).to_string())
    }

    /// The ConfigMap's config, if it is a good one and the API gives it soon. `file`, its mounted
    /// copy, may be older than what a predecessor has programmed.
    pub async fn stored_config<C: Format>(&self, file: &Path) -> Option<C> {
        let (client, name) = (self.client.as_ref()?, self.options.config_map.as_ref()?);
        config_map::read(client, name, file).await
    }

    /// What the API gave an earlier container of this Pod, if the mounted file was behind it.
    pub fn cached_config<C: Format>(&self) -> Option<C> {
        config_map::cached(self.client.as_ref()?, self.options.config_map.as_ref()?)
    }

    /// Adds the ConfigMap's edits to those of `file`, which began as `loaded`. `in_force` is that
    /// config or the stored one.
    pub fn with_config_map<C: Format>(
        &self,
        file: &Path,
        loaded: &Edit<C>,
        in_force: &C,
        edits: Edits<C>,
    ) -> Edits<C> {
        match (&self.client, &self.options.config_map) {
            (Some(client), Some(name)) => {
                config_map::merge(client.clone(), name, file, loaded, in_force, edits)
            }
            _ => edits,
        }
    }
}

fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

fn connect(options: &Options) -> Option<Client> {
    let loss = "going on without the Kubernetes API";
    if !is_in_pod() {
        if options.config_map.is_some() || options.peer_selector.is_some() {
            warn!("{loss}: KUBERNETES_SERVICE_HOST is not set, so this is no Pod");
        }
        return None;
    }
    api::in_cluster(options.namespace.clone())
        .inspect_err(|cause| warn!("{loss}: {cause}"))
        .ok()
}
