//! From what has been seen to the plan for the node.
//!
//! The plan is a function of the view and the members alone. The planner only remembers parts of
//! the last one, so that a Pod's start does not cost a match of every Pod with every policy.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::{Arc, Weak},
};

use ipnet::IpNet;

use super::{
    members::{Identity, Member},
    view::{Key, Networks, Policy, Resources, Service, View},
};
use crate::model::{
    Port,
    capture::{self, Action, Entry, Gateway, Plan, Scope, To},
};

/// The label that Outfall's own Pods have.
const OWN_LABEL: (&str, &str) = ("app.kubernetes.io/name", "outfall");

#[derive(Clone, Default)]
pub struct Settings {
    /// Where the operator runs its proxies.
    pub own_namespace: String,
    pub cluster_cidrs: Vec<IpNet>,
    pub dns_servers: Vec<IpAddr>,
}

#[derive(Default)]
pub struct Planner {
    settings: Settings,
    /// What `common` and the entries were made of.
    resources: Resources,
    networks: Networks,
    /// The plan without its Pods.
    common: Option<Plan>,
    by_identity: HashMap<Identity, Arc<[Entry]>>,
    by_selection: HashMap<Selection, Weak<[Entry]>>,
}

/// What a plan would hold for one Pod.
pub struct Forecast {
    /// It has no Pods.
    pub plan: Plan,
    /// Those of its policies, each with the policy's key.
    pub entries: Vec<(Key, Entry)>,
    /// It is Outfall's own, and so gets no programs.
    pub is_own: bool,
}

