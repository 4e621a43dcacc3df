//! A group's config has limits, past which a gateway refuses all of it. This keeps it within them,
//! and gives each namespace a share, so that no team displaces another.
//!
//! What is in the config stays. A newcomer or an edit gets in only if there is room for it, and
//! the addresses of Pods get what is left.

use std::collections::{BTreeMap, HashMap};

use serde_json::json;

use super::{
    request::{Group, Revision},
    runs::{self, Runs},
};
use crate::{
    config,
    model::{
        ServiceName,
        settings::{Config, Service},
        tenancy::PodNetworks,
    },
    operator::api::NotReady,
};

/// A ConfigMap's 1 MiB, less room for its key and metadata.
const MAX_BYTES: usize = (1 << 20) - 4096;
/// What Services may not take, so that the cluster can gain nodes without displacing one.
const SPARE_BYTES: usize = 64 << 10;
/// The indentation, dash and line end around an item.
const ITEM_BYTES: usize = "  - \n".len();

pub type Entries = BTreeMap<ServiceName, Entry>;

#[derive(Clone)]
pub struct Entry {
    /// Without the addresses of the Pods that it admits.
    pub service: Service,
    pub bytes: usize,
    /// What it was last made from, and the first version to show that.
    pub source: Option<(Revision, u64)>,
}

impl Entry {
    pub fn new(service: Service) -> Self {
        let lines = [
            Some(config::service_to_json(&service)),
            config::clients_to_json(&service),
            (service.target_service.as_ref())
                .map(|name| json!({"service": service.name, "name": name}).to_string()),
        ];
        Self {
            bytes: lines
                .iter()
                .flatten()
                .map(|line| line.len() + ITEM_BYTES)
                .sum(),
            service,
            source: None,
        }
    }

    fn load(&self) -> Load {
        [self.bytes, 1, self.service.ports.len(), 1]
    }
}

/// Bytes, Services, ports, and the ids that a proxy has for Services.
type Load = [usize; 4];
const LIMITS: [&str; 4] = [
    "the 1 MiB of config that a ConfigMap holds",
    "4,096 Services",
    "16,384 ports",
    "8,192 Services, with those that were removed and may still have flows",
];

/// A namespace may hold three times what it leaves free. So the first takes at most three
/// quarters, and there is always something left for the next.
pub fn is_within_share(held: usize, free: usize) -> bool {
    held <= 3 * free
}

/// What the entries take.
struct Usage<'a> {
    group: &'a Group,
    capacity: Load,
    total: Load,
    by_namespace: HashMap<String, Load>,
    /// On the host's network, the listen ports of this version and of the last.
    runs: Option<Runs>,
}

impl Usage<'_> {
    fn replace(&mut self, old: Option<&Entry>, new: &Entry) {
        let own = self.by_namespace.entry(new.service.namespace().into());
        for load in [own.or_default(), &mut self.total] {
            *load = after(*load, old, new);
        }
    }

    /// Enters the change, or names the limit that it would pass.
    fn try_replace(&mut self, old: Option<&Entry>, new: &Entry) -> Result<(), String> {
        let own = self.by_namespace.get(new.service.namespace());
        let own = after(own.copied().unwrap_or_default(), old, new);
        let total = after(self.total, old, new);
        let is_shared =
            (self.group.allowed_namespaces.as_ref()).is_none_or(|allowed| allowed.len() > 1);
        for (n, limit) in LIMITS.iter().enumerate() {
            if total[n] <= self.total[n] {
                continue;
            }
            let free = self.capacity[n].checked_sub(total[n]).ok_or(*limit)?;
            if is_shared && !is_within_share(own[n], free) {
                return Err(format!("this namespace's share of {limit}"));
            }
        }
        if (self.runs.as_mut()).is_some_and(|runs| !runs.try_add(&new.service, is_shared)) {
            return Err(runs::LIMIT.into());
        }
        self.replace(old, new);
        Ok(())
    }
}

fn after(load: Load, old: Option<&Entry>, new: &Entry) -> Load {
    let (old, new) = (old.map(Entry::load).unwrap_or_default(), new.load());
    std::array::from_fn(|n| load[n] + new[n] - old[n])
}

