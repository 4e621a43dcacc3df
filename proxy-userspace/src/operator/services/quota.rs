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
        settings::{Config, Policy, Service},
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

#[derive(Default)]
pub struct Contents {
    pub services: BTreeMap<ServiceName, Entry>,
    pub policies: BTreeMap<ServiceName, PolicyEntry>,
}

impl Contents {
    fn loads(&self) -> impl Iterator<Item = (&ServiceName, Load)> {
        let services = self.services.iter().map(|(name, one)| (name, one.load()));
        services.chain(self.policies.iter().map(|(name, one)| (name, one.load())))
    }

    fn bytes(&self) -> usize {
        self.loads().map(|(_, [bytes, ..])| bytes).sum()
    }
}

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
        [self.bytes, 1, self.service.ports.len(), 0, 1]
    }
}

#[derive(Clone)]
pub struct PolicyEntry {
    pub policy: Policy,
    pub bytes: usize,
    pub source: Option<(Revision, u64)>,
}

impl PolicyEntry {
    pub fn new(policy: Policy) -> Self {
        Self {
            bytes: config::policy_to_json(&policy).len() + ITEM_BYTES,
            policy,
            source: None,
        }
    }

    fn load(&self) -> Load {
        [self.bytes, 0, 0, 1, 1]
    }
}

/// Bytes, Services, ports, policies, and the ids that a proxy has for Services and policies.
type Load = [usize; 5];
const NONE: Load = [0; 5];
const ONE_ID: Load = [0, 0, 0, 0, 1];
const LIMITS: [&str; 5] = [
    "the 1 MiB of config that a ConfigMap holds",
    "4,096 Services",
    "16,384 ports",
    "4,096 policies",
    "8,192 Services and policies, with those that were removed and may still have flows",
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
}

impl Usage<'_> {
    fn replace(&mut self, name: &ServiceName, old: Load, new: Load) {
        let own = self.by_namespace.entry(name.namespace().into());
        for load in [own.or_default(), &mut self.total] {
            *load = after(*load, old, new);
        }
    }

    fn is_shared(&self) -> bool {
        (self.group.allowed_namespaces.as_ref()).is_none_or(|allowed| allowed.len() > 1)
    }

    /// Names the limit that a change would pass.
    fn check(&self, name: &ServiceName, old: Load, new: Load) -> Result<(), String> {
        let own = self.by_namespace.get(name.namespace());
        let own = after(own.copied().unwrap_or_default(), old, new);
        let total = after(self.total, old, new);
        for (n, limit) in LIMITS.iter().enumerate() {
            if total[n] <= self.total[n] {
                continue;
            }
            let free = self.capacity[n].checked_sub(total[n]).ok_or(*limit)?;
            if self.is_shared() && !is_within_share(own[n], free) {
                return Err(format!("this namespace's share of {limit}"));
            }
        }
        Ok(())
    }
}

fn after(load: Load, old: Load, new: Load) -> Load {
    std::array::from_fn(|n| load[n] + new[n] - old[n])
}

