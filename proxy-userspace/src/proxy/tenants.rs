//! Checks a plan against the cluster's Pods and Services as they are now.
//!
//! A config names addresses, and Kubernetes hands a deleted object's address on, also to another
//! team. So the proxy watches the objects that its config depends on, and needs no operator for it.

use std::{
    collections::HashSet,
    net::IpAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use kube::runtime::watcher::Event;
use tokio::time::timeout;
use tracing::warn;

use crate::{
    datapath::Plan,
    k8s::addresses::{AddressWatch, Addressed, ClusterIps, PodIps},
    model::{
        forbidden,
        pods::PodDirectory,
        settings::{Config, Service},
        tenancy::{Networks, PodNetworks, Tenancy, Veto},
    },
};

/// How long a config waits for the first list of Pods or Services.
const FIRST_LIST: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Tenants {
    pods: LazyWatch,
    services: LazyWatch,
    /// The watch of the Pods fills it.
    pub directory: PodDirectory,
    /// Packets leave from a node's own network, past the rules that translate ClusterIPs.
    on_a_node: bool,
}

/// It starts with the first config that needs it. Outside a cluster it holds `None`.
#[derive(Default)]
struct LazyWatch(OnceLock<Option<Arc<AddressWatch>>>);

impl LazyWatch {
    fn get(&self) -> Option<&AddressWatch> {
        self.0.get()?.as_deref()
    }

    async fn start<K: Addressed>(&self, also: impl Fn(&Event<K>) + Send + 'static) {
        if self.0.get().is_none()
            && let Some(watch) = self.0.get_or_init(|| AddressWatch::in_cluster(also))
            && timeout(FIRST_LIST, watch.listed()).await.is_err()
        {
            let kind = K::plural(&());
            warn!("the {kind} are not listed yet, so the config's own addresses apply meanwhile");
        }
    }
}

impl Tenants {
    pub fn new(on_a_node: bool) -> Self {
        Self {
            on_a_node,
            ..Self::default()
        }
    }

    pub async fn prepare(&self, config: &Config) {
        let is_ingress = |service: &Service| service.target_service.is_some();
        if config.services.iter().any(is_ingress) {
            self.services.start::<ClusterIps>(|_| {}).await;
        } else if config.tenancy.is_none() && self.on_a_node {
            // A group's config lists the ClusterIPs. Nothing waits here, since they carry nothing.
            (self.services.0).get_or_init(|| AddressWatch::in_cluster::<ClusterIps>(|_| {}));
        }
        let is_egress = config.policies.is_some() || !config.services.iter().all(is_ingress);
        if config.tenancy.is_some() && is_egress {
            let directory = self.directory.clone();
            let record = move |event: &_| PodIps::record(event, &directory);
            self.pods.start(record).await;
        }
    }

    /// Grows whenever [`Self::restrict`] might give another result.
    pub fn changes(&self) -> u64 {
        let watches = [self.pods.get(), self.services.get()].into_iter().flatten();
        watches.map(AddressWatch::changes).sum()
    }

    /// The destinations that no policy may reach, `others` among them.
    pub fn forbidden(
        &self,
        tenancy: Option<&Tenancy>,
        others: impl Iterator<Item = IpAddr>,
    ) -> Networks {
        let pods = self.pods.get().and_then(AddressWatch::networks);
        let mut tenancy = tenancy.cloned().unwrap_or_default();
        let untranslated = [&tenancy.untranslated_networks, &self.untranslated().all]
            .map(Networks::as_slice)
            .concat();
        tenancy.untranslated_networks = untranslated.into_iter().collect();
        forbidden::destinations(&tenancy, &pods.unwrap_or_default(), others)
    }

    /// The ClusterIPs, if no packet of the proxy can reach them.
    fn untranslated(&self) -> Arc<PodNetworks> {
        let services = self.services.get().filter(|_| self.on_a_node);
        services
            .and_then(AddressWatch::networks)
            .unwrap_or_default()
    }

    /// `denied` has the addresses of the names in `deniedTargets`.
    pub fn restrict(&self, plan: &mut Plan, tenancy: Option<&Tenancy>, denied: &HashSet<IpAddr>) {
        let pods = self.pods.get().and_then(AddressWatch::networks);
        if let Some(pods) = &pods {
            admit_pods(plan, pods);
        }
        let pods = pods.unwrap_or_default();
        let (services, cluster_ips) = (self.services.get(), self.untranslated());
        for planned in &mut plan.services {
            let (service, namespace) = (&planned.service, planned.service.namespace());
            let refusal = |&address: &IpAddr| {
                if let Some((watch, name)) = services.zip(service.target_service.as_ref())
                    && watch.has(namespace, name, address) == Some(false)
                {
                    return Some(format!(
                        "{address} is not the ClusterIP of {namespace}/{name}"
                    ));
                }
                let veto = if denied.contains(&address) {
                    Veto::Denied
                } else if cluster_ips.all.contains(address) {
                    Veto::Untranslated
                } else {
                    tenancy?.judge(&service.target, address, &pods).err()?
                };
                Some(format!("{address} {veto}"))
            };
            // One address that may be no target discredits the whole answer.
            if let Some(cause) = planned.addresses.iter().flatten().find_map(refusal) {
                planned.addresses = Err(cause);
            }
        }
    }
}

fn admit_pods(plan: &mut Plan, pods: &PodNetworks) {
    let services = || plan.services.iter().map(|planned| &planned.service);
    let rule_caps = pods.rule_caps(services());
    let lists = Vec::from_iter(services().map(|service| {
        let networks = &service.clients.as_ref()?.networks;
        let most = rule_caps.get(service.namespace()).unwrap_or(&usize::MAX);
        let of_pods = pods.admitted_by(service).flatten().take(*most);
        Some(networks.iter().chain(of_pods).copied().collect())
    }));
    for (planned, list) in plan.services.iter_mut().zip(lists) {
        if list.is_some() {
            planned.service.allow_from = list;
        }
    }
    plan.known_clients.clone_from(&pods.all);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::datapath::PlannedService;

    const CLUSTER_IP: &str = "10.96.0.7";

    fn service(namespace: &str, name: &str) -> ClusterIps {
        let metadata = json!({"namespace": namespace, "name": name});
        let spec = json!({"clusterIPs": [CLUSTER_IP]});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    /// Why `shop:web` is down after these events of the Services, if it is.
    fn refusal(
        on_a_node: bool,
        target_service: Option<&str>,
        events: impl IntoIterator<Item = Event<ClusterIps>>,
    ) -> Option<String> {
        let (tenants, mut listing) = (Tenants::new(on_a_node), Default::default());
        tenants.services.0.get_or_init(|| Some(Arc::default()));
        for event in events {
            tenants.services.get().unwrap().observe(event, &mut listing);
        }
        let entry = json!({"name": "shop:web", "target": CLUSTER_IP, "ports": [{"listenPort": 1}]});
        let text = json!({"version": "v1", "services": [entry]}).to_string();
        let mut config = crate::config::parse("test", text.as_bytes()).unwrap();
        config.services[0].target_service = target_service.map(str::to_owned);
        let mut plan = Plan::default();
        plan.services.push(PlannedService {
            service: config.services.remove(0),
            addresses: Ok(vec![CLUSTER_IP.parse().unwrap()]),
        });
        tenants.restrict(&mut plan, None, &HashSet::new());
        plan.services.remove(0).addresses.err()
    }

    fn listed() -> Vec<Event<ClusterIps>> {
        vec![Event::InitApply(service("shop", "web")), Event::InitDone]
    }

    #[test]
    fn a_cluster_ip_is_a_target_only_while_its_service_has_it() {
        assert_eq!(refusal(false, Some("web"), []), None);
        assert_eq!(refusal(false, Some("web"), listed()), None);
        for next in [None, Some(("rival", "web")), Some(("shop", "admin"))] {
            let mut events = listed();
            events.push(Event::Delete(service("shop", "web")));
            events.extend(next.map(|(namespace, name)| Event::Apply(service(namespace, name))));
            let cause = refusal(false, Some("web"), events).unwrap();
            assert_eq!(cause, "10.96.0.7 is not the ClusterIP of shop/web");
        }
    }

    #[test]
    fn on_a_node_a_cluster_ip_is_down_and_any_other_address_is_not() {
        let cause = refusal(true, None, listed()).unwrap();
        assert_eq!(Veto::ending(&cause), Some(Veto::Untranslated));
        assert_eq!(refusal(true, None, [Event::InitDone]), None);
        assert_eq!(refusal(false, None, listed()), None);
    }
}
