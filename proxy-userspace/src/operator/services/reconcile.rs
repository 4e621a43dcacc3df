//! One reconcile of all Services, and what is remembered from one to the next.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Instant, UNIX_EPOCH},
};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::ObjectMeta, jiff::Timestamp};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::Notify;
use tracing::warn;

use super::{
    admission::{self, Admission},
    agents::{self, Agents},
    allocator::PortAllocator,
    desired::DesiredConfig,
    floating::Planner,
    identity::Identity,
    policies::{self, census::Findings, status::Reporter},
    ports,
    publish::Publisher,
    reports::Reports,
    request::{Group, Request, Revision},
    resources,
    route_check::RouteChecks,
    snapshot::{self, Snapshot},
    topology::{Sources, Topology},
    warnings::{Facts, Histories, drains::Cuts},
    writes::Writes,
};
use crate::{
    config,
    k8s::addresses::AddressWatch,
    model::settings::Config,
    operator::{
        Context,
        api::{Condition, GroupType, NotReady, ProxyGroup},
        cache::is_ours,
        names::{self, CONFIG_KEY},
    },
};

/// The allocator's ConfigMap, and its key.
const RECORD: &str = "outfall-ports";
const RECORD_KEY: &str = "ports";
const NO_FREE_PORT: &str = "this namespace has its share of the listen ports that are left";

pub struct Controller {
    context: Arc<Context>,
    pods: Arc<AddressWatch>,
    sources: Sources,
    reports: Reports,
    checks: RouteChecks,
    planner: Planner,
    identity: Identity,
    histories: Histories,
    /// By the uid of their resource.
    requests: HashMap<String, Arc<Request>>,
    policies: HashMap<Revision, Arc<policies::request::Request>>,
    /// As it was last written. `None` before the first reconcile.
    allocator: Option<PortAllocator>,
    /// By group.
    configs: BTreeMap<String, DesiredConfig>,
    /// The version of each ConfigMap that its last write gave, or why that failed.
    stored: HashMap<String, Result<Option<String>, String>>,
    pub writes: Writes,
}

impl Controller {
    pub fn new(
        context: Arc<Context>,
        pods: Arc<AddressWatch>,
        sources: Sources,
        changed: Arc<Notify>,
    ) -> Self {
        let slices = Api::namespaced(context.kube.client.clone(), &context.settings.namespace);
        Self {
            context,
            pods,
            sources,
            reports: Reports::new(changed.clone()),
            checks: RouteChecks::new(slices, changed),
            planner: Planner::default(),
            identity: Identity::default(),
            histories: Histories::default(),
            requests: HashMap::new(),
            policies: HashMap::new(),
            allocator: None,
            configs: BTreeMap::new(),
            stored: HashMap::new(),
            writes: Writes::default(),
        }
    }

    /// Says whether the allocator and every config were written.
    pub async fn reconcile(&mut self, findings: &Findings) -> bool {
        let home = self.context.settings.namespace.clone();
        let mut groups = self.context.groups.all();
        groups.retain(|group| group.metadata.deletion_timestamp.is_none());
        let mut snapshot = self.snapshot(&groups);
        let mut allocator = (self.allocator.take()).unwrap_or_else(|| self.take_over(&snapshot));
        self.track_groups(&snapshot, &mut allocator);
        let withheld = self.planner.plan(&mut snapshot, &self.configs);
        self.context.withheld.send_replace(withheld);
        self.identity.plan(&mut snapshot);
        let mut admissions = admission::admit(&snapshot);
        let mut verdicts = policies::admit(&snapshot, &self.configs);

        // No config names a port before the record has it.
        let admitted = snapshot.declared.iter().zip(&admissions);
        let admitted = admitted.filter(|(_, verdict)| matches!(verdict, Admission::Admitted(_)));
        let requests = admitted.map(|(declared, _)| &*declared.request);
        let mut next = allocator.clone();
        ports::update(&mut next, &snapshot, requests, &self.configs);
        let record = ObjectMeta {
            name: Some(RECORD.into()),
            namespace: Some(home.clone()),
            ..Default::default()
        };
        let recorded = self.store(record, RECORD_KEY, next.text()).await;
        let portless = match &recorded {
            Ok(()) => {
                allocator = next;
                NotReady::new("NoFreePort", NO_FREE_PORT)
            }
            Err(why) => NotReady::new("WriteFailed", why),
        };

        admission::compose(
            &mut self.configs,
            &snapshot,
            (&mut admissions, &mut verdicts),
            (&allocator, &portless),
            &self.identity,
        );
        let mut unwritten = HashMap::new();
        for group in &groups {
            let Some(desired) = self.configs.get(&group.name_any()) else {
                continue;
            };
            self.reports.expect(&group.name_any(), desired.hashes());
            let (metadata, text) = (names::config_metadata(group, &home), desired.text().into());
            if let Err(why) = self.store(metadata, CONFIG_KEY, text).await {
                unwritten.insert(group.name_any(), why);
            }
        }

        let late_drains = self.context.late_drains.all();
        let facts = Facts {
            configs: &self.configs,
            cuts: &Cuts::read(late_drains.iter().map(Arc::as_ref), Timestamp::now()),
            has_namespace: &|name| self.context.namespaces.get("", name).is_some(),
        };
        snapshot.warnings = self.histories.update(&snapshot, &facts);
        let publisher = Publisher {
            context: &self.context,
            snapshot: &snapshot,
            configs: &self.configs,
            allocator: &allocator,
            unwritten: &unwritten,
            past: &self.writes,
        };
        let reporter = Reporter {
            snapshot: &snapshot,
            configs: &self.configs,
            unwritten: &unwritten,
            keys_failure: self.writes.failure(&agents::title()),
            findings,
        };
        let changes = reporter.changes(&verdicts, Timestamp::now()).into_iter();
        let (urgent, others): (Vec<_>, _) = changes.partition(policies::status::is_urgent);
        let write = |change| policies::status::write(&self.context, change);
        let mut writes = Vec::from_iter(agents::write(&self.context, &snapshot));
        writes.extend(urgent.into_iter().map(write));
        writes.extend(publisher.writes(&admissions, &mut self.checks));
        writes.extend(others.into_iter().map(write));
        self.writes.plan(writes);
        self.allocator = Some(allocator);
        recorded.is_ok() && unwritten.is_empty()
    }

