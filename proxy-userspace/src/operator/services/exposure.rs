//! The Services and the status of each request, once the configs are written.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use serde_json::Value;

use super::{
    book::Book,
    configs::Admission,
    entrances,
    gate::Census,
    ledger::Ledger,
    objects, ports,
    reach::{Reach, Trials, Way},
    reports::{Proxy, Word},
    request::{Group, Request},
    status,
    world::{Case, World},
    writes::{Write, Writes},
};
use crate::{
    model::{Port, ServiceName},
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

/// How many proxies serve a request, and why it is not ready. `None` while that cannot be told.
type Standing = Option<(usize, Option<Obstacle>)>;

impl<'a> Exposure<'a> {
    /// One admission for each of the world's cases. What carries traffic is written first.
    pub fn writes(mut self, admissions: &[Admission]) -> Vec<Write> {
        let world = self.world;
        let ready: HashMap<_, _> = world
            .groups
            .keys()
            .map(|it| (it, world.ready(it)))
            .collect();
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
                    let ready = &ready[&request.group];
                    self.expose(case, &listen_ports, entrances.as_deref(), ready, &mut found)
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
        found.services.extend(self.external_services());
        found
            .services
            .extend(self.sweep(&served).into_iter().chain(statuses));
        found.services
    }

    fn expose(
        &mut self,
        case: &'a Case,
        listen_ports: &[Port],
        entrances: Option<&[Entrance]>,
        ready: &[&(Proxy, Word)],
        found: &mut Found<'a>,
    ) -> Standing {
        let request = &case.request;
        let census = Census::take(request, listen_ports, &self.books[&request.group], ready);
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
            let backing = move |request: &Request, settings: &Settings| {
                objects::backing(request, &ports, settings)
            };
            found.services.push(self.apply(
                &names[0],
                &case.backing,
                request,
                listen_ports,
                backing,
            ));
        }
        if route.is_some() && !request.is_ingress() {
            found
                .services
                .push(self.apply(&names[1], &case.front, request, &[], objects::front));
        }

        let has_alias = (case.front.as_ref()).is_some_and(|it| objects::is_alias(it, request));
        let is_in_place = is_routed && (has_alias || entrances.is_some());
        let fault = census.fault(&request.group).or_else(|| {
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
                };
                match self.trials.try_out(&request.key, way) {
                    Reach::Proven => None,
                    Reach::Unproven => Some(pending()),
                    Reach::Failing(why) => Some(Obstacle::new("NotRouted", why)),
                }
            }
            _ => Some(pending()),
        };
        Some((if is_routed { census.serving } else { 0 }, obstacle))
    }

    fn apply(
        &self,
        name: &str,
        live: &Option<Arc<Service>>,
        request: &Arc<Request>,
        listen_ports: &[Port],
        desired: impl FnOnce(&Request, &Settings) -> Value + Send + 'static,
    ) -> Write {
        let version = live
            .as_ref()
            .and_then(|it| it.metadata.resource_version.as_deref());
        let wish = (request.revision(), &request.ports, listen_ports);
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
            let recall = !self.past.is_stuck(&title);
            let ports = entrances::ports(self.world, name, live.as_deref(), recall);
            let desired = external::service(&resource, home, ports);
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