/// The next contents, and those of the wanted that there is no room for. Such a Service stays as it
/// was `before`. Such a policy goes, since the agents already capture by its edit. The earlier of two
/// wanted entries is served first. Those `in_use` have an id in the proxies, also after their removal.
pub fn fit<'a>(
    group: &Group,
    before: &Contents,
    in_use: impl Iterator<Item = &'a ServiceName>,
    services: Vec<Entry>,
    policies: Vec<PolicyEntry>,
) -> (Contents, Vec<(ServiceName, NotReady)>) {
    let max_bytes = max_bytes(group);
    let mut usage = Usage {
        group,
        capacity: [
            max_bytes.saturating_sub(SPARE_BYTES),
            Config::MAX_SERVICES - usize::from(group.host_network),
            Config::MAX_PORTS,
            Config::MAX_POLICIES,
            2 * Config::MAX_SERVICES,
        ],
        total: NONE,
        by_namespace: HashMap::new(),
    };
    // On the host's network, the listen ports of this version and of the last.
    let last = before.services.values().map(|entry| &entry.service);
    let mut runs = group.host_network.then(|| Runs::of(last));
    let mut next = kept(group, before, &services, &policies);
    (next.loads()).for_each(|(name, load)| usage.replace(name, NONE, load));
    for name in in_use {
        if !next.services.contains_key(name) && !next.policies.contains_key(name) {
            usage.replace(name, NONE, ONE_ID);
        }
    }
    let mut left_out = Vec::new();
    let mut refuse = |name: &ServiceName, limit: &str| {
        let group = &group.name;
        let why = format!("it would take ProxyGroup {group} past {limit}; use another group");
        left_out.push((name.clone(), NotReady::new("GroupFull", why)));
    };
    for new in services {
        let name = new.service.name.clone();
        let old = next.services.get(&name).map_or(NONE, Entry::load);
        if let Err(limit) = usage.check(&name, old, new.load()) {
            refuse(&name, &limit);
        } else if (runs.as_mut()).is_some_and(|runs| !runs.try_add(&new.service, usage.is_shared()))
        {
            refuse(&name, runs::LIMIT);
        } else {
            usage.replace(&name, old, new.load());
            next.services.insert(name, new);
        }
    }
    for new in policies {
        let name = new.policy.name.clone();
        let old = next.policies.remove(&name).map_or(NONE, |old| old.load());
        if let Err(limit) = usage.check(&name, old, new.load()) {
            refuse(&name, &limit);
        } else {
            usage.replace(&name, old, new.load());
            next.policies.insert(name, new);
        }
    }

    // Only the cluster's own growth, or a config that was edited by hand, makes this drop any.
    loop {
        let services = next.services.values().map(|entry| &entry.service);
        let placeholder = (runs.as_ref()).map_or(Ok(None), |runs| {
            runs.placeholder(services, group.configured_addresses())
        });
        let limit = match placeholder.map(|service| service.map(Entry::new)) {
            Ok(spare) if next.bytes() + spare.as_ref().map_or(0, |one| one.bytes) <= max_bytes => {
                (next.services).extend(spare.map(|entry| (entry.service.name.clone(), entry)));
                break;
            }
            Ok(_) => LIMITS[0],
            Err(limit) => limit,
        };
        let can_help = |(name, _): &(&ServiceName, Load)| {
            limit == LIMITS[0] || next.services.contains_key(name)
        };
        let weight =
            |(name, load): &(&ServiceName, Load)| (usage.by_namespace[name.namespace()], *load);
        let heaviest = next.loads().filter(can_help).max_by_key(weight);
        let Some(name) = heaviest.map(|(name, _)| name.clone()) else {
            break;
        };
        next.services.remove(&name);
        next.policies.remove(&name);
        refuse(&name, limit);
    }
    (next, left_out)
}

/// The wanted entries as they were before, which have the first claim to the room.
fn kept(
    group: &Group,
    before: &Contents,
    services: &[Entry],
    policies: &[PolicyEntry],
) -> Contents {
    let services = services.iter().map(|new| &new.service.name);
    let services =
        services.filter_map(|name| Some((name.clone(), before.services.get(name)?.clone())));
    let policies = policies.iter().map(|new| &new.policy.name);
    let policies =
        policies.filter_map(|name| Some((name.clone(), before.policies.get(name)?.clone())));
    Contents {
        services: (services.filter(|(_, old)| group.check_floating(&old.service).is_ok()))
            .collect(),
        policies: policies.collect(),
    }
}

/// The Services as they are written. Each also lists the Pods that it admits, for a proxy that has
/// not listed them itself, unless that takes more room than the shorter lists have left.
pub fn with_pods(group: &Group, contents: &Contents, pods: &PodNetworks) -> Vec<Service> {
    let mut free = max_bytes(group).saturating_sub(contents.bytes());
    let mut services = Vec::from_iter(
        contents
            .services
            .values()
            .map(|entry| entry.service.clone()),
    );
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

/// The bytes that the rest of the config leaves to the Services and policies.
fn max_bytes(group: &Group) -> usize {
    MAX_BYTES.saturating_sub(config::to_lines(&group.base).len())
}
