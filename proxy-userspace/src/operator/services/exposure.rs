//! The Services and the status of each request, once the configs are written.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use k8s_openapi::{api::core::v1::Service, jiff::Timestamp};
use kube::ResourceExt;
use serde_json::Value;

use super::{
    book::Book,
    configs::Admission,
    gate::Census,
    ledger::Ledger,
    objects, ports,
    reach::{Reach, Trials, Way},
    reports::{Proxy, Word},
    request::{Obstacle, Request},
    world::{Case, World},
    writes::{Write, Writes},
};
use crate::{
    model::{Port, ServiceName},
    operator::{
        Context, Settings,
        api::{Condition, EgressServiceStatus, ListenPort},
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
            let standing = match admission {
                Admission::Waiting(why) | Admission::Refused(why) => Some((0, Some(why.clone()))),
                Admission::Admitted(_) => {
                    self.expose(case, &listen_ports, &ready[&request.group], &mut found)
                }
            };
            statuses.extend(standing.and_then(|it| self.status(case, &listen_ports, it)));
            if self
                .books
                .values()
                .any(|it| it.service(&request.key).is_some())
            {
                served.insert(request.key.as_str());
            }
        }
        self.trials.keep_only(|name| found.sound.contains(name));
        found
            .services
            .extend(self.sweep(&served).into_iter().chain(statuses));
        found.services
    }

    fn expose(
        &mut self,
        case: &'a Case,
        listen_ports: &[Port],
        ready: &[&(Proxy, Word)],
        found: &mut Found<'a>,
    ) -> Standing {
        let request = &case.request;
        let census = Census::take(request, listen_ports, &self.books[&request.group], ready);
        let route = self.world.routes.get(&request.backing);
        let is_moving = route.is_some_and(|it| it.group.as_ref() != Some(&request.group));
        let is_routed = route.is_some_and(|it| it.is_as_asked(request, listen_ports));
        let home = &self.context.settings.namespace;
        let names = [
            format!("Service {home}/{}", request.backing),
            format!("Service {}", request.key),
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
        if route.is_some() {
            found
                .services
                .push(self.apply(&names[1], &case.front, request, &[], objects::front));
        }

        let is_in_place = is_routed
            && case
                .front
                .as_ref()
                .is_some_and(|it| objects::is_alias(it, request));
        let fault = census.fault(&request.group);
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
                    host: objects::host(
                        &request.namespace,
                        &request.owner.name,
                        &self.context.settings,
                    ),
                    backing: request.backing.clone(),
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
        let wish = (request.revision(), listen_ports);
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

    fn status(
        &self,
        case: &Case,
        listen_ports: &[Port],
        (serving, obstacle): (usize, Option<Obstacle>),
    ) -> Option<Write> {
        let (request, before) = (&case.request, case.resource.status.as_ref());
        let ready = match &obstacle {
            None => Condition::new(
                Condition::READY,
                true,
                "Serving",
                format!("ProxyGroup {} carries its traffic", request.group),
            ),
            Some(it) => Condition::new(Condition::READY, false, it.reason, &it.message),
        };
        let ports = request
            .ports
            .iter()
            .zip(listen_ports)
            .map(|(it, listen)| ListenPort {
                protocol: it.protocol,
                port: it.port,
                listen_port: listen.get(),
            });
        let conditions = before.map_or(&[][..], |it| &it.conditions);
        let status = EgressServiceStatus {
            observed_generation: Some(request.generation),
            conditions: Condition::stamped(
                [ready],
                conditions,
                Some(request.generation),
                Timestamp::now(),
            ),
            ports: ports.collect(),
            proxies: serving.try_into().unwrap_or(i32::MAX),
        };
        if before == Some(&status) {
            return None;
        }
        let (context, resource) = (self.context.clone(), case.resource.clone());
        let name = format!("the status of {}", request.key);
        Some(Write::new(name, None, (), async move {
            context.egress_services.set_status(&resource, &status).await
        }))
    }
}
