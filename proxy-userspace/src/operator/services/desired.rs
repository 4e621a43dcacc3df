//! A group's desired config.
//!
//! Nodes follow a change of Services late, and a proxy that had dropped a port would refuse what they
//! still send. So the config is what is wanted now, and what was wanted until [`LINGER`] ago.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::{
    allocator::QUARANTINE_SECONDS,
    quota::{self, Entry},
    request::{Group, Revision},
};
use crate::{
    config,
    model::{
        Port, ServiceName,
        settings::{Config, Service},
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
    entries: BTreeMap<ServiceName, Entry>,
    /// When each listen port was last wanted or routed to.
    needed: HashMap<Port, Instant>,
    /// When each Service was last in the config, or had flows in a proxy.
    in_use: HashMap<ServiceName, Instant>,
    /// The last version: the entries with their Pods' addresses, and all else.
    config: Config,
    text: String,
    /// Counts the texts.
    version: u64,
    /// The hashes of the latest versions, newest first: of the whole, and of its `v1` section.
    hashes: VecDeque<[String; 2]>,
}

/// An entry for the next version. One that only lingers has no revision.
pub type Draft = (Service, Option<Revision>);

impl DesiredConfig {
    /// Takes up a predecessor's entries. They linger unless they turn out to be wanted.
    pub fn resume(mut config: Config, now: Instant) -> Self {
        let services = std::mem::take(&mut config.services);
        let mut desired = Self {
            config,
            ..Self::default()
        };
        for mut service in services {
            if let Some(clients) = &service.clients {
                service.allow_from = Some(clients.networks.clone());
            }
            desired.keep(service.ports.iter().map(|port| port.listen_port), now);
            desired
                .entries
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
        self.entries.values().map(|entry| &entry.service)
    }

    pub fn service(&self, name: &ServiceName) -> Option<&Service> {
        Some(&self.entries.get(name)?.service)
    }

    /// Whether the config with this hash shows the latest revision of a Service.
    pub fn is_current(&self, name: &ServiceName, hash: &str) -> bool {
        let age = (self.hashes.iter()).position(|both| both.iter().any(|known| known == hash));
        let source = self
            .entries
            .get(name)
            .and_then(|entry| entry.source.as_ref());
        age.zip(source)
            .is_some_and(|(age, (_, since))| self.version - age as u64 >= *since)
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
        pods: &PodNetworks,
        now: Instant,
    ) -> Vec<(ServiceName, NotReady)> {
        self.needed.retain(|_, last| now < *last + LINGER);
        let wanted = drafts
            .into_iter()
            .filter_map(|draft| self.entry(draft, now));
        let wanted = wanted.collect();
        self.in_use.retain(|_, last| now < *last + ID_HELD);
        self.in_use
            .extend(self.entries.keys().map(|name| (name.clone(), now)));
        let (entries, left_out) = quota::fit(group, &self.entries, self.in_use.keys(), wanted);
        self.entries = entries;
        let config = Config {
            services: quota::with_pods(group, &self.entries, pods),
            ..group.base.clone()
        };
        if self.version == 0 || self.config != config {
            self.publish(config);
        }
        for (_, since) in self
            .entries
            .values_mut()
            .flat_map(|entry| &mut entry.source)
        {
            *since = self.version.min(*since);
        }
        left_out
    }

    fn entry(&mut self, (mut service, revision): Draft, now: Instant) -> Option<Entry> {
        self.keep(service.ports.iter().map(|port| port.listen_port), now);
        let old = self.entries.get(&service.name);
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
        let source = revision.map(|new| {
            known
                .filter(|known| known.0 == new)
                .unwrap_or((new, u64::MAX))
        });
        let entry = match old {
            Some(old) if old.service == service => old.clone(),
            _ => Entry::new(service),
        };
        Some(Entry { source, ..entry })
    }

    fn publish(&mut self, config: Config) {
        self.text = config::to_lines(&config);
        (self.hashes).push_front([config::hash(&config), config::v1_hash(&config)]);
        self.hashes.truncate(HISTORY);
        self.config = config;
        self.version += 1;
    }
}
