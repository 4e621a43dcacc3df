//! The Services and the status of each request, once the configs are written.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::Hash,
    net::IpAddr,
    sync::Arc,
};

use k8s_openapi::api::core::v1::{Pod, Service};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    book::Book,
    configs::Admission,
    entrances,
    gate::Census,
    health_port,
    ledger::Ledger,
    masquerade, objects, ports,
    reach::{Reach, Trials, Way},
    reports::{Proxy, Word},
    request::{Group, Request},
    rotation, status,
    world::{Case, World},
    writes::{Write, Writes},
};
use crate::{
    model::{Port, ServiceName, tenancy::MAX_POD_RULES},
    operator::{
        Context, Settings,
        api::{Entrance, GroupType, Obstacle},
        cache::is_ours,
        external,
    },
};

pub struct Exposure<'a> {
    pub context: &'a Arc<Context>,
    pub world: &'a World,
    pub books: &'a BTreeMap<String, Book>,
    pub ledger: &'a Ledger,
    /// Why a group's config could not be written.
    pub unwritten: &'a HashMap<String, String>,
    pub past: &'a Writes,
    pub trials: &'a mut Trials,
}

/// What a pass gathers.
#[derive(Default)]
struct Found<'a> {
    services: Vec<Write>,
    /// The requests whose Services are in place, with nothing known against them.
    sound: HashSet<&'a ServiceName>,
}

/// What a pass reads once for each group.
struct Carrier<'a> {
    pods: Vec<Arc<Pod>>,
    ready: Vec<&'a (Proxy, Word)>,
    /// The address that its proxies see in place of a Pod's.
    masquerade: Option<IpAddr>,
    /// For the namespaces that admit too many Pods, how many networks each Service may admit.
    rations: HashMap<&'a str, usize>,
    /// What its balancer says is wrong.
    balancer_error: Option<String>,
}

/// How many proxies serve a request, and why it is not ready. `None` while that cannot be told.
type Standing = Option<(usize, Option<Obstacle>)>;

impl<'a> Exposure<'a> {
    /// One admission for each of the world's cases. What carries traffic is written first.
    pub fn writes(mut self, admissions: &[Admission]) -> Vec<Write> {
        let world = self.world;
        let books = self.books.iter();
        let carriers = HashMap::<_, _>::from_iter(books.map(|it| (it.0, self.carrier(it.0, it.1))));
        let (mut found, mut statuses, mut served) = (Found::default(), Vec::new(), HashSet::new());
        for (case, admission) in world.cases.iter().zip(admissions) {
            let request = &*case.request;
            let listen_ports = ports::listen_ports(self.ledger, request).unwrap_or_default();
            let entrances = request
                .is_ingress()
                .then(|| self.entrances(request, &listen_ports));
            let entrances = entrances.flatten();
            let standing = match admission {
                Admission::Waiting(why) | Admission::Refused(why) => Some((0, Some(why.clone()))),
                Admission::Admitted(_) => {
                    let carrier = &carriers[&request.group];
                    self.expose(
                        case,
                        &listen_ports,
                        entrances.as_deref(),
                        carrier,
                        &mut found,
                    )
                }
            };
            statuses
                .extend(standing.and_then(|it| {
                    status::write(self.context, case, &listen_ports, entrances, it)
                }));
            if self
                .books
                .values()
                .any(|it| it.service(&request.key).is_some())
            {
                served.insert(request.key.as_str());
            }
        }
        self.trials.keep_only(|name| found.sound.contains(name));
        found.services.extend(self.labels(&carriers));
        found.services.extend(self.external_services());
        found
            .services
            .extend(self.sweep(&served).into_iter().chain(statuses));
        found.services
    }

