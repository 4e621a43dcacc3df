//! A group's desired config.
//!
//! Nodes follow a change of Services late, and a proxy that had dropped a port would refuse what they
//! still send. So the config is what is wanted now, and what was wanted until [`LINGER`] ago.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::{
    allocator::QUARANTINE_SECONDS,
    quota::{self, Contents, Entry, PolicyEntry},
    request::{Group, Revision},
};
use crate::{
    config,
    model::{
        Port, ServiceName,
        settings::{Config, Policy, Service},
        tenancy::PodNetworks,
    },
    operator::api::NotReady,
};

/// How long a port stays in a config after the last sign that anything leads to it.
pub const LINGER: Duration = Duration::from_secs(15);
/// How long a proxy may keep a Service's id after its last flow, whose entry outlasts the close.
const ID_HELD: Duration = Duration::from_secs(QUARANTINE_SECONDS);
/// How many configs a proxy may be behind and still be placed.
const HISTORY: usize = 256;

#[derive(Default)]
pub struct DesiredConfig {
    contents: Contents,
    /// When each listen port was last wanted or routed to.
    needed: HashMap<Port, Instant>,
    /// When each Service was last in the config, or had flows in a proxy.
    in_use: HashMap<ServiceName, Instant>,
    /// The last version: the entries with their Pods' addresses, and all else.
    config: Config,
    text: String,
    /// Counts the texts.
    version: u64,
    /// The first version from which all have had `policies`.
    tunnel_since: Option<u64>,
    /// The hashes of the latest versions, newest first: of the whole, and of its `v1` section.
    hashes: VecDeque<[String; 2]>,
}

/// An entry for the next version. One that only lingers has no revision.
pub type Draft = (Service, Option<Revision>);
pub type PolicyDraft = (Policy, Revision);

impl DesiredConfig {
    /// Takes up a predecessor's entries. They linger unless they turn out to be wanted.
    pub fn resume(mut config: Config, now: Instant) -> Self {
        let services = std::mem::take(&mut config.services);
        let entry = |policy: &Policy| (policy.name.clone(), PolicyEntry::new(policy.clone()));
        let contents = Contents {
            policies: config.policies().iter().map(entry).collect(),
            ..Contents::default()
        };
        let mut desired = Self {
            contents,
            config,
            ..Self::default()
        };
        for mut service in services {
            if let Some(clients) = &service.clients {
                service.allow_from = Some(clients.networks.clone());
            }
            desired.keep(service.ports.iter().map(|port| port.listen_port), now);
            desired
                .contents
                .services
                .insert(service.name.clone(), Entry::new(service));
        }
        desired
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// What a proxy reports once it has applied the text: the first if it reads all of it.
    pub fn hashes(&self) -> [String; 2] {
        self.hashes.front().cloned().unwrap_or_default()
    }

    /// Without the addresses of the Pods that they admit.
    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.contents.services.values().map(|entry| &entry.service)
    }

    pub fn service(&self, name: &ServiceName) -> Option<&Service> {
        Some(&self.contents.services.get(name)?.service)
    }

    /// Whether the config with this hash shows the latest revision of a Service or policy.
    pub fn is_current(&self, name: &ServiceName, hash: &str) -> bool {
        let source = match self.contents.services.get(name) {
            Some(entry) => entry.source.as_ref(),
            None => (self.contents.policies.get(name)).and_then(|entry| entry.source.as_ref()),
        };
        source.is_some_and(|(_, since)| self.is_from(*since, hash))
    }

    /// Whether the config with this hash takes wrapped packets.
    pub fn has_tunnel(&self, hash: &str) -> bool {
        (self.tunnel_since).is_some_and(|since| self.is_from(since, hash))
    }

    /// Whether the config with this hash is of this version or a later one.
    fn is_from(&self, version: u64, hash: &str) -> bool {
        let age = (self.hashes.iter()).position(|both| both.iter().any(|known| known == hash));
        age.is_some_and(|age| self.version - age as u64 >= version)
    }

    /// Notes that something led to these ports at `time`.
    pub fn keep(&mut self, ports: impl IntoIterator<Item = Port>, time: Instant) {
        for port in ports {
            let last = self.needed.entry(port).or_insert(time);
            *last = time.max(*last);
        }
    }

