//! All that one reconcile knows, read from the caches at its start.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Instant,
};

use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::ResourceExt;

use super::{
    agents::Agents,
    objects::{self, Route},
    policies,
    reports::{Poll, Proxy, Report},
    request::{Group, Request},
    resources,
    topology::Topology,
    warnings::Warnings,
};
use crate::{
    datapath,
    model::tenancy::PodNetworks,
    operator::{
        Context,
        api::{CommonStatus, EgressService, IngressService, NotReady},
        cache::is_ours,
    },
};

pub struct Snapshot {
    pub now: Instant,
    /// In seconds of Unix time.
    pub time: u64,
    /// The oldest come first.
    pub declared: Vec<Declared>,
    pub policies: Vec<policies::request::Declared>,
    pub groups: BTreeMap<String, Group>,
    /// Where each ClusterIP Service leads, by its name. Some may have lost their resource.
    pub routes: HashMap<String, Route>,
    pub proxies: Vec<(Proxy, Poll)>,
    pub pods: Arc<PodNetworks>,
    pub topology: Topology,
    pub agents: Agents,
    /// The address of the node that the operator runs on.
    pub own_node: Option<IpAddr>,
    /// Empty until the configs are made.
    pub warnings: Warnings,
}

/// A team's resource, and the Services that exist under its names.
pub struct Declared {
    pub resource: Resource,
    pub request: Arc<Request>,
    /// Only egress has one.
    pub alias: Option<Arc<Service>>,
    pub cluster_service: Option<Arc<Service>>,
}

#[derive(Clone)]
pub enum Resource {
    Egress(Arc<EgressService>),
    Ingress(Arc<IngressService>),
}

impl Resource {
    pub fn metadata(&self) -> &ObjectMeta {
        match self {
            Self::Egress(egress) => &egress.metadata,
            Self::Ingress(ingress) => &ingress.metadata,
        }
    }

    pub fn status(&self) -> Option<&CommonStatus> {
        match self {
            Self::Egress(egress) => Some(&egress.status.as_ref()?.common),
            Self::Ingress(ingress) => Some(&ingress.status.as_ref()?.common),
        }
    }
}

impl Snapshot {
    /// The proxies that a Service of the group sends new connections to.
    pub fn ready(&self, group: &str) -> Vec<&(Proxy, Poll)> {
        let is_ready = |(proxy, _): &&(Proxy, Poll)| proxy.ready && proxy.group == group;
        self.proxies.iter().filter(is_ready).collect()
    }

    /// A team may not list the groups, so it is told of those that `fits`.
    pub fn no_such_group(&self, name: &str, fits: impl Fn(&Group) -> bool) -> NotReady {
        let fitting = self.groups.values().filter(|group| fits(group));
        let names = Vec::from_iter(fitting.take(8).map(|group| &*group.name));
        let cure = match names.is_empty() {
            true => "ask the cluster's administrator for one".into(),
            false => format!("set spec.proxyGroup to one of: {}", names.join(", ")),
        };
        let why = format!("there is no ProxyGroup {name}; {cure}");
        NotReady::new("GroupNotFound", why)
    }

    /// Of all its proxies, ready or not.
    pub fn reports(&self, group: &str) -> impl Iterator<Item = &Report> {
        let proxies = self.proxies.iter();
        proxies.filter_map(move |(proxy, poll)| poll.report().filter(|_| proxy.group == group))
    }
}

/// The resources that are not being deleted. `parsed` keeps each request, by its resource's uid.
pub fn declared(context: &Context, parsed: &mut HashMap<String, Arc<Request>>) -> Vec<Declared> {
    let (services, home) = (&context.services, &context.settings.namespace);
    let (egress, ingress) = (
        context.egress_services.all(),
        context.ingress_services.all(),
    );
    let mut all = Vec::from_iter(egress.into_iter().map(Resource::Egress));
    all.extend(ingress.into_iter().map(Resource::Ingress));
    all.retain(|resource| resource.metadata().deletion_timestamp.is_none());
    all.sort_by_cached_key(|resource| resource.metadata().creation_timestamp.clone());

    let mut before = std::mem::take(parsed);
    let read = |resource: Resource| {
        let metadata = resource.metadata();
        let (uid, namespace) = (metadata.uid.clone()?, metadata.namespace.as_deref()?);
        let (request, alias) = match &resource {
            Resource::Egress(egress) => {
                let request = match before.remove(&uid) {
                    Some(kept) if Some(kept.generation) == metadata.generation => kept,
                    _ => resources::egress(egress, home)?.into(),
                };
                (request, services.get(namespace, &egress.name_any()))
            }
            // It changes with its Service too.
            Resource::Ingress(ingress) => {
                let target = services.get(namespace, &ingress.spec.service);
                let request = resources::ingress(ingress, target.as_deref(), home)?;
                (request.into(), None)
            }
        };
        parsed.insert(uid, request.clone());
        Some(Declared {
            cluster_service: services.get(home, &request.cluster_service),
            resource,
            request,
            alias,
        })
    };
    all.into_iter().filter_map(read).collect()
}

/// A ClusterIP Service that has lost its annotation is still known by its resource.
pub fn routes(context: &Context, declared: &[Declared]) -> HashMap<String, Route> {
    let mut services = context.services.all();
    services.retain(|service| objects::is_cluster_service(service, &context.settings.namespace));
    let named = declared
        .iter()
        .filter_map(|one| one.cluster_service.clone());
    services.extend(named.filter(|service| is_ours(&**service)));
    let route = |service: &Arc<Service>| (service.name_any(), Route::of(service));
    services.iter().map(route).collect()
}

pub fn own_node(context: &Context) -> Option<IpAddr> {
    let own = datapath::assigned_addresses().ok()?;
    context.pods.all().iter().find_map(|pod| {
        let status = pod.status.as_ref()?;
        let is_own = own.contains(&status.pod_ip.as_ref()?.parse().ok()?);
        status.host_ip.as_ref().filter(|_| is_own)?.parse().ok()
    })
}