    fn snapshot(&mut self, groups: &[Arc<ProxyGroup>]) -> Snapshot {
        let declared = snapshot::declared(&self.context, &mut self.requests);
        let policies = policies::request::Resource::all(&self.context);
        let topology = self.sources.read(&self.context);
        let group = |group: &Arc<ProxyGroup>| (group.name_any(), self.group(group, &topology));
        let groups = BTreeMap::from_iter(groups.iter().map(group));
        let mut gateways = self.context.pods.all();
        gateways.retain(|pod| {
            let group = pod
                .labels()
                .get(names::GROUP)
                .and_then(|name| groups.get(name));
            group.is_none_or(|group| group.kind != GroupType::KubeApiserver)
        });
        Snapshot {
            now: Instant::now(),
            time: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            pods: self.pods.networks().unwrap_or_default(),
            own_node: snapshot::own_node(&self.context),
            routes: snapshot::routes(&self.context, &declared),
            proxies: self.reports.poll_all(gateways),
            agents: Agents::read(&self.context),
            policies: policies::request::declared(policies, &mut self.policies),
            warnings: HashMap::new(),
            topology,
            declared,
            groups,
        }
    }

    fn group(&self, resource: &ProxyGroup, topology: &Topology) -> Group {
        let (context, name) = (&self.context, resource.name_any());
        let class = resource.spec.proxy_class.as_ref();
        let class = class.and_then(|class| context.classes.get("", class));
        let before = match self.configs.get(&name) {
            Some(desired) => Cow::Borrowed(desired.config()),
            None => Cow::Owned(self.stored_config(&name)),
        };
        let pods = context.pods_of(&name);
        let cluster = (topology, &*context.settings.cluster_domain);
        resources::group(resource, class.as_deref(), &before, &pods, cluster)
    }

    /// Takes up the last leader's ports, and the Services that it found ready.
    fn take_over(&mut self, snapshot: &Snapshot) -> PortAllocator {
        for declared in &snapshot.declared {
            let request = &declared.request;
            if let Some(status) = declared.resource.status()
                && let Some(ready) = Condition::find(&status.conditions, Condition::READY)
                && (ready.holds() && ready.observed_generation == request.generation)
            {
                self.checks.trust(request.key.clone(), request.revision());
            }
        }
        ports::recover(self.stored_text(RECORD, RECORD_KEY).as_deref(), snapshot)
    }

    /// Sees to it that the groups with a data plane, and no others, have a desired config.
    fn track_groups(&mut self, snapshot: &Snapshot, allocator: &mut PortAllocator) {
        let mut before = std::mem::take(&mut self.configs);
        let groups = snapshot.groups.values();
        for Group { name, .. } in groups.filter(|group| group.kind != GroupType::KubeApiserver) {
            let desired = before.remove(name).unwrap_or_else(|| {
                let mut config = self.stored_config(name);
                ports::drop_unallocated(&mut config, allocator, snapshot.time);
                DesiredConfig::resume(config, snapshot.now)
            });
            self.configs.insert(name.clone(), desired);
        }
        let maps = Vec::from_iter(self.configs.keys().map(|group| names::of_group(group)));
        (self.stored).retain(|name, _| name == RECORD || maps.contains(name));
    }

    fn stored_config(&self, group: &str) -> Config {
        let text = self.stored_text(&names::of_group(group), CONFIG_KEY);
        let config = text.and_then(|text| config::parse(group, text.as_bytes()).ok());
        config.unwrap_or_default()
    }

    fn stored_text(&self, name: &str, key: &str) -> Option<String> {
        let home = &self.context.settings.namespace;
        let map = self.context.config_maps.get(home, name)?;
        let data = map.data.as_ref().filter(|_| is_ours(&*map))?;
        data.get(key).cloned()
    }

    /// Writes a ConfigMap of one key, unless it is as the last write left it.
    async fn store(&mut self, metadata: ObjectMeta, key: &str, text: String) -> Result<(), String> {
        let maps = &self.context.config_maps;
        let name = metadata.name.clone().unwrap_or_default();
        if let Some(live) = maps.get(&self.context.settings.namespace, &name)
            && self.stored.get(&name) == Some(&Ok(live.resource_version()))
            && live.metadata.owner_references == metadata.owner_references
            && (metadata.annotations.iter().flatten())
                .all(|(key, value)| live.annotations().get(key) == Some(value))
            && live.data.as_ref().and_then(|data| data.get(key)) == Some(&text)
        {
            return Ok(());
        }
        let map = json!({"metadata": metadata, "data": {key: text}});
        let outcome = (maps.apply(&map).await)
            .map(|map| map.resource_version())
            .map_err(|cause| format!("cannot write ConfigMap {name}: {cause}"));
        let before = self.stored.insert(name, outcome.clone());
        if let Err(why) = &outcome
            && before.as_ref() != Some(&outcome)
        {
            warn!("{why}");
        }
        outcome.map(drop)
    }
}
