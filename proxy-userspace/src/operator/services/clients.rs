//! The addresses of every namespace's Pods, for `allowFrom`. Nothing else of a Pod is kept.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures_util::StreamExt;
use ipnet::IpNet;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{
    Api, Resource, ResourceExt,
    runtime::{WatchStreamExt, watcher, watcher::Event},
};
use serde::Deserialize;
use tokio::sync::Notify;
use tracing::warn;

use crate::operator::cache::Link;

/// By namespace, and then by Pod.
type Table = HashMap<String, BTreeMap<String, Vec<IpAddr>>>;
/// The addresses of some namespaces' Pods.
pub type Networks = HashMap<String, Vec<IpNet>>;

#[derive(Default)]
pub struct Clients(Mutex<State>);

#[derive(Default)]
struct State {
    pods: Table,
    /// The namespaces last asked about. A change in another is no news.
    of_interest: HashSet<String>,
}

impl Clients {
    /// Returns once all Pods are listed. From then on, `changed` hears of what matters.
    pub async fn start(link: Link, changed: Arc<Notify>) -> Arc<Self> {
        let clients = Arc::<Self>::default();
        tokio::spawn(clients.clone().follow(link, changed.clone()));
        changed.notified().await;
        clients
    }

    pub fn of(&self, namespaces: HashSet<String>) -> Networks {
        let mut state = self.state();
        let networks = namespaces.iter().map(|namespace| {
            let pods = state.pods.get(namespace).into_iter().flatten();
            let hosts = pods.flat_map(|(_, it)| it).map(|it| IpNet::from(*it));
            (namespace.clone(), IpNet::aggregate(&hosts.collect()))
        });
        let networks = networks.collect();
        state.of_interest = namespaces;
        networks
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn follow(self: Arc<Self>, link: Link, changed: Arc<Notify>) {
        let events = watcher(Api::<ClientPod>::all(link.client), Default::default());
        let mut events = pin!(events.default_backoff());
        let mut listing = Table::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Apply(pod)) => self.note(&pod, pod.addresses(), &changed),
                Ok(Event::Delete(pod)) => self.note(&pod, None, &changed),
                Ok(Event::Init) => listing.clear(),
                Ok(Event::InitApply(pod)) => drop(set(&mut listing, &pod, pod.addresses())),
                Ok(Event::InitDone) => {
                    self.state().pods = std::mem::take(&mut listing);
                    changed.notify_one();
                }
                Err(cause) => {
                    link.metrics.count_watch_error("Pod");
                    warn!("cannot watch the Pods for allowFrom: {cause}");
                }
            }
        }
    }

    fn note(&self, pod: &ClientPod, addresses: Option<Vec<IpAddr>>, changed: &Notify) {
        let mut state = self.state();
        let matters = state
            .of_interest
            .contains(&pod.namespace().unwrap_or_default());
        if set(&mut state.pods, pod, addresses) && matters {
            changed.notify_one();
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
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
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