/// What names a Pod, by the positions in the tables.
#[derive(PartialEq, Eq, Hash)]
struct Selection {
    policies: Vec<(usize, Match)>,
    services: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Match {
    Certain,
    /// The labels that would tell are not known.
    Possible,
}

impl Planner {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            ..Self::default()
        }
    }

    pub fn plan(&mut self, view: &View, members: &[Member]) -> Plan {
        if self.resources != view.resources {
            *self = Self::new(self.settings.clone());
            self.resources = view.resources.clone();
        }
        if self.networks != view.networks {
            (self.networks, self.common) = (view.networks.clone(), None);
        }
        let mut plan = self.common.take().unwrap_or_else(|| self.without_pods());
        self.common = Some(plan.clone());

        let last = std::mem::take(&mut self.by_identity);
        for Member {
            uid,
            sandbox,
            identity,
        } in members
        {
            let entries = last.get(identity).cloned();
            let entries = entries.unwrap_or_else(|| self.entries(identity));
            self.by_identity.insert(identity.clone(), entries.clone());
            let has_work = !entries.is_empty() || !plan.shared.is_empty();
            if has_work && !self.is_own(identity) {
                let pod = capture::Pod {
                    netns: sandbox.netns.path.clone(),
                    interface: sandbox.interface.clone(),
                    entries,
                };
                plan.pods.insert(uid.clone(), pod);
            }
        }
        drop(last);
        (self.by_selection).retain(|_, entries| entries.strong_count() > 0);
        plan
    }

    /// For a Pod that need not be on this node.
    pub fn forecast(mut self, view: &View, identity: &Identity) -> Forecast {
        let plan = self.plan(view, &[]);
        let entries = self.entries(identity);
        let policies = Vec::from_iter(self.policies());
        let selecting = self.select(identity).policies.into_iter();
        let keys = selecting.flat_map(|(index, _)| {
            let (key, policy) = policies[index];
            policy.entries.iter().map(move |_| key.clone())
        });
        Forecast {
            plan,
            entries: keys.zip(entries.iter().cloned()).collect(),
            is_own: self.is_own(identity),
        }
    }

    /// Whether a policy selects such a Pod, or a Service admits it, as of the last plan.
    pub fn is_selected(&self, identity: &Identity) -> bool {
        let Selection { policies, services } = self.select(identity);
        !(self.is_own(identity) || policies.is_empty() && services.is_empty())
    }

    /// A proxy's packets must not come back to a proxy. Anyone can set the label, so it counts only
    /// in Outfall's namespace.
    fn is_own(&self, identity: &Identity) -> bool {
        let name = (identity.labels.as_ref()).and_then(|labels| labels.get(OWN_LABEL.0));
        identity.namespace == self.settings.own_namespace
            && name.is_some_and(|name| name == OWN_LABEL.1)
    }

    fn without_pods(&self) -> Plan {
        let Resources {
            groups, services, ..
        } = &self.resources;
        let gateway = |name: &String| Some((name.clone(), self.gateway(name)?));
        let gateways: BTreeMap<_, _> = groups
            .iter()
            .filter_map(|(key, _)| gateway(&key.name))
            .collect();
        // A socket load balancer turns any floating group's ClusterIPs into its addresses.
        let floating = groups.values().flat_map(|group| &group.addresses);
        let mut exempt = self.networks.inside();
        exempt.extend(&self.settings.cluster_cidrs);
        exempt.extend(floating.copied().map(IpNet::from));
        let given = self.settings.dns_servers.iter().copied();
        let dns_servers = BTreeSet::from_iter(given.chain(self.networks.dns_servers()));
        let unadmitted = |service: &Arc<Service>| self.service_entries(service, false);
        Plan {
            gateways,
            exempt: IpNet::aggregate(&exempt),
            dns_servers: Vec::from_iter(dns_servers),
            shared: services.values().flat_map(unadmitted).collect(),
            pods: BTreeMap::new(),
        }
    }

    fn gateway(&self, name: &str) -> Option<Gateway> {
        Some(Gateway {
            key: *self.resources.keys.values().next()?.get(name)?,
            addresses: self.resources.groups.get("", name)?.addresses.clone(),
        })
    }

    /// The key of a cluster policy has an empty namespace.
    fn policies(&self) -> impl Iterator<Item = (&Key, &Policy)> {
        let both = (self.resources.cluster_policies.iter()).chain(self.resources.policies.iter());
        both.map(|(key, policy)| (key, policy.as_ref()))
    }

    fn select(&self, identity: &Identity) -> Selection {
        let Identity {
            namespace,
            namespace_labels,
            labels,
        } = identity;
        let matches = |(key, policy): (&Key, &Policy)| {
            let covers = match &policy.namespace_selector {
                Some(selector) => namespace_labels
                    .as_ref()
                    .map(|labels| selector.matches(labels)),
                None => Some(key.namespace == *namespace),
            };
            if covers == Some(false) || policy.entries.is_empty() {
                return None;
            }
            match labels
                .as_ref()
                .map(|labels| policy.pod_selector.matches(labels))
            {
                Some(false) => None,
                Some(true) if covers.is_some() => Some(Match::Certain),
                Some(true) | None => Some(Match::Possible),
            }
        };
        let admits = |service: &Service| {
            (labels.as_ref()).is_some_and(|labels| service.admits(namespace, labels))
        };
        let policies = self.policies().map(matches).enumerate();
        let services = self.resources.services.values().enumerate();
        Selection {
            policies: policies
                .filter_map(|(index, found)| Some((index, found?)))
                .collect(),
            services: services
                .filter_map(|(index, service)| admits(service).then_some(index))
                .collect(),
        }
    }

    fn entries(&mut self, identity: &Identity) -> Arc<[Entry]> {
        let selection = self.select(identity);
        if let Some(shared) = self.by_selection.get(&selection).and_then(Weak::upgrade) {
            return shared;
        }
        let policies = Vec::from_iter(self.policies());
        let services = Vec::from_iter(self.resources.services.values());
        let mut entries = Vec::new();
        for &(index, found) in &selection.policies {
            for entry in &policies[index].1.entries {
                let action = match found {
                    Match::Certain => self.if_reachable(entry.action.clone()),
                    Match::Possible => Action::Wait,
                };
                entries.push(Entry {
                    action,
                    ..entry.clone()
                });
            }
        }
        for &index in &selection.services {
            entries.extend(self.service_entries(services[index], true));
        }
        let entries = Arc::from(entries);
        self.by_selection
            .insert(selection, Arc::downgrade(&entries));
        entries
    }

    fn service_entries(&self, service: &Service, is_admitted: bool) -> Vec<Entry> {
        let group = self.resources.groups.get("", &service.group);
        let floating = group.map_or(&[][..], |group| &group.addresses);
        let mut entries = Vec::new();
        for port in &service.ports {
            let Some((dialled, listen_port)) =
                Port::new(port.port).zip(Port::new(port.listen_port))
            else {
                continue;
            };
            let gateway = service.group.clone();
            let action = self.if_reachable(Action::Service {
                gateway,
                listen_port,
                is_admitted,
            });
            // A socket load balancer has put the endpoint in the ClusterIP's place by now.
            let translated = floating.iter().map(|&address| (address, listen_port));
            let cluster_ips = service
                .cluster_ips
                .iter()
                .map(|&address| (address, dialled));
            entries.extend(
                cluster_ips
                    .chain(translated)
                    .map(|(address, number)| Entry {
                        to: To::Network {
                            cidr: address.into(),
                            except: Vec::new(),
                        },
                        ports: vec![(port.protocol, number)],
                        scope: Scope::Service,
                        created: 0,
                        action: action.clone(),
                    }),
            );
        }
        entries
    }

    /// A group's addresses and key may arrive a moment after the status that names it.
    fn if_reachable(&self, action: Action) -> Action {
        match &action {
            Action::Policy { gateway, .. } | Action::Service { gateway, .. }
                if self.gateway(gateway).is_none() =>
            {
                Action::Wait
            }
            _ => action,
        }
    }
}
