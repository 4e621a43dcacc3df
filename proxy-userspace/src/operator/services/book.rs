//! A group's config: what is wanted of it now, and what it keeps for nodes that lag.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::request::{Group, Revision};
use crate::{
    config,
    model::{
        Port, ServiceName,
        settings::{Config, Service},
    },
    operator::api::Obstacle,
};

/// How long a port stays in a config after the last sign that anything leads to it.
pub const LINGER: Duration = Duration::from_secs(15);
/// A ConfigMap's 1 MiB, less room for the keys beside `services`.
const MAX_BYTES: usize = (1 << 20) - 4096;
/// How many configs a proxy may be behind and still be placed.
const HISTORY: usize = 256;

#[derive(Default)]
pub struct Book {
    entries: BTreeMap<ServiceName, Entry>,
    /// When each listen port was last wanted or routed to.
    needed: HashMap<Port, Instant>,
    base: Config,
    text: String,
    /// Counts the texts.
    edition: u64,
    /// The hashes of the latest editions, newest first.
    hashes: VecDeque<String>,
}

#[derive(Clone)]
struct Entry {
    service: Service,
    line: String,
    /// What it was last made from, and the first edition to show that.
    source: Option<(Revision, u64)>,
}

/// An entry for the next edition. One that only lingers has no revision.
pub type Draft = (Service, Option<Revision>);

impl Book {
    /// Takes up a predecessor's entries. They linger unless they turn out to be wanted.
    pub fn resume(mut base: Config, now: Instant) -> Self {
        let services = std::mem::take(&mut base.services);
        let mut book = Self {
            base,
            ..Self::default()
        };
        for service in services {
            book.keep(service.ports.iter().map(|it| it.listen_port), now);
            book.entries
                .insert(service.name.clone(), book.entry(service));
        }
        book
    }

