//! What the controllers share.

use std::{collections::HashMap, sync::Arc};

use ipnet::IpNet;
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, StatefulSet},
        core::v1::{ConfigMap, Event, Namespace, Pod, Secret, Service},
        discovery::v1::EndpointSlice,
        policy::v1::PodDisruptionBudget,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{Api, Client, Resource, core::object::HasStatus, runtime::watcher};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{
    api::{
        ClusterEgressPolicy, EgressPolicy, EgressService, IngressService, NotReady, ProxyClass,
        ProxyGroup,
    },
    cache::{self, ApiClient, Cache},
    events::{Notice, Recorder},
    metrics::Metrics,
    names::SLICE_MANAGER,
    proxies,
};
use crate::{k8s::informer::Watched, model::drain::DEADLINE_EVENT};

/// The controllers that make EndpointSlices of a Service's selector, and of its Endpoints.
const KUBERNETES: &str =
    "(endpointslice-controller.k8s.io,endpointslicemirroring-controller.k8s.io)";

/// What the installation gives every group.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Where the operator and the groups run.
    pub namespace: String,
    /// As in `cluster.local`.
    pub cluster_domain: String,
    /// The cluster's networks that the API does not show.
    pub cluster_cidrs: Vec<IpNet>,
    /// Agents run on the nodes.
    pub has_agents: bool,
    /// The proxies log in JSON, as the operator does.
    pub json_logs: bool,
    /// The proxies' image, unless their class has one. So too the next two.
    pub image: String,
    pub image_pull_policy: String,
    pub image_pull_secrets: Vec<String>,
    /// The proxies' account.
    pub service_account: String,
    /// That of API proxies in mode `auth`, and of no others.
    pub impersonating_account: Option<String>,
    pub witnesses: Option<Witnesses>,
    /// The proxies' PriorityClass, unless their class names one.
    pub priority_class: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Witnesses {
    pub daemon_set: String,
    /// The one Service that they dial.
    pub marker_service: String,
}

/// An EndpointSlice without its endpoints, of which there may be one for each node.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = EndpointSlice)]
pub struct SliceMetadata {
    metadata: ObjectMeta,
}

/// Only a leader has one, so its caches hold all that the last leader wrote.
pub struct Context {
    pub settings: Settings,
    pub kube: ApiClient,
    pub groups: Cache<ProxyGroup>,
    pub classes: Cache<ProxyClass>,
    pub egress_services: Cache<EgressService>,
    pub ingress_services: Cache<IngressService>,
    pub policies: Cache<EgressPolicy>,
    pub cluster_policies: Cache<ClusterEgressPolicy>,
    pub namespaces: Cache<Namespace>,
    /// Of every namespace, and not only ours. The rest are of the operator's namespace.
    pub services: Cache<Service>,
    pub config_maps: Cache<ConfigMap>,
    pub secrets: Cache<Secret>,
    pub stateful_sets: Cache<StatefulSet>,
    pub daemon_sets: Cache<DaemonSet>,
    pub budgets: Cache<PodDisruptionBudget>,
    pub pods: Cache<Pod>,
    /// The EndpointSlices that Kubernetes has made.
    pub selected_slices: Cache<SliceMetadata>,
    /// All others.
    pub slices: Cache<EndpointSlice>,
    /// The Events of the drains that have run out of time.
    pub late_drains: Cache<Event>,
    pub events: Recorder,
    /// By group, why `services` keeps its `spec.addresses` out of its config.
    pub withheld: watch::Sender<HashMap<String, NotReady>>,
}

impl Context {
    /// Returns once every cache is filled.
    pub async fn start(client: Client, settings: Settings, metrics: Arc<Metrics>) -> Arc<Self> {
        let kube = ApiClient { client, metrics };
        let namespace = &settings.namespace;
        let (groups, classes, egress_services, ingress_services, services) = tokio::join!(
            Cache::everywhere(&kube),
            Cache::everywhere(&kube),
            Cache::everywhere(&kube),
            Cache::everywhere(&kube),
            Cache::everywhere(&kube),
        );
        let late = watcher::Config::default().fields(&format!("reason={DEADLINE_EVENT}"));
        let (policies, cluster_policies, namespaces, late_drains) = tokio::join!(
            Cache::everywhere(&kube),
            Cache::everywhere(&kube),
            Cache::everywhere(&kube),
            Cache::start(&kube, Api::namespaced(kube.client.clone(), namespace), late),
        );
        let not_helms = watcher::Config::default().fields("type!=helm.sh/release.v1");
        let (secrets, config_maps, stateful_sets, daemon_sets, budgets, pods) = tokio::join!(
            Cache::start(
                &kube,
                Api::namespaced(kube.client.clone(), namespace),
                not_helms
            ),
            Cache::within(&kube, namespace),
            Cache::within(&kube, namespace),
            Cache::within(&kube, namespace),
            Cache::within(&kube, namespace),
            Cache::within(&kube, namespace),
        );
        let slices = |relation| {
            watcher::Config::default().labels(&format!("{SLICE_MANAGER} {relation} {KUBERNETES}"))
        };
        let client = || kube.client.clone();
        let (selected_slices, slices) = tokio::join!(
            Cache::start(&kube, Api::namespaced(client(), namespace), slices("in")),
            Cache::start(&kube, Api::namespaced(client(), namespace), slices("notin")),
        );
        Arc::new(Self {
            settings,
            kube,
            groups,
            classes,
            egress_services,
            ingress_services,
            policies,
            cluster_policies,
            namespaces,
            services,
            config_maps,
            secrets,
            stateful_sets,
            daemon_sets,
            budgets,
            pods,
            selected_slices,
            slices,
            late_drains,
            events: Recorder::default(),
            withheld: watch::Sender::default(),
        })
    }

    /// Writes a resource's status, and then the Events that tell of its change.
    pub async fn report<K: Watched + HasStatus<Status: Serialize + PartialEq>>(
        &self,
        cache: &Cache<K>,
        resource: &K,
        status: &K::Status,
        notices: Vec<Notice>,
    ) -> Result<(), cache::Error> {
        cache.set_status(resource, status).await?;
        self.events.record(&self.kube, resource, notices).await;
        Ok(())
    }

    /// In the order of their names, also those that terminate.
    pub fn pods_of(&self, group: &str) -> Vec<Arc<Pod>> {
        let mut pods = self.pods.all();
        pods.retain(|pod| proxies::is_of(pod, group));
        pods
    }
}
