//! Which Pod or Service has which address.
//!
//! Kubernetes gives a deleted object's address to the next one, in any namespace. So a proxy cannot
//! rely on the addresses in its config, which stand still while no operator runs, and watches them
//! itself. The same watch tells which Pod a wrapped flow comes from.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use k8s_openapi::{
    api::core::v1::{Pod, Service},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{watcher, watcher::Event},
};
use serde::{Deserialize, Deserializer};
use tokio::sync::watch;
use tracing::warn;

use super::informer::{self, Watched};
use crate::model::{
    pods::{PodDirectory, Sighting},
    tenancy::{Networks, PodNetworks},
};

/// A page is read whole, and a proxy has little memory to spare.
const PAGE: u32 = 250;

/// By namespace, and then by name.
type Table = HashMap<String, HashMap<String, Vec<IpAddr>>>;

/// A kind of object that has addresses.
pub trait Addressed: Watched {
    fn addresses(&self) -> Vec<IpAddr>;
}

#[derive(Default)]
pub struct AddressWatch {
    state: Mutex<State>,
    /// Counts the changes. The first is the first list.
    changes: watch::Sender<u64>,
}

#[derive(Default)]
struct State {
    objects: Table,
    networks: Arc<PodNetworks>,
    /// The namespaces that have changed since `networks` was made.
    stale: HashSet<String>,
}

impl AddressWatch {
    /// The watch runs until the process ends, and calls `failed` for each of its failures.
    pub fn start<K: Addressed>(client: Client, failed: impl Fn() + Send + 'static) -> Arc<Self> {
        Self::start_with::<K>(client, failed, |_| {})
    }

    fn start_with<K: Addressed>(
        client: Client,
        failed: impl Fn() + Send + 'static,
        also: impl Fn(&Event<K>) + Send + 'static,
    ) -> Arc<Self> {
        let addresses = Arc::<Self>::default();
        let (watch, mut listing) = (addresses.clone(), Table::new());
        let observe = move |event| {
            also(&event);
            watch.observe::<K>(event, &mut listing);
        };
        let config = watcher::Config::default().page_size(PAGE);
        tokio::spawn(informer::run(Api::all(client), config, failed, observe));
        addresses
    }

    /// The same, with the Pod's service account. `None`, with a warning, if there is none.
    /// `also` sees each event first.
    pub fn in_cluster<K: Addressed>(
        also: impl Fn(&Event<K>) + Send + 'static,
    ) -> Option<Arc<Self>> {
        let connect = || anyhow::Ok(Client::try_from(kube::Config::incluster()?)?);
        let client = connect().inspect_err(|cause| {
            warn!("cannot watch the addresses of {}: {cause}", K::plural(&()));
        });
        Some(Self::start_with(client.ok()?, || {}, also))
    }

    /// Whether this object has the address. `None` until the first list.
    pub fn has(&self, namespace: &str, name: &str, address: IpAddr) -> Option<bool> {
        let state = self.state();
        let owned = state
            .objects
            .get(namespace)
            .and_then(|names| names.get(name));
        (self.changes() > 0).then(|| owned.is_some_and(|owned| owned.contains(&address)))
    }

    /// Returns after the first list.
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

