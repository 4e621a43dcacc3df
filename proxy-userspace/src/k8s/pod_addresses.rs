//! Which namespace's Pod has which address. Nothing else of a Pod is kept.
//!
//! The operator and each proxy of an egress group follow this for themselves, so a proxy admits
//! the right Pods while no operator runs.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures_util::StreamExt;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher, watcher::Event},
};
use serde::{Deserialize, Deserializer};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::model::tenancy::{Networks, PodNetworks};

/// A page is read whole, and a proxy has little memory to spare.
const PAGE: u32 = 250;

/// By namespace, and then by Pod.
type Table = HashMap<String, HashMap<String, Vec<IpAddr>>>;

#[derive(Default)]
pub struct PodAddresses {
    state: Mutex<State>,
    /// Counts the changes. The first is the first list.
    changes: watch::Sender<u64>,
}

#[derive(Default)]
struct State {
    pods: Table,
    networks: Arc<PodNetworks>,
    /// The namespaces that have changed since `networks` was made.
    stale: HashSet<String>,
}

impl PodAddresses {
    /// The watch runs until the process ends, and calls `failed` for each of its failures.
    pub fn follow(client: Client, failed: impl Fn() + Send + 'static) -> Arc<Self> {
        let addresses = Arc::<Self>::default();
        tokio::spawn(addresses.clone().watch(client, failed));
        addresses
    }

    /// The same, with the Pod's service account.
    pub fn follow_in_cluster() -> Result<Arc<Self>, String> {
        let config = kube::Config::incluster().map_err(|cause| cause.to_string())?;
        let client = Client::try_from(config).map_err(|cause| cause.to_string())?;
        Ok(Self::follow(client, || {}))
    }

    /// Returns once all Pods have been listed.
    pub async fn listed(&self) {
        // `self` holds the sender, so the wait cannot fail.
        let _ = self.subscribe().wait_for(|count| *count > 0).await;
    }

    pub fn subscribe(&self) -> watch::Receiver<u64> {
        self.changes.subscribe()
    }

    /// Grows with each change.
    pub fn changes(&self) -> u64 {
        *self.changes.borrow()
    }

    /// `None` until the Pods have been listed.
    pub fn networks(&self) -> Option<Arc<PodNetworks>> {
        if self.changes() == 0 {
            return None;
        }
        let state = &mut *self.state();
        if !state.stale.is_empty() {
            let PodNetworks { by_namespace, all } = Arc::make_mut(&mut state.networks);
            for namespace in state.stale.drain() {
                match state.pods.get(&namespace) {
                    Some(pods) => {
                        by_namespace.insert(namespace, pods.values().flatten().copied().collect())
                    }
                    None => by_namespace.remove(&namespace),
                };
            }
            let each = by_namespace.values().flat_map(Networks::as_slice);
            *all = each.copied().collect();
        }
        Some(state.networks.clone())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn watch(self: Arc<Self>, client: Client, failed: impl Fn()) {
        let config = watcher::Config::default().page_size(PAGE);
        let mut events = pin!(watcher(Api::<ClientPod>::all(client), config).default_backoff());
        let (mut listing, mut failing) = (Table::new(), false);
        while let Some(event) = events.next().await {
            // Each attempt begins with `Init`, whether it will work or not.
            if !matches!(event, Ok(Event::Init) | Err(_)) && std::mem::take(&mut failing) {
                info!("can watch the Pods' addresses again");
            }
            match event {
                Ok(Event::Apply(pod)) => self.note(&pod, pod.addresses()),
                Ok(Event::Delete(pod)) => self.note(&pod, None),
                Ok(Event::Init) => listing.clear(),
                Ok(Event::InitApply(pod)) => drop(set(&mut listing, &pod, pod.addresses())),
                Ok(Event::InitDone) => self.replace(std::mem::take(&mut listing)),
                Err(cause) => {
                    failed();
                    if !std::mem::replace(&mut failing, true) {
                        warn!("cannot watch the Pods' addresses: {cause}");
                    }
                }
            }
        }
    }

    fn replace(&self, pods: Table) {
        *self.state() = State {
            stale: pods.keys().cloned().collect(),
            networks: Arc::default(),
            pods,
        };
        self.changes.send_modify(|count| *count += 1);
    }

    fn note(&self, pod: &ClientPod, addresses: Option<Vec<IpAddr>>) {
        let mut state = self.state();
        if set(&mut state.pods, pod, addresses) {
            state.stale.extend(pod.namespace());
            drop(state);
            self.changes.send_modify(|count| *count += 1);
        }
    }
}

/// Says whether that changed anything.
fn set(table: &mut Table, pod: &ClientPod, addresses: Option<Vec<IpAddr>>) -> bool {
    let namespace = pod.namespace().unwrap_or_default();
    let pods = table.entry(namespace.clone()).or_default();
    let before = match addresses.clone() {
        Some(addresses) => pods.insert(pod.name_any(), addresses),
        None => pods.remove(&pod.name_any()),
    };
    if pods.is_empty() {
        table.remove(&namespace);
    }
    before != addresses
}

/// What `allowFrom` needs of a Pod.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Pod)]
struct ClientPod {
    #[serde(deserialize_with = "identity")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

/// Passes over labels, annotations and managed fields, which are most of a Pod's metadata.
fn identity<'de, D: Deserializer<'de>>(metadata: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Identity {
        namespace: Option<String>,
        name: Option<String>,
        resource_version: Option<String>,
    }
    Identity::deserialize(metadata).map(|it| ObjectMeta {
        namespace: it.namespace,
        name: it.name,
        resource_version: it.resource_version,
        ..ObjectMeta::default()
    })
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    host_network: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
}

#[derive(Clone, Debug, Deserialize)]
struct PodIp {
    ip: String,
}

impl ClientPod {
    /// An ended Pod still shows an address that may be another's by now, and a node's address is
    /// shared with whatever else runs there.
    fn addresses(&self) -> Option<Vec<IpAddr>> {
        if self.spec.host_network || matches!(&*self.status.phase, "Succeeded" | "Failed") {
            return None;
        }
        let parsed = self
            .status
            .pod_ips
            .iter()
            .filter_map(|it| it.ip.parse().ok());
        Some(Vec::from_iter(parsed.map(|it: IpAddr| it.to_canonical()))).filter(|it| !it.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_pod_with_a_network_of_its_own_that_has_not_ended_is_a_client() {
        let addresses = |phase: &str, host_network: bool| {
            let status = json!({"phase": phase, "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]});
            let pod =
                json!({"metadata": {}, "spec": {"hostNetwork": host_network}, "status": status});
            serde_json::from_value::<ClientPod>(pod)
                .unwrap()
                .addresses()
        };
        assert_eq!(addresses("Pending", false).unwrap().len(), 2);
        assert_eq!(addresses("Running", true), None);
        assert_eq!(addresses("Succeeded", false), None);
    }
}