/// The next entries, and those of the `wanted` that there is no room for. These stay as they were
/// `before`. The earlier of two wanted entries is served first. The Services `in_use` have an id in
/// the proxies, also after their removal.
pub fn fit<'a>(
    group: &Group,
    before: &Entries,
    in_use: impl Iterator<Item = &'a ServiceName>,
    wanted: Vec<Entry>,
) -> (Entries, Vec<(ServiceName, NotReady)>) {
    let max_bytes = max_bytes(group);
    let services = || before.values().map(|entry| &entry.service);
    let mut usage = Usage {
        group,
        capacity: [
            max_bytes.saturating_sub(SPARE_BYTES),
            Config::MAX_SERVICES - usize::from(group.host_network),
            Config::MAX_PORTS,
            2 * Config::MAX_SERVICES,
        ],
        total: Load::default(),
        by_namespace: HashMap::new(),
        runs: group.host_network.then(|| Runs::of(services())),
    };
    let mut entries = Entries::new();
    for old in wanted
        .iter()
        .filter_map(|entry| before.get(&entry.service.name))
        .filter(|old| group.check_floating(&old.service).is_ok())
    {
        usage.replace(None, old);
        entries.insert(old.service.name.clone(), old.clone());
    }
    for removed in in_use.filter(|name| !entries.contains_key(*name)) {
        let own = usage.by_namespace.entry(removed.namespace().into());
        for [.., ids] in [own.or_default(), &mut usage.total] {
            *ids += 1;
        }
    }
    let mut left_out = Vec::new();
    let mut refuse = |name: &ServiceName, limit: &str| {
        let group = &group.name;
        let why = format!("it would take ProxyGroup {group} past {limit}; use another group");
        left_out.push((name.clone(), NotReady::new("GroupFull", why)));
    };
    for new in wanted {
        let name = new.service.name.clone();
        match usage.try_replace(entries.get(&name), &new) {
            Ok(()) => drop(entries.insert(name, new)),
            Err(limit) => refuse(&name, &limit),
        }
    }

    // Only the cluster's own growth, or a config that was edited by hand, makes this drop any.
    loop {
        let services = entries.values().map(|entry| &entry.service);
        let placeholder = (usage.runs.as_ref()).map_or(Ok(None), |runs| {
            runs.placeholder(services, group.configured_addresses())
        });
        let limit = match placeholder.map(|service| service.map(Entry::new)) {
            Ok(placeholder) if bytes(entries.values().chain(&placeholder)) <= max_bytes => {
                entries.extend(placeholder.map(|entry| (entry.service.name.clone(), entry)));
                break;
            }
            Ok(_) => LIMITS[0],
            Err(limit) => limit,
        };
        let weight = |entry: &&Entry| (usage.by_namespace[entry.service.namespace()], entry.bytes);
        let Some(name) =
            (entries.values().max_by_key(weight)).map(|entry| entry.service.name.clone())
        else {
            break;
        };
        entries.remove(&name);
        refuse(&name, limit);
    }
    (entries, left_out)
}

/// The Services as they are written. Each also lists the Pods that it admits, for a proxy that has
/// not listed them itself, unless that takes more room than the shorter lists have left.
pub fn with_pods(group: &Group, entries: &Entries, pods: &PodNetworks) -> Vec<Service> {
    let mut free = max_bytes(group).saturating_sub(bytes(entries.values()));
    let mut services = Vec::from_iter(entries.values().map(|entry| entry.service.clone()));
    let mut in_turn = Vec::from_iter(
        services
            .iter_mut()
            .filter(|service| service.clients.is_some()),
    );
    in_turn.sort_by_cached_key(|service| pods.count_for(service));
    for service in in_turn {
        let networks = Vec::from_iter(pods.admitted_by(service).flatten().copied());
        let lengths = networks
            .iter()
            .map(|network| network.to_string().len() + "\"\",".len());
        let Some(left) = free.checked_sub(lengths.sum()) else {
            break;
        };
        free = left;
        service.allow_from.get_or_insert_default().extend(networks);
    }
    services
}

/// The bytes that the rest of the config leaves to the Services.
fn max_bytes(group: &Group) -> usize {
    MAX_BYTES.saturating_sub(config::to_lines(&group.base).len())
}

fn bytes<'a>(entries: impl Iterator<Item = &'a Entry>) -> usize {
    entries.map(|entry| entry.bytes).sum()
}