    fn carrier(&self, group: &str, book: &'a Book) -> Carrier<'a> {
        Carrier {
            pods: self.context.pods_of(group),
            ready: self.world.ready(group),
            masquerade: masquerade::seen_by(group, self.world),
            rations: self.world.pods.rations(book.services()),
            balancer_error: self
                .external(group)
                .and_then(|it| external::port_error(&it)),
        }
    }

    fn expose(
        &mut self,
        case: &'a Case,
        listen_ports: &[Port],
        entrances: Option<&[Entrance]>,
        carrier: &Carrier<'a>,
        found: &mut Found<'a>,
    ) -> Standing {
        let request = &case.request;
        let chosen = rotation::chosen(request, &carrier.pods);
        let is_narrow = chosen.is_some();
        let is_chosen = |it: &Proxy| chosen.as_ref().is_none_or(|uids| uids.contains(&it.uid));
        let mut ready = carrier.ready.clone();
        if ready.iter().any(|(it, _)| is_chosen(it)) {
            ready.retain(|(it, _)| is_chosen(it));
        }
        let census = Census::take(request, listen_ports, &self.books[&request.group], &ready);
        let route = self.world.routes.get(&request.backing);
        let is_moving = route.is_some_and(|it| it.group.as_ref() != Some(&request.group));
        let is_routed = route.is_some_and(|it| it.is_as_asked(request, listen_ports));
        let home = &self.context.settings.namespace;
        let entrance = request.is_ingress().then(|| external::name(&request.group));
        let names = [
            format!("Service {home}/{}", request.backing),
            match &entrance {
                Some(name) => format!("Service {home}/{name}"),
                None => format!("Service {}", request.key),
            },
        ];
        if is_routed || census.is_open(is_moving) {
            let ports = listen_ports.to_vec();
            let health = health_port::target(&ready, case.backing.as_deref());
            let backing = move |request: &Request, settings: &Settings| {
                objects::backing(request, &ports, is_narrow, health, settings)
            };
            found.services.push(self.apply(
                &names[0],
                &case.backing,
                request,
                (listen_ports, is_narrow, health),
                backing,
            ));
        }
        if route.is_some() && !request.is_ingress() {
            found
                .services
                .push(self.apply(&names[1], &case.front, request, (), objects::front));
        }

        let has_alias = (case.front.as_ref()).is_some_and(|it| objects::is_alias(it, request));
        let is_in_place = is_routed && (has_alias || entrances.is_some());
        let fault = census.fault(&request.group);
        let fault = fault
            .or_else(|| self.hindrance(request, carrier))
            .or_else(|| {
                entrances?.iter().find(|it| it.address.is_none())?;
                Some(Obstacle::new(
                    "AwaitingAddress",
                    external::lack_of_address(&request.group),
                ))
            });
        if is_in_place && fault.is_none() {
            found.sound.insert(&request.key);
        }
        if census.awaited > 0 {
            return None;
        }
        let failure =
            |name: &String| Some(format!("cannot write {name}: {}", self.past.failure(name)?));
        let unwritten = (self.unwritten.get(&request.group).cloned())
            .or_else(|| names.iter().find_map(failure));
        let pending = || match &unwritten {
            Some(why) => Obstacle::new("WriteFailed", why),
            None => Obstacle::new(
                "Pending",
                format!(
                    "waiting for each ready proxy of ProxyGroup {} to program it, and for the nodes to route it",
                    request.group
                ),
            ),
        };
        let obstacle = match route.and_then(|it| it.cluster_ip) {
            _ if fault.is_some() => fault,
            _ if is_in_place && self.trials.is_proven(&request.key, &request.revision()) => None,
            Some(cluster_ip) if is_in_place && census.is_current() => {
                let way = Way {
                    revision: request.revision(),
                    host: has_alias.then(|| {
                        objects::host(
                            &request.namespace,
                            &request.owner.name,
                            &self.context.settings,
                        )
                    }),
                    service: entrance.unwrap_or_else(|| request.backing.clone()),
                    health: (cluster_ip, request.health_port()).into(),
                    listen_ports: listen_ports.iter().map(|it| it.get().into()).collect(),
                    proxies: ready.iter().map(|(it, _)| it.uid.clone()).collect(),
                    needs_pod_addresses: masquerade::needs_pod_addresses(request, self.world),
                };
                match self.trials.try_out(&request.key, way) {
                    Reach::Proven => None,
                    Reach::Unproven => Some(pending()),
                    Reach::Masqueraded(seen) => Some(masquerade::obstacle(seen, &request.group)),
                    Reach::Failing(why) => Some(Obstacle::new("NotRouted", why)),
                }
            }
            _ => Some(pending()),
        };
        Some((if is_routed { census.serving } else { 0 }, obstacle))
    }

    /// What keeps clients from a Service that the proxies forward.
    fn hindrance(&self, request: &Request, carrier: &Carrier<'_>) -> Option<Obstacle> {
        let (group, world) = (&request.group, self.world);
        if let Some(seen) = carrier.masquerade
            && masquerade::needs_pod_addresses(request, world)
        {
            return Some(masquerade::obstacle(seen, group));
        }
        if let Some(&most) = carrier.rations.get(request.namespace.as_str())
            && world.pods.count_for(request.settings.as_ref().ok()?) > most
        {
            let why = format!(
                "only {most} of its Pods' networks are admitted, as its share of the \
                 {MAX_POD_RULES} of ProxyGroup {group}; put CIDRs in spec.allowFrom, or use \
                 another group"
            );
            return Some(Obstacle::new("TooManyClients", why));
        }
        let why = format!(
            "the balancer of ProxyGroup {group} reports {}; if it cannot mix protocols, list \
             one in the group's spec.service.protocols",
            carrier.balancer_error.as_ref()?
        );
        Some(Obstacle::new("BalancerFailed", why))
    }

    /// Marks each proxy with the Services of its [`rotation`].
    fn labels(&self, carriers: &HashMap<&String, Carrier<'_>>) -> Vec<Write> {
        let requests = self.world.cases.iter().map(|it| &*it.request);
        let choosy = Vec::from_iter(requests.filter(|it| rotation::is_choosy(it)));
        let write = |(proxy, word): &(Proxy, Word)| {
            let mut pods = carriers.get(&proxy.group)?.pods.iter();
            let pod = pods.find(|it| it.metadata.uid.as_ref() == Some(&proxy.uid))?;
            let labels = Some(rotation::relabel(pod, word.report()?, &choosy));
            let patch = json!({"metadata": {"labels": labels.filter(|it| !it.is_empty())?}});
            let (context, pod) = (self.context.clone(), pod.clone());
            let name = format!("the labels of Pod {}", pod.name_any());
            let work = async move { context.pods.patch(&pod, patch).await.map(drop) };
            Some(Write::new(name, None, (), work))
        };
        self.world.proxies.iter().filter_map(write).collect()
    }

    fn apply(
        &self,
        name: &str,
        live: &Option<Arc<Service>>,
        request: &Arc<Request>,
        details: impl Hash,
        desired: impl FnOnce(&Request, &Settings) -> Value + Send + 'static,
    ) -> Write {
        let version = live
            .as_ref()
            .and_then(|it| it.metadata.resource_version.as_deref());
        let wish = (request.revision(), &request.ports, details);
        let (context, request) = (self.context.clone(), request.clone());
        Write::new(name.into(), version, wish, async move {
            let desired = desired(&request, &context.settings);
            context.services.apply(&desired).await.map(drop)
        })
    }

    /// Deletes the Services of the resources that are gone, or that no group serves.
    fn sweep(&self, served: &HashSet<&str>) -> Vec<Write> {
        let home = &self.context.settings.namespace;
        let mut services = self.context.services.all();
        services.retain(|it| objects::served_by(it, home).is_some_and(|key| !served.contains(key)));
        let delete = |service: Arc<Service>| {
            let name = format!(
                "Service {}/{}",
                service.namespace().unwrap_or_default(),
                service.name_any()
            );
            let (context, version) = (self.context.clone(), service.resource_version());
            Write::new(name, version.as_deref(), (), async move {
                context.services.delete(&service).await
            })
        };
        services.into_iter().map(delete).collect()
    }

    /// One for each ingress group.
    fn external_services(&self) -> Vec<Write> {
        let groups = self.world.groups.values();
        let write = |group: &Group| {
            let (name, home) = (&group.name, &self.context.settings.namespace);
            let (resource, live) = (self.context.groups.get("", name)?, self.external(name));
            let title = format!("Service {home}/{}", external::name(name));
            // A node port that was lost may be another's by now. One refusal does not show that: the
            // API server frees a Service's ports only after it has announced the deletion.
            let is_stuck = self.past.is_stuck(&title);
            let ports = |may_ask: &dyn Fn(i32) -> bool| {
                entrances::ports(self.world, name, live.as_deref(), may_ask)
            };
            let mut wanted = ports(&|_| true);
            if is_stuck {
                // Only those that are taken are given up, or all if none is seen to be.
                let taken = self.node_ports();
                let rest = ports(&|port| !taken.contains(&port));
                wanted = if rest == wanted {
                    ports(&|_| false)
                } else {
                    rest
                };
            }
            let desired = external::service(&resource, home, wanted);
            let (context, version) = (
                self.context.clone(),
                live.and_then(|it| it.resource_version()),
            );
            Some(Write::new(
                title,
                version.as_deref(),
                desired.to_string(),
                async move { context.services.apply(&desired).await.map(drop) },
            ))
        };
        (groups.filter(|it| it.kind == GroupType::Ingress))
            .filter_map(write)
            .collect()
    }

    fn node_ports(&self) -> HashSet<i32> {
        let services = self.context.services.all();
        let ports = services.iter().flat_map(|it| external::ports(it));
        ports.filter_map(|it| it.node_port).collect()
    }

    fn external(&self, group: &str) -> Option<Arc<Service>> {
        let home = &self.context.settings.namespace;
        let live = self.context.services.get(home, &external::name(group));
        live.filter(|it| is_ours(&**it))
    }

    /// Where clients reach each port of an IngressService, once all are open.
    fn entrances(&self, request: &Request, listen_ports: &[Port]) -> Option<Vec<Entrance>> {
        let service = self.external(&request.group)?;
        let open = entrances::open(&service, request, listen_ports)?;
        let pods = self.context.pods_of(&request.group);
        let entrances = request
            .ports
            .iter()
            .zip(open)
            .map(|(asked, open)| Entrance {
                protocol: asked.protocol,
                port: asked.port,
                address: external::address(&service, open, None, &pods),
                node_port: open.node_port,
            });
        Some(entrances.collect())
    }
}