    pub fn base(&self) -> &Config {
        &self.base
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// What a proxy reports once it has applied the text.
    pub fn hash(&self) -> &str {
        self.hashes.front().map_or("", String::as_str)
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.entries.values().map(|it| &it.service)
    }

    pub fn service(&self, name: &ServiceName) -> Option<&Service> {
        Some(&self.entries.get(name)?.service)
    }

    /// Whether the config with this hash shows the latest revision of a Service.
    pub fn is_current(&self, name: &ServiceName, hash: &str) -> bool {
        let age = self.hashes.iter().position(|it| it == hash);
        let source = self.entries.get(name).and_then(|it| it.source.as_ref());
        age.zip(source)
            .is_some_and(|(age, (_, since))| self.edition - age as u64 >= *since)
    }

    /// Notes that something led to these ports at `time`.
    pub fn keep(&mut self, ports: impl IntoIterator<Item = Port>, time: Instant) {
        for port in ports {
            let last = self.needed.entry(port).or_insert(time);
            *last = time.max(*last);
        }
    }

    /// Makes the next edition, and returns the Services that it has no room for. To each draft it
    /// adds the ports that linger, and a draft that then has none is dropped.
    pub fn compose(
        &mut self,
        group: &Group,
        drafts: Vec<Draft>,
        now: Instant,
    ) -> Vec<(ServiceName, Obstacle)> {
        self.needed.retain(|_, last| now < *last + LINGER);
        let mut entries = Vec::new();
        for (mut service, revision) in drafts {
            self.keep(service.ports.iter().map(|it| it.listen_port), now);
            let old = self.entries.get(&service.name);
            for port in old.iter().flat_map(|it| &it.service.ports) {
                let is_wanted = service
                    .ports
                    .iter()
                    .any(|it| it.listen_port == port.listen_port);
                if !is_wanted && self.needed.contains_key(&port.listen_port) {
                    service.ports.push(*port);
                }
            }
            if service.ports.is_empty() {
                continue;
            }
            service.ports.sort_by_key(|it| it.listen_port);
            let known = old.and_then(|it| it.source.clone());
            let source =
                revision.map(|new| known.filter(|it| it.0 == new).unwrap_or((new, u64::MAX)));
            entries.push(Entry {
                source,
                ..self.entry(service)
            });
        }
        let left_out = self.fit(group, &mut entries);
        let named = entries.into_iter().map(|it| (it.service.name.clone(), it));
        let before = std::mem::replace(&mut self.entries, named.collect());
        let lines = self.entries.values().map(|it| &it.line);
        if self.edition == 0
            || self.base != group.base
            || !lines.eq(before.values().map(|it| &it.line))
        {
            self.publish(&group.base);
        }
        for (_, since) in self.entries.values_mut().flat_map(|it| &mut it.source) {
            *since = self.edition.min(*since);
        }
        left_out
    }

    fn entry(&self, service: Service) -> Entry {
        let line = match self.entries.get(&service.name) {
            Some(old) if old.service == service => old.line.clone(),
            _ => config::service_to_json(&service),
        };
        Entry {
            service,
            line,
            source: None,
        }
    }

    /// Leaves out what would make a gateway refuse the whole config. Those already in it come
    /// first, and of them those that have grown least.
    fn fit(&self, group: &Group, entries: &mut Vec<Entry>) -> Vec<(ServiceName, Obstacle)> {
        entries.sort_by_cached_key(|it| match self.entries.get(&it.service.name) {
            Some(old) => it.line.len().saturating_sub(old.line.len()),
            None => usize::MAX,
        });
        let mut left_out = Vec::new();
        let mut refuse = |entry: &Entry, limit: String| {
            let why = format!(
                "it would take ProxyGroup {} past {limit}; use another group",
                group.name
            );
            left_out.push((entry.service.name.clone(), Obstacle::new("GroupFull", why)));
        };
        let (mut bytes, mut services, mut ports) = (0, 0, 0);
        entries.retain(|it| {
            let (size, count) = (it.line.len() + "- \n".len(), it.service.ports.len());
            if bytes + size > MAX_BYTES {
                refuse(it, "the 1 MiB of config that a ConfigMap holds".into());
            } else if services == Config::MAX_SERVICES {
                refuse(it, format!("{} Services", Config::MAX_SERVICES));
            } else if ports + count > Config::MAX_PORTS {
                refuse(it, format!("{} ports", Config::MAX_PORTS));
            } else {
                (bytes, services, ports) = (bytes + size, services + 1, ports + count);
                return true;
            }
            false
        });
        while group.host_network
            && let Some(index) = one_run_too_many(entries)
        {
            let limit = format!(
                "{} runs of listen ports on the host's network",
                Config::MAX_RUNS
            );
            refuse(&entries.remove(index), limit);
        }
        left_out
    }

    fn publish(&mut self, base: &Config) {
        self.base = base.clone();
        let frame: BTreeMap<String, serde_json::Value> =
            serde_json::from_str(&config::to_json(base)).expect("a config is a JSON object");
        let others = frame.iter().filter(|(key, _)| *key != "services");
        self.text = others
            .map(|(key, value)| format!("{key}: {value}\n"))
            .collect();
        self.text += if self.entries.is_empty() {
            "services: []\n"
        } else {
            "services:\n"
        };
        for entry in self.entries.values() {
            self.text.extend(["- ", &entry.line, "\n"]);
        }
        let services = self.services().cloned().collect();
        self.hashes.push_front(config::hash(&Config {
            services,
            ..base.clone()
        }));
        self.hashes.truncate(HISTORY);
        self.edition += 1;
    }
}

/// While there are too many runs of ports, the last entry that is a run by itself, or else the last.
fn one_run_too_many(entries: &[Entry]) -> Option<usize> {
    let ports_of = |entry: &Entry| -> Vec<_> {
        let ports = entry.service.ports.iter();
        ports
            .map(|it| (it.protocol, it.listen_port.get()))
            .collect()
    };
    let all: BTreeSet<_> = entries.iter().flat_map(ports_of).collect();
    let begins = |&(protocol, port): &(_, u16)| !all.contains(&(protocol, port - 1));
    if all.iter().filter(|it| begins(it)).count() <= Config::MAX_RUNS {
        return None;
    }
    let is_alone = |it: &(_, u16)| begins(it) && !all.contains(&(it.0, it.1 + 1));
    let alone = entries
        .iter()
        .rposition(|it| ports_of(it).iter().any(is_alone));
    alone.or(entries.len().checked_sub(1))
}