    /// `None` until the first list.
    pub fn networks(&self) -> Option<Arc<PodNetworks>> {
        if self.changes() == 0 {
            return None;
        }
        let state = &mut *self.state();
        if !state.stale.is_empty() {
            let PodNetworks { by_namespace, all } = Arc::make_mut(&mut state.networks);
            for namespace in state.stale.drain() {
                match state.objects.get(&namespace) {
                    Some(named) => {
                        by_namespace.insert(namespace, named.values().flatten().copied().collect())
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

    /// `listing` gathers a list, which takes effect only when it is whole.
    pub fn observe<K: Addressed>(&self, event: Event<K>, listing: &mut Table) {
        match event {
            Event::Apply(object) => self.update(&object, object.addresses()),
            Event::Delete(object) => self.update(&object, Vec::new()),
            Event::Init => listing.clear(),
            Event::InitApply(object) => drop(set(listing, &object, object.addresses())),
            Event::InitDone => {
                *self.state() = State {
                    stale: listing.keys().cloned().collect(),
                    networks: Arc::default(),
                    objects: std::mem::take(listing),
                };
                self.changes.send_modify(|count| *count += 1);
            }
        }
    }

    fn update(&self, object: &impl Addressed, addresses: Vec<IpAddr>) {
        let mut state = self.state();
        if set(&mut state.objects, object, addresses) {
            state.stale.extend(object.namespace());
            drop(state);
            self.changes.send_modify(|count| *count += 1);
        }
    }
}

/// Says whether that changed anything.
fn set(table: &mut Table, object: &impl Addressed, addresses: Vec<IpAddr>) -> bool {
    let namespace = object.namespace().unwrap_or_default();
    let named = table.entry(namespace.clone()).or_default();
    let before = match addresses.is_empty() {
        true => named.remove(&object.name_any()),
        false => named.insert(object.name_any(), addresses.clone()),
    };
    if named.is_empty() {
        table.remove(&namespace);
    }
    before.unwrap_or_default() != addresses
}

/// What `allowFrom` needs of a Pod.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Pod)]
pub struct PodIps {
    #[serde(deserialize_with = "identity")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: PodSpec,
    #[serde(default)]
    status: PodStatus,
}

/// Passes over labels, annotations and managed fields, which are most of the metadata.
fn identity<'de, D: Deserializer<'de>>(metadata: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Identity {
        namespace: Option<String>,
        name: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
    }
    let identity = Identity::deserialize(metadata)?;
    Ok(ObjectMeta {
        namespace: identity.namespace,
        name: identity.name,
        uid: identity.uid,
        resource_version: identity.resource_version,
        ..ObjectMeta::default()
    })
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub host_network: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
}

#[derive(Clone, Debug, Deserialize)]
struct PodIp {
    ip: String,
}

impl PodStatus {
    fn has_finished(&self) -> bool {
        matches!(&*self.phase, "Succeeded" | "Failed")
    }

    fn shown_addresses(&self) -> Vec<IpAddr> {
        parse(self.pod_ips.iter().map(|entry| &entry.ip)).collect()
    }

    /// An ended Pod still shows an address that may be another's by now.
    pub fn held_addresses(&self) -> Vec<IpAddr> {
        match self.has_finished() {
            true => Vec::new(),
            false => self.shown_addresses(),
        }
    }
}

impl PodIps {
    /// Keeps the directory in step with a watch.
    pub fn record(event: &Event<Self>, directory: &PodDirectory) {
        let (pod, is_deleted) = match event {
            Event::Apply(pod) | Event::InitApply(pod) => (pod, false),
            Event::Delete(pod) => (pod, true),
            Event::Init => return directory.begin_list(),
            Event::InitDone => return directory.end_list(Instant::now()),
        };
        let Some(uid) = pod
            .metadata
            .uid
            .as_deref()
            .filter(|_| !pod.spec.host_network)
        else {
            return;
        };
        let sighting = Sighting {
            uid,
            namespace: pod.metadata.namespace.as_deref().unwrap_or_default(),
            name: pod.metadata.name.as_deref().unwrap_or_default(),
            addresses: pod.status.shown_addresses(),
            has_ended: is_deleted || pod.status.has_finished(),
        };
        directory.note(sighting, Instant::now());
    }
}

impl Addressed for PodIps {
    /// A node's address is shared with whatever else runs there.
    fn addresses(&self) -> Vec<IpAddr> {
        if self.spec.host_network {
            return Vec::new();
        }
        self.status.held_addresses()
    }
}

/// The addresses of a Service.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Service)]
pub struct ClusterIps {
    #[serde(deserialize_with = "identity")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: ServiceSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct ServiceSpec {
    #[serde(default, rename = "clusterIPs")]
    cluster_ips: Vec<String>,
}

impl Addressed for ClusterIps {
    fn addresses(&self) -> Vec<IpAddr> {
        parse(&self.spec.cluster_ips).collect()
    }
}

/// Passes over host names, and the `None` of a headless Service.
pub fn parse<'a>(texts: impl IntoIterator<Item = &'a String>) -> impl Iterator<Item = IpAddr> {
    (texts.into_iter()).filter_map(|text| Some(text.parse::<IpAddr>().ok()?.to_canonical()))
}

#[cfg(test)]
mod tests {
    use proxy_common::tunnel::PodId;
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_pod_with_a_network_of_its_own_that_has_not_ended_is_a_client() {
        let addresses = |phase: &str, host_network: bool| {
            let status = json!({"phase": phase, "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]});
            let pod =
                json!({"metadata": {}, "spec": {"hostNetwork": host_network}, "status": status});
            serde_json::from_value::<PodIps>(pod).unwrap().addresses()
        };
        assert_eq!(addresses("Pending", false).len(), 2);
        assert_eq!(addresses("Running", true).len(), 0);
        assert_eq!(addresses("Succeeded", false).len(), 0);
    }

    #[test]
    fn a_pod_has_ended_once_it_has_finished_or_is_gone_and_not_while_it_terminates() {
        let has_ended = |phase: &str, event: fn(PodIps) -> Event<PodIps>| {
            let metadata = json!({"uid": "u", "deletionTimestamp": "2030-01-01T00:00:00Z"});
            let pod = json!({"metadata": metadata, "status": {"phase": phase}});
            let directory = PodDirectory::default();
            PodIps::record(&event(serde_json::from_value(pod).unwrap()), &directory);
            directory.has_ended(PodId::of("u"), [10, 0, 0, 1].into())
        };
        assert!(!has_ended("Running", Event::Apply));
        assert!(has_ended("Running", Event::Delete) && has_ended("Failed", Event::InitApply));
    }
}
