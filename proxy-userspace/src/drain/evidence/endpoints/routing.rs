//! The Services and slices as last seen: when a marker is due, and when it is void. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{
    matching::{ServiceIndex, ServiceInfo},
    withdrawal::{Listed, Policy, Slice},
};
use crate::{
    drain::decision::{
        HealthCheck,
        cluster_view::{EndpointState, WatchRequest},
    },
    k8s::watch::{Event, Table},
    model::{Family, Port, ServiceName},
};

/// What a marker says: that these Services had withdrawn this Pod before it was published.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    pub covers: BTreeMap<ServiceName, HealthCheck>,
    pub families: BTreeSet<Family>,
    /// Some of them are reached from outside the cluster.
    pub has_external_service: bool,
    /// Some of them list this Pod as serving and terminating.
    pub is_serving: bool,
    /// The marker Service's port, by name.
    pub port: String,
    /// By the names of the Kubernetes Services.
    policies: BTreeMap<String, Policy>,
}

pub struct Routing {
    namespace: String,
    marker_service: String,
    services: Table<ServiceInfo>,
    slices: Table<Slice>,
    /// The names of each Service's slices.
    index: HashMap<String, BTreeSet<String>>,
}

impl Routing {
    pub fn new(namespace: &str, marker_service: &str) -> Self {
        Self {
            namespace: namespace.into(),
            marker_service: marker_service.into(),
            services: Table::new(),
            slices: Table::new(),
            index: HashMap::new(),
        }
    }

    /// Takes a watch event of Services, and returns whether `claim` still stands.
    pub fn on_service(&mut self, event: Event<ServiceInfo>, claim: Option<&Claim>) -> bool {
        let stands = claim.is_some_and(|claim| {
            let is_harmless = |name: &String, info: Option<&ServiceInfo>| {
                let matters = claim.policies.contains_key(name)
                    || *name == self.marker_service
                    || info.is_some_and(|info| info.is_external);
                !matters || self.services.get(name) == info
            };
            match &event {
                Event::Changed(name, info) => is_harmless(name, info.as_ref()),
                Event::Listed(all) => (all.keys().chain(self.services.keys()))
                    .all(|name| is_harmless(name, all.get(name))),
                Event::Opened => true,
                Event::Ended | Event::Failed(_) => false,
            }
        });
        event.apply_to(&mut self.services);
        stands
    }

    /// Takes a watch event of slices, and returns whether `claim` still stands. Each version is
    /// judged: a node may apply one that lists this Pod again, and then stall before the next.
    pub fn on_slice(&mut self, event: Event<Slice>, claim: Option<&Claim>) -> bool {
        match event {
            Event::Changed(name, slice) => {
                let services = self.replace(name, slice);
                claim.is_some_and(|claim| {
                    let is_withdrawn = |service: &String| {
                        let policy = claim.policies.get(service);
                        policy.is_none_or(|policy| {
                            self.check(service, policy).is_ok()
                                && (claim.is_serving || !self.is_serving(service))
                        })
                    };
                    services.iter().flatten().all(is_withdrawn)
                })
            }
            Event::Listed(all) => {
                (self.slices, self.index) = Default::default();
                for (name, slice) in all {
                    self.replace(name, Some(slice));
                }
                false
            }
            Event::Opened | Event::Ended | Event::Failed(_) => false,
        }
    }

    /// Returns the Services that the slice belonged to, and belongs to now.
    fn replace(&mut self, name: String, slice: Option<Slice>) -> [Option<String>; 2] {
        let before = self.slices.remove(&name).map(|slice| slice.service);
        if let Some(names) = before
            .as_ref()
            .and_then(|service| self.index.get_mut(service))
        {
            names.remove(&name);
        }
        let after = slice.map(|slice| {
            let service = slice.service.clone();
            (self.index.entry(service.clone()).or_default()).insert(name.clone());
            self.slices.insert(name, slice);
            service
        });
        [before, after]
    }

    fn slices_of(&self, service: &str) -> impl Iterator<Item = (&String, &Slice)> + Clone {
        let names = self.index.get(service).into_iter().flatten();
        names.filter_map(|name| self.slices.get_key_value(name))
    }

    fn check(&self, service: &str, policy: &Policy) -> Result<(), Listed> {
        policy.check(self.slices_of(service).map(|(_, slice)| slice))
    }

    fn is_serving(&self, service: &str) -> bool {
        self.slices_of(service).any(|(_, slice)| slice.fallback)
    }

    /// The highest port among the markers of other Pods.
    pub fn common_port(&self) -> Option<Port> {
        let slices = self.slices_of(&self.marker_service);
        let others = slices.filter(|(_, slice)| !slice.ready);
        others.filter_map(|(_, slice)| slice.first_port).max()
    }

    /// The marker Service's slices that lead to this Pod.
    pub fn own_markers(&self) -> impl Iterator<Item = &String> {
        let slices = self.slices_of(&self.marker_service);
        slices.filter_map(|(name, slice)| slice.ready.then_some(name))
    }

    pub fn has_marker_service(&self) -> bool {
        self.services.contains_key(&self.marker_service)
    }

    /// Each Service's state, and the claim that is due if all that were matched are withdrawn.
    pub fn assess(
        &self,
        request: &WatchRequest,
    ) -> (BTreeMap<ServiceName, EndpointState>, Option<Claim>) {
        let index = ServiceIndex::new(&self.namespace, &self.services);
        let marker = self.services.get(&self.marker_service);
        let mut claim = Claim {
            port: marker
                .map(|info| info.first_port.clone())
                .unwrap_or_default(),
            ..Claim::default()
        };
        let mut state_of = |name: &ServiceName, check: &HealthCheck| {
            let (service, policy) = index.find(check, &request.pod_ips)?;
            let is_missing = |&&family: &&Family| !marker.is_some_and(|info| info.has(family));
            if let Some(family) = policy.families.iter().find(is_missing) {
                return Err(format!("the marker Service has no {family} ClusterIP"));
            }
            if let Err(cause) = self.check(service, &policy) {
                return Ok(EndpointState::Listed(cause.to_string()));
            }
            for (external, policy) in index.external_services(service, &request.pod_ips) {
                if let Err(cause) = self.check(external, &policy) {
                    return Ok(EndpointState::Listed(format!(
                        "Service {external}: {cause}"
                    )));
                }
                claim.has_external_service = true;
                claim.policies.entry(external.into()).or_insert(policy);
            }
            let (url, families) = (check.url.clone(), policy.families.clone());
            claim.families.extend(&families);
            claim
                .covers
                .insert(name.clone(), HealthCheck { url, families });
            claim.policies.insert(service.into(), policy);
            Ok(EndpointState::Withdrawn)
        };
        let mut endpoint_states = BTreeMap::new();
        for (name, check) in &request.services {
            let endpoint_state = state_of(name, check).unwrap_or_else(EndpointState::Unmatched);
            endpoint_states.insert(name.clone(), endpoint_state);
        }
        claim.is_serving = claim
            .policies
            .keys()
            .any(|service| self.is_serving(service));
        let is_listed =
            (endpoint_states.values()).any(|state| matches!(state, EndpointState::Listed(_)));
        let is_due = !is_listed && !claim.covers.is_empty();
        (endpoint_states, is_due.then_some(claim))
    }
}
