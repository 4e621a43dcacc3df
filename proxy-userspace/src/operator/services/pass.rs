//! One pass, and what is remembered from one to the next.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Instant,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::Notify;
use tracing::warn;

use super::{
    book::Book,
    configs::{self, Admission},
    exposure::Exposure,
    ledger::Ledger,
    objects::{self, Route},
    ports,
    reach::Trials,
    reports::Reports,
    request::Request,
    resources,
    topology::Sources,
    world::{Case, Resource, World, unix_time},
    writes::Writes,
};
use crate::{
    config, datapath,
    k8s::addresses::AddressWatch,
    model::settings::Config,
    operator::{
        Context,
        api::{Condition, GroupType, Obstacle, ProxyGroup},
        cache::is_ours,
        names,
    },
};

/// The ledger's ConfigMap, and its key.
const RECORD: &str = "outfall-ports";
const RECORD_KEY: &str = "ports";

pub struct Controller {
    context: Arc<Context>,
    pods: Arc<AddressWatch>,
    sources: Sources,
    reports: Reports,
    trials: Trials,
    /// By the uid of their resource.
    requests: HashMap<String, Arc<Request>>,
    /// As it was last written. `None` before the first pass.
    ledger: Option<Ledger>,
    /// By group.
    books: BTreeMap<String, Book>,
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
        let slices = Api::namespaced(context.link.client.clone(), &context.settings.namespace);
        Self {
            context,
            pods,
            sources,
            reports: Reports::new(changed.clone()),
            trials: Trials::new(slices, changed),
            requests: HashMap::new(),
            ledger: None,
            books: BTreeMap::new(),
            stored: HashMap::new(),
            writes: Writes::default(),
        }
    }

    /// Says whether the ledger and every config were written.
    pub async fn pass(&mut self) -> bool {
        let mut groups = self.context.groups.all();
        groups.retain(|it| it.metadata.deletion_timestamp.is_none());
        let world = self.look(&groups);
        let mut ledger = self.ledger.take().unwrap_or_else(|| self.take_over(&world));
        self.open_books(&world, &mut ledger);
        let mut admissions = configs::admit(&world);

        let verdicts = world.cases.iter().zip(&admissions);
        let admitted = verdicts.filter(|it| matches!(it.1, Admission::Admitted(_)));
        let mut next = ledger.clone();
        ports::update(
            &mut next,
            &world,
            admitted.map(|it| &*it.0.request),
            &self.books,
        );
        let record = ObjectMeta {
            name: Some(RECORD.into()),
            namespace: Some(self.context.settings.namespace.clone()),
            ..Default::default()
        };
        let recorded = self.store(record, RECORD_KEY, next.text()).await;
        let portless = match &recorded {
            Ok(()) => {
                ledger = next;
                let why = "this namespace has its share of the listen ports that are left";
                Obstacle::new("NoFreePort", why)
            }
            Err(why) => Obstacle::new("WriteFailed", why),
        };

        configs::compose(&mut self.books, &world, &mut admissions, &ledger, &portless);
        let mut unwritten = HashMap::new();
        for group in &groups {
            let Some(book) = self.books.get(&group.name_any()) else {
                continue;
            };
            self.reports.expect(&group.name_any(), book.hashes());
            let metadata = names::config_metadata(group, &self.context.settings.namespace);
            if let Err(why) = self
                .store(metadata, names::CONFIG_KEY, book.text().into())
                .await
            {
                unwritten.insert(group.name_any(), why);
            }
        }

        let exposure = Exposure {
            context: &self.context,
            world: &world,
            books: &self.books,
            ledger: &ledger,
            unwritten: &unwritten,
            past: &self.writes,
            trials: &mut self.trials,
        };
        let writes = exposure.writes(&admissions);
        self.writes.plan(writes);
        self.ledger = Some(ledger);
        recorded.is_ok() && unwritten.is_empty()
    }

    fn look(&mut self, groups: &[Arc<ProxyGroup>]) -> World {
        let cases = self.cases();
        let (context, home) = (&self.context, &self.context.settings.namespace);
        let topology = self.sources.read(context);
        let groups = groups.iter().map(|resource| {
            let name = resource.name_any();
            let class = resource
                .spec
                .proxy_class
                .as_ref()
                .and_then(|it| context.classes.get("", it));
            let before = match self.books.get(&name) {
                Some(book) => Cow::Borrowed(book.config()),
                None => Cow::Owned(self.stored_config(&name)),
            };
            let pods = context.pods_of(&name);
            (
                name,
                resources::group(
                    resource,
                    class.as_deref(),
                    &before,
                    pods.iter().map(|it| &**it),
                    (&topology, &context.settings.cluster_domain),
                ),
            )
        });
        let groups: BTreeMap<_, _> = groups.collect();
        let mut gateways = context.pods.all();
        gateways.retain(|pod| {
            let group = pod.labels().get(names::GROUP).and_then(|it| groups.get(it));
            group.is_none_or(|it| it.kind != GroupType::KubeApiserver)
        });
        let mut backings = context.services.all();
        backings.retain(|it| objects::is_backing(it, home));
        backings.extend(
            cases
                .iter()
                .filter_map(|it| it.backing.clone().filter(|it| is_ours(&**it))),
        );
        let backings: HashMap<_, _> = backings.into_iter().map(|it| (it.name_any(), it)).collect();
        World {
            now: Instant::now(),
            time: unix_time(),
            pods: self.pods.networks().unwrap_or_default(),
            topology,
            own_node: own_node(context),
            cases,
            groups,
            routes: backings
                .into_iter()
                .map(|(name, it)| (name, Route::of(&it)))
                .collect(),
            proxies: self.reports.hear(gateways),
        }
    }

    fn cases(&mut self) -> Vec<Case> {
        let (context, mut known) = (&self.context, std::mem::take(&mut self.requests));
        let (services, home) = (&context.services, &context.settings.namespace);
        let egress = context
            .egress_services
            .all()
            .into_iter()
            .map(Resource::Egress);
        let ingress = context
            .ingress_services
            .all()
            .into_iter()
            .map(Resource::Ingress);
        let mut cases = Vec::new();
        for resource in egress.chain(ingress) {
            let metadata = resource.metadata();
            let uid = metadata.uid.clone().unwrap_or_default();
            let namespace = metadata.namespace.as_deref().unwrap_or_default();
            let (request, front) = match &resource {
                Resource::Egress(it) => {
                    let kept = known
                        .remove(&uid)
                        .filter(|it| Some(it.generation) == metadata.generation);
                    let request = kept.or_else(|| resources::egress(it, home).map(Arc::new));
                    (request, services.get(namespace, &it.name_any()))
                }
                // It changes with its Service too.
                Resource::Ingress(it) => {
                    let service = services.get(namespace, &it.spec.service);
                    (
                        resources::ingress(it, service.as_deref(), home).map(Arc::new),
                        None,
                    )
                }
            };
            if let Some(request) = request.filter(|_| metadata.deletion_timestamp.is_none()) {
                self.requests.insert(uid, request.clone());
                cases.push(Case {
                    backing: services.get(home, &request.backing),
                    resource,
                    request,
                    front,
                });
            }
        }
        cases.sort_by_key(|it| {
            it.resource
                .metadata()
                .creation_timestamp
                .as_ref()
                .map(|it| it.0)
        });
        cases
    }

    /// Takes up the last leader's ports, and its word on what is ready.
    fn take_over(&mut self, world: &World) -> Ledger {
        for Case {
            resource, request, ..
        } in &world.cases
        {
            let ready = resource
                .status()
                .and_then(|it| Condition::find(&it.conditions, Condition::READY));
            if ready.is_some_and(|it| it.holds() && it.observed_generation == request.generation) {
                self.trials.trust(request.key.clone(), request.revision());
            }
        }
        ports::recover(self.stored_text(RECORD, RECORD_KEY).as_deref(), world)
    }

    /// Sees to it that the groups with a data plane, and no others, have a book.
    fn open_books(&mut self, world: &World, ledger: &mut Ledger) {
        let has_book = |name: &String| {
            world
                .groups
                .get(name)
                .is_some_and(|it| it.kind != GroupType::KubeApiserver)
        };
        self.books.retain(|name, _| has_book(name));
        for name in world.groups.keys().filter(|it| has_book(it)) {
            if !self.books.contains_key(name) {
                let mut config = self.stored_config(name);
                ports::vet(&mut config, ledger, world.time);
                self.books
                    .insert(name.clone(), Book::resume(config, world.now));
            }
        }
        let names: Vec<_> = self.books.keys().map(|it| names::of_group(it)).collect();
        self.stored
            .retain(|name, _| name == RECORD || names.contains(name));
    }

    fn stored_config(&self, group: &str) -> Config {
        let text = self.stored_text(&names::of_group(group), names::CONFIG_KEY);
        text.and_then(|it| config::parse(group, it.as_bytes()).ok())
            .unwrap_or_default()
    }

    fn stored_text(&self, name: &str, key: &str) -> Option<String> {
        let map = self
            .context
            .config_maps
            .get(&self.context.settings.namespace, name)?;
        map.data
            .as_ref()
            .filter(|_| is_ours(&*map))?
            .get(key)
            .cloned()
    }

    /// Writes a ConfigMap of one key, unless it is as the last write left it.
    async fn store(&mut self, metadata: ObjectMeta, key: &str, text: String) -> Result<(), String> {
        let (maps, name) = (
            &self.context.config_maps,
            metadata.name.clone().unwrap_or_default(),
        );
        if let Some(live) = maps.get(&self.context.settings.namespace, &name)
            && self.stored.get(&name) == Some(&Ok(live.resource_version()))
            && live.metadata.owner_references == metadata.owner_references
            && (metadata.annotations.iter().flatten())
                .all(|(key, it)| live.annotations().get(key) == Some(it))
            && live.data.as_ref().and_then(|it| it.get(key)) == Some(&text)
        {
            return Ok(());
        }
        let outcome = maps
            .apply(&json!({"metadata": metadata, "data": {key: text}}))
            .await;
        let outcome = (outcome.map(|it| it.resource_version()))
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

fn own_node(context: &Context) -> Option<IpAddr> {
    let own = datapath::assigned_addresses().ok()?;
    context.pods.all().iter().find_map(|pod| {
        let status = pod.status.as_ref()?;
        let is_own = own.contains(&status.pod_ip.as_ref()?.parse().ok()?);
        status.host_ip.as_ref().filter(|_| is_own)?.parse().ok()
    })
}
