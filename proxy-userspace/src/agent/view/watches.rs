//! The watches that keep the view current.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use k8s_openapi::api::{
    core::v1::{Namespace, Node, Secret},
    discovery::v1::EndpointSlice,
};
use kube::{
    Api, Client,
    runtime::watcher::{self, Event},
};
use tokio::sync::watch;

use super::{Group, Key, OwnNode, Pod, Policy, Service, Table, View, table::Rows};
use crate::{
    agent::{Options, health::Health},
    k8s::{
        addresses::{self, Addressed, ClusterIps},
        informer::{self, Watched},
        networks::{NodeAddresses, poll_service_cidrs},
    },
    model::capture,
};

/// A page is read whole, and the agent has little memory to spare.
const PAGE: u32 = 100;

#[derive(Clone)]
struct Watches {
    client: Client,
    view: watch::Sender<View>,
    health: Arc<Health>,
}

/// They run until the process ends.
pub fn start(client: &Client, options: &Options, health: Arc<Health>) -> watch::Receiver<View> {
    let (client, view) = (client.clone(), watch::Sender::default());
    let watches = Watches {
        client,
        view,
        health,
    };
    watches.follow_node(&options.node);
    watches.follow_resources(&options.keys_secret);
    watches.follow_networks(&options.dns_service);
    watches.view.subscribe()
}

pub fn named(name: &str) -> watcher::Config {
    all().fields(&format!("metadata.name={name}"))
}

fn all() -> watcher::Config {
    watcher::Config::default().page_size(PAGE)
}

impl Watches {
    fn follow_node(&self, node: &str) {
        self.follow(
            self.everywhere(),
            named(node),
            |view| &mut view.own_node,
            own_node,
        );
        self.follow(
            self.everywhere(),
            all().fields(&format!("spec.nodeName={node}")),
            |view| &mut view.pods,
            |pod, _| Pod::of(pod),
        );
        self.follow(
            self.everywhere(),
            all(),
            |view| &mut view.namespaces,
            |namespace: Namespace, _| Some(namespace.metadata.labels.unwrap_or_default()),
        );
    }

    fn follow_resources(&self, secret: &Key) {
        self.follow(
            self.everywhere(),
            all(),
            |view| &mut view.resources.policies,
            Policy::of_namespace,
        );
        self.follow(
            self.everywhere(),
            all(),
            |view| &mut view.resources.cluster_policies,
            Policy::of_cluster,
        );
        self.follow(
            self.everywhere(),
            all(),
            |view| &mut view.resources.services,
            Service::of,
        );
        self.follow(
            self.everywhere(),
            all(),
            |view| &mut view.resources.groups,
            Group::of,
        );
        let secrets = Api::namespaced(self.client.clone(), &secret.namespace);
        self.follow(
            secrets,
            named(&secret.name),
            |view| &mut view.resources.keys,
            keys,
        );
    }

    fn follow_networks(&self, dns: &Key) {
        self.follow(
            self.everywhere(),
            all(),
            |view| &mut view.networks.nodes,
            node_networks,
        );
        self.follow(
            Api::namespaced(self.client.clone(), "default"),
            named("kubernetes"),
            |view| &mut view.networks.api_servers,
            endpoints,
        );
        self.follow(
            Api::namespaced(self.client.clone(), &dns.namespace),
            named(&dns.name),
            |view| &mut view.networks.dns_service,
            cluster_ips,
        );
        self.follow(
            Api::namespaced(self.client.clone(), &dns.namespace),
            all().labels(&format!("kubernetes.io/service-name={}", dns.name)),
            |view| &mut view.networks.dns_endpoints,
            endpoints,
        );
        tokio::spawn(self.clone().follow_service_ranges());
    }

    /// All Services are watched only where the API shows no ServiceCIDR.
    async fn follow_service_ranges(self) {
        let (sender, mut polled) = watch::channel(Vec::new());
        tokio::spawn(poll_service_cidrs(self.client.clone(), sender));
        let mut watches_services = false;
        while polled.changed().await.is_ok() {
            let cidrs = polled.borrow_and_update().clone();
            if cidrs.is_empty() && !std::mem::replace(&mut watches_services, true) {
                self.follow(
                    self.everywhere(),
                    all(),
                    |view| &mut view.networks.cluster_ips,
                    cluster_ips,
                );
            }
            self.view.send_if_modified(|View { networks, .. }| {
                let rows = [(Key::new("", ""), Arc::new(cidrs))].into();
                networks.service_cidrs.replace(rows)
                    | (!watches_services && networks.cluster_ips.replace(Rows::new()))
            });
        }
    }

    fn everywhere<K: Watched>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    fn follow<K: Watched, D: PartialEq + Send + Sync + 'static>(
        &self,
        api: Api<K>,
        config: watcher::Config,
        table: fn(&mut View) -> &mut Table<D>,
        digest: fn(K, Option<&D>) -> Option<D>,
    ) {
        let (view, health, mut listing) = (self.view.clone(), self.health.clone(), Rows::new());
        let failed = move || health.metrics.count_watch_error(&K::kind(&()));
        let observe = move |event: Event<K>| {
            view.send_if_modified(|view| table(view).observe(event, &mut listing, digest));
        };
        tokio::spawn(informer::run(api, config, failed, observe));
    }
}

fn own_node(node: Node, _: Option<&OwnNode>) -> Option<OwnNode> {
    let info = node.status.and_then(|status| status.node_info);
    Some(OwnNode {
        resource_version: node.metadata.resource_version,
        taints: node.spec.and_then(|spec| spec.taints).unwrap_or_default(),
        runtime: info.unwrap_or_default().container_runtime_version,
    })
}

type Keys = BTreeMap<String, capture::Key>;

fn keys(secret: Secret, _: Option<&Keys>) -> Option<Keys> {
    let values = secret.data?.into_iter();
    let keys =
        values.filter_map(|(group, key)| Some((group, capture::Key(key.0.try_into().ok()?))));
    Some(keys.collect())
}

pub fn node_networks(node: NodeAddresses, _: Option<&Vec<IpNet>>) -> Option<Vec<IpNet>> {
    Some(
        node.pod_ranges()
            .chain(node.addresses().map(IpNet::from))
            .collect(),
    )
}

pub fn cluster_ips(service: ClusterIps, _: Option<&Vec<IpAddr>>) -> Option<Vec<IpAddr>> {
    Some(service.addresses()).filter(|addresses| !addresses.is_empty())
}

/// Ready or not, since one that is on its way out still answers.
pub fn endpoints(slice: EndpointSlice, _: Option<&Vec<IpAddr>>) -> Option<Vec<IpAddr>> {
    let texts = slice
        .endpoints
        .iter()
        .flat_map(|endpoint| &endpoint.addresses);
    Some(addresses::parse(texts).collect())
}