    /// Notes that a proxy has flows of these Services.
    pub fn has_flows<'a>(&mut self, names: impl Iterator<Item = &'a ServiceName>, now: Instant) {
        self.in_use.extend(names.map(|name| (name.clone(), now)));
    }

    /// Makes the next version, and returns the drafts that it has no room for. To each draft it
    /// adds the ports that linger, and a draft that then has none is dropped.
    pub fn compose(
        &mut self,
        group: &Group,
        drafts: Vec<Draft>,
        policies: Vec<PolicyDraft>,
        pods: &PodNetworks,
        now: Instant,
    ) -> Vec<(ServiceName, NotReady)> {
        self.needed.retain(|_, last| now < *last + LINGER);
        let wanted = drafts
            .into_iter()
            .filter_map(|draft| self.entry(draft, now));
        let wanted = wanted.collect();
        self.in_use.retain(|_, last| now < *last + ID_HELD);
        let held = self
            .contents
            .services
            .keys()
            .chain(self.contents.policies.keys());
        self.in_use.extend(held.map(|name| (name.clone(), now)));
        let policies = policies.into_iter().map(|draft| self.policy_entry(draft));
        let (contents, left_out) = quota::fit(
            group,
            &self.contents,
            self.in_use.keys(),
            wanted,
            policies.collect(),
        );
        self.contents = contents;
        let policies = self
            .contents
            .policies
            .values()
            .map(|entry| entry.policy.clone());
        let config = Config {
            services: quota::with_pods(group, &self.contents, pods),
            policies: group.has_tunnel().then(|| policies.collect()),
            ..group.base.clone()
        };
        if self.version == 0 || self.config != config {
            self.publish(config);
        }
        self.tunnel_since =
            (self.tunnel_since.or(Some(self.version))).filter(|_| group.has_tunnel());
        let Contents { services, policies } = &mut self.contents;
        let sources = services.values_mut().map(|entry| &mut entry.source);
        let sources = sources.chain(policies.values_mut().map(|entry| &mut entry.source));
        for (_, since) in sources.flatten() {
            *since = self.version.min(*since);
        }
        left_out
    }

    fn entry(&mut self, (mut service, revision): Draft, now: Instant) -> Option<Entry> {
        self.keep(service.ports.iter().map(|port| port.listen_port), now);
        let old = self.contents.services.get(&service.name);
        for port in old.iter().flat_map(|entry| &entry.service.ports) {
            let is_wanted =
                (service.ports.iter()).any(|wanted| wanted.listen_port == port.listen_port);
            if !is_wanted && self.needed.contains_key(&port.listen_port) {
                service.ports.push(*port);
            }
        }
        if service.ports.is_empty() {
            return None;
        }
        service.ports.sort_by_key(|port| port.listen_port);
        let known = old.and_then(|entry| entry.source.clone());
        let source = revision.map(|new| source(known, new));
        let entry = match old {
            Some(old) if old.service == service => old.clone(),
            _ => Entry::new(service),
        };
        Some(Entry { source, ..entry })
    }

    fn policy_entry(&self, (policy, revision): PolicyDraft) -> PolicyEntry {
        let old = self.contents.policies.get(&policy.name);
        let source = Some(source(old.and_then(|entry| entry.source.clone()), revision));
        let bytes = old.filter(|old| old.policy == policy).map(|old| old.bytes);
        match bytes {
            Some(bytes) => PolicyEntry {
                policy,
                bytes,
                source,
            },
            None => PolicyEntry {
                source,
                ..PolicyEntry::new(policy)
            },
        }
    }

    fn publish(&mut self, config: Config) {
        self.text = config::to_lines(&config);
        (self.hashes).push_front([config::hash(&config), config::v1_hash(&config)]);
        self.hashes.truncate(HISTORY);
        self.config = config;
        self.version += 1;
    }
}

/// A new revision has no version until the next is made.
fn source(known: Option<(Revision, u64)>, revision: Revision) -> (Revision, u64) {
    let kept = known.filter(|known| known.0 == revision);
    kept.unwrap_or((revision, u64::MAX))
}
