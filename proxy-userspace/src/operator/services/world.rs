//! All that one pass knows, read from the caches at its start.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
    time::{Instant, SystemTime},
};

use k8s_openapi::{api::core::v1::Service, apimachinery::pkg::apis::meta::v1::ObjectMeta};

use super::{
    objects::Route,
    reports::{Proxy, Report, Word},
    request::{Group, Request},
    topology::Topology,
};
use crate::{
    model::tenancy::PodNetworks,
    operator::api::{CommonStatus, EgressService, IngressService},
};

pub struct World {
    pub now: Instant,
    /// In seconds of Unix time.
    pub time: u64,
    /// In the order of their age.
    pub cases: Vec<Case>,
    pub groups: BTreeMap<String, Group>,
    /// Where each backing Service leads, by its name. Some may have lost their resource.
    pub routes: HashMap<String, Route>,
    pub proxies: Vec<(Proxy, Word)>,
    pub pods: Arc<PodNetworks>,
    pub topology: Topology,
    /// The address of the node that the operator runs on.
    pub own_node: Option<IpAddr>,
}

/// A request, and the objects that stand under its names.
pub struct Case {
    pub resource: Resource,
    pub request: Arc<Request>,
    /// Only egress has one.
    pub front: Option<Arc<Service>>,
    pub backing: Option<Arc<Service>>,
}

#[derive(Clone)]
pub enum Resource {
    Egress(Arc<EgressService>),
    Ingress(Arc<IngressService>),
}

impl Resource {
    pub fn metadata(&self) -> &ObjectMeta {
        match self {
            Self::Egress(it) => &it.metadata,
            Self::Ingress(it) => &it.metadata,
        }
    }

    pub fn status(&self) -> Option<&CommonStatus> {
        match self {
            Self::Egress(it) => it.status.as_ref(),
            Self::Ingress(it) => it.status.as_ref().map(|it| &it.common),
        }
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |it| it.as_secs())
}

impl World {
    /// The proxies that a Service of the group sends new connections to.
    pub fn ready(&self, group: &str) -> Vec<&(Proxy, Word)> {
        Vec::from_iter(
            self.proxies
                .iter()
                .filter(|(it, _)| it.ready && it.group == group),
        )
    }

    /// Of all its proxies, ready or not.
    pub fn reports(&self, group: &str) -> impl Iterator<Item = &Report> {
        let own = self.proxies.iter().filter(move |(it, _)| it.group == group);
        own.filter_map(|(_, word)| word.report())
    }
}
