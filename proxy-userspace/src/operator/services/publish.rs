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
    admission::Admission,
    agents,
    allocator::PortAllocator,
    desired::DesiredConfig,
    external_ports,
    floating::{self, Ownership},
    health_port, identity, masquerade,
    objects::{self, Endpoints},
    ports,
    readiness::Readiness,
    reports::{Poll, Proxy},
    request::{Group, Request},
    rotation,
    route_check::{Path, RouteChecks, RouteState},
    slices,
    snapshot::{Declared, Snapshot},
    source,
    status::{self, Outcome},
    writes::{Write, Writes},
};
use crate::{
    model::{Port, ServiceName, settings, tenancy::MAX_POD_RULES},
    operator::{
        Context, Settings,
        api::{ExternalPort, GroupType, NotReady},
        cache::is_ours,
        external,
    },
};

pub struct Publisher<'a> {
    pub context: &'a Arc<Context>,
    pub snapshot: &'a Snapshot,
    pub configs: &'a BTreeMap<String, DesiredConfig>,
    pub allocator: &'a PortAllocator,
    /// Why a group's config could not be written.
    pub unwritten: &'a HashMap<String, String>,
    pub past: &'a Writes,
}

/// What a reconcile reads once for each group.
struct GroupView<'a> {
    pods: Vec<Arc<Pod>>,
    ready: Vec<&'a (Proxy, Poll)>,
    /// The address that its proxies see in place of a Pod's.
    masquerade: Option<IpAddr>,
    /// For the namespaces that admit too many Pods, how many networks each Service may admit.
    rule_caps: HashMap<&'a str, usize>,
    /// What its balancer says is wrong.
    balancer_error: Option<String>,
    settings: &'a Group,
    ownership: Ownership,
    /// The agents may begin to wrap for it.
    is_open: bool,
}

/// An admitted request, with all that its Services and its status depend on.
struct Admitted<'a> {
    declared: &'a Declared,
    group: &'a GroupView<'a>,
    listen_ports: &'a [Port],
    /// Of an IngressService, once all are open.
    external_ports: Option<&'a [ExternalPort]>,
    /// The ready proxies that get its connections.
    ready: Vec<&'a (Proxy, Poll)>,
    /// Those are not all of the group's Pods.
    is_narrow: bool,
    /// As [`Ownership::endpoints`] gives them.
    floating: Option<&'a [IpAddr]>,
    readiness: Readiness,
    /// Its ClusterIP Service leads to the right group, endpoints and ports.
    is_routed: bool,
}

impl<'a> Publisher<'a> {
    /// Takes one admission for each declared resource. What carries traffic is written first.
    pub fn writes(&self, admissions: &[Admission], checks: &mut RouteChecks) -> Vec<Write> {
        let groups = self
            .configs
            .keys()
            .map(|name| (name, self.group_view(name)));
        let groups = HashMap::<_, _>::from_iter(groups);
        let (mut writes, mut statuses) = (Vec::new(), Vec::new());
        let (mut served, mut in_place) = (HashSet::new(), HashSet::<&ServiceName>::new());
        for (declared, admission) in self.snapshot.declared.iter().zip(admissions) {
            let request = &*declared.request;
            if (self.configs.values()).any(|desired| desired.service(&request.key).is_some()) {
                served.insert(request.key.as_str());
            }
            let listen_ports = ports::listen_ports(self.allocator, request).unwrap_or_default();
            let external = self.external_ports(request, &listen_ports);
            let is_open = |group: &Group| groups.get(&group.name).is_some_and(|view| view.is_open);
            let gateway = identity::gateway(declared, self.snapshot, is_open);
            let outcome = match admission {
                Admission::Waiting(why) | Admission::Refused(why) => Outcome {
                    not_ready: Some(why.clone()),
                    ..Outcome::default()
                },
                Admission::Admitted(_) => {
                    let group = &groups[&request.group];
                    let one = self.admitted(declared, group, &listen_ports, external.as_deref());
                    writes.extend(self.services(&one));
                    let fault = self.fault(&one);
                    // Its clients would be refused until the agents wrap them.
                    let is_unwrapped = gateway.is_none() && self.needs_wrapper(&one);
                    let fault = fault.or_else(|| is_unwrapped.then(|| self.pending(request)));
                    if one.is_in_place() && fault.is_none() {
                        in_place.insert(&request.key);
                    }
                    if one.readiness.awaited > 0 {
                        continue;
                    }
                    let source = || source::of(request, group.settings, &one.ready);
                    Outcome {
                        is_admitted: true,
                        serving: usize::from(one.is_routed) * one.readiness.serving,
                        source: one.is_routed.then(source).flatten(),
                        not_ready: fault.or_else(|| self.check_route(&one, checks)),
                    }
                }
            };
            let wrapped = gateway.zip(self.snapshot.routes.get(&request.cluster_service));
            let write = status::write(
                self.context,
                declared,
                &listen_ports,
                external,
                wrapped,
                self.snapshot.warnings.get(&request.key),
                outcome,
            );
            statuses.extend(write);
        }
        checks.keep_only(|name| in_place.contains(name));
        writes.extend(slices::writes(self.context, self.snapshot));
        writes.extend(self.labels(&groups));
        writes.extend(self.external_services());
        writes.extend(self.sweep(&served).into_iter().chain(statuses));
        writes
    }

    fn group_view(&self, group: &str) -> GroupView<'a> {
        let settings = &self.snapshot.groups[group];
        GroupView {
            settings,
            ownership: Ownership::of(settings, self.snapshot),
            is_open: identity::is_open(settings, &self.configs[group], self.snapshot),
            pods: self.context.pods_of(group),
            ready: self.snapshot.ready(group),
            masquerade: masquerade::seen_by(group, self.snapshot),
            rule_caps: self.snapshot.pods.rule_caps(self.configs[group].services()),
            balancer_error: self
                .external(group)
                .and_then(|live| external::port_error(&live)),
        }
    }

    fn admitted<'b>(
        &self,
        declared: &'b Declared,
        group: &'b GroupView<'b>,
        listen_ports: &'b [Port],
        external_ports: Option<&'b [ExternalPort]>,
    ) -> Admitted<'b>
    where
        'a: 'b,
    {
        let request = &declared.request;
        let route = self.snapshot.routes.get(&request.cluster_service);
        let floating = group.ownership.endpoints(group.settings, route);
        // Any proxy may come to own floating addresses, so those leave none out.
        let selected =
            rotation::selected(request, &group.pods).filter(|_| matches!(floating, Some([])));
        let mut ready = group.ready.clone();
        if let Some(uids) = &selected
            && ready.iter().any(|(proxy, _)| uids.contains(&proxy.uid))
        {
            ready.retain(|(proxy, _)| uids.contains(&proxy.uid));
        }
        Admitted {
            readiness: Readiness::count(
                &request.key,
                listen_ports,
                &self.configs[&request.group],
                &ready,
            ),
            is_routed: route.is_some_and(|route| {
                route.is_as_asked(request, listen_ports)
                    && floating == Some(&route.floating_addresses)
            }),
            floating,
            is_narrow: selected.is_some(),
            declared,
            group,
            listen_ports,
            external_ports,
            ready,
        }
    }

    /// The ClusterIP Service once the proxies are ready for it, and after that its alias.
    fn services(&self, one: &Admitted<'_>) -> impl Iterator<Item = Write> + use<> {
        let (request, live) = (&one.declared.request, &one.declared.cluster_service);
        let route = self.snapshot.routes.get(&request.cluster_service);
        let is_moving = route.is_some_and(|route| route.group.as_ref() != Some(&request.group));
        let [inner, outer] = self.titles(request);
        let may_route = one.is_routed || one.readiness.may_route(is_moving);
        let cluster_service = one.floating.filter(|_| may_route).map(|floating| {
            let endpoints = match floating {
                [] => Endpoints::Pods {
                    is_narrow: one.is_narrow,
                    health: health_port::target(&one.ready, live.as_deref()),
                },
                addresses => Endpoints::Floating(addresses.to_vec()),
            };
            let (ports, details) = (
                one.listen_ports.to_vec(),
                (one.listen_ports, endpoints.clone()),
            );
            self.apply(inner, live, request, details, move |request, settings| {
                objects::cluster_service(request, &ports, &endpoints, settings)
            })
        });
        let alias = (route.is_some() && !request.is_ingress())
            .then(|| self.apply(outer, &one.declared.alias, request, (), objects::alias));
        cluster_service.into_iter().chain(alias)
    }

    /// Whether its group knows some of its clients only by the agents' word.
    fn needs_wrapper(&self, one: &Admitted<'_>) -> bool {
        let request = &one.declared.request;
        let lists_pods = |service: &settings::Service| service.clients.is_some();
        let entry = self.configs[&request.group].service(&request.key);
        let is_unlisted =
            request.settings.as_ref().is_ok_and(lists_pods) && !entry.is_some_and(lists_pods);
        request.selects_pods || is_unlisted
    }

    /// How messages name the request's ClusterIP Service, and the one that clients come by.
    fn titles(&self, request: &Request) -> [String; 2] {
        let home = &self.context.settings.namespace;
        let outer = match request.is_ingress() {
            true => format!("Service {home}/{}", external::name(&request.group)),
            false => format!("Service {}", request.key),
        };
        [format!("Service {home}/{}", request.cluster_service), outer]
    }

    /// What is known to keep clients from it.
    fn fault(&self, one: &Admitted<'_>) -> Option<NotReady> {
        let (request, snapshot) = (&one.declared.request, self.snapshot);
        let group = &request.group;
        let needs_owner = !matches!(one.floating, Some([])) && !one.ready.is_empty();
        let no_owner = one.group.ownership.fault(group).filter(|_| needs_owner);
        let no_identity = identity::fault(request, one.group.settings, snapshot);
        if let Some(fault) = no_identity
            .or(no_owner)
            .or_else(|| one.readiness.fault(group))
        {
            return Some(fault);
        }
        if let Some(seen) = one.group.masquerade
            && masquerade::needs_pod_addresses(request, snapshot)
        {
            return Some(masquerade::not_ready(seen, group));
        }
        if let Some(&most) = one.group.rule_caps.get(request.namespace.as_str())
            && snapshot.pods.count_for(request.settings.as_ref().ok()?) > most
        {
            let why = format!(
                "only {most} of its Pods' networks are admitted, as its share of the \
                 {MAX_POD_RULES} of ProxyGroup {group}; put CIDRs in spec.allowFrom, or use \
                 another group"
            );
            return Some(NotReady::new("TooManyClients", why));
        }
        if let Some(error) = &one.group.balancer_error {
            let why = format!(
                "the balancer of ProxyGroup {group} reports {error}; if it cannot mix protocols, \
                 list one in the group's spec.service.protocols"
            );
            return Some(NotReady::new("BalancerFailed", why));
        }
        let lacks_address = one
            .external_ports?
            .iter()
            .any(|port| port.address.is_none());
        lacks_address.then(|| NotReady::new("AwaitingAddress", external::no_address_message(group)))
    }

    /// `None` once it has been reached the way a client would reach it.
    fn check_route(&self, one: &Admitted<'_>, checks: &mut RouteChecks) -> Option<NotReady> {
        let request = &one.declared.request;
        if one.is_in_place() && checks.is_routed(&request.key, &request.revision()) {
            return None;
        }
        let route = self.snapshot.routes.get(&request.cluster_service);
        let cluster_ip = route.and_then(|route| route.cluster_ip);
        let Some(cluster_ip) =
            cluster_ip.filter(|_| one.is_in_place() && one.readiness.is_current())
        else {
            return Some(self.pending(request));
        };
        let host = objects::host(
            &request.namespace,
            &request.owner.name,
            &self.context.settings,
        );
        let path = Path {
            revision: request.revision(),
            host: (!request.is_ingress()).then_some(host),
            service: match request.is_ingress() {
                true => external::name(&request.group),
                false => request.cluster_service.clone(),
            },
            health: (cluster_ip, request.health_port()).into(),
            listen_ports: Vec::from_iter(one.listen_ports.iter().map(|port| port.get().into())),
            proxies: Vec::from_iter(one.ready.iter().map(|(proxy, _)| proxy.uid.clone())),
            floating_addresses: one.floating.unwrap_or_default().to_vec(),
            needs_pod_addresses: masquerade::needs_pod_addresses(request, self.snapshot),
        };
        match checks.check(&request.key, path) {
            RouteState::Routed => None,
            RouteState::Pending => Some(self.pending(request)),
            RouteState::Masqueraded(seen) => Some(masquerade::not_ready(seen, &request.group)),
            RouteState::Failing(why) => Some(NotReady::new("NotRouted", why)),
        }
    }

    fn pending(&self, request: &Request) -> NotReady {
        let group = &request.group;
        let failure = |title| {
            Some(format!(
                "cannot write {title}: {}",
                self.past.failure(title)?
            ))
        };
        let slices = slices::FAMILIES.map(|family| slices::title(&request.cluster_service, family));
        let mut titles = [self.titles(request), slices].concat();
        titles.extend(self.snapshot.groups[group].has_tunnel().then(agents::title));
        let unwritten = self.unwritten.get(group).cloned();
        if let Some(why) = unwritten.or_else(|| titles.iter().map(String::as_str).find_map(failure))
        {
            return NotReady::new("WriteFailed", why);
        }
        let why = format!(
            "waiting for each ready proxy of ProxyGroup {group} to program it, and for the nodes \
             to route it"
        );
        NotReady::new("Pending", why)
    }

    /// Marks each proxy with the Services of its [`rotation`].
    fn labels(&self, groups: &HashMap<&String, GroupView<'_>>) -> Vec<Write> {
        let requests = self.snapshot.declared.iter().map(|one| &*one.request);
        let labelled = Vec::from_iter(requests.filter(|request| {
            rotation::needs_labels(request) && !floating::is_floating(request, self.snapshot)
        }));
        let write = |(proxy, poll): &(Proxy, Poll)| {
            let mut pods = groups.get(&proxy.group)?.pods.iter();
            let pod = pods.find(|pod| pod.metadata.uid.as_ref() == Some(&proxy.uid))?;
            let labels = rotation::relabel(pod, poll.report()?, &labelled);
            let patch = (!labels.is_empty()).then(|| json!({"metadata": {"labels": labels}}))?;
            let (context, pod) = (self.context.clone(), pod.clone());
            let title = format!("the labels of Pod {}", pod.name_any());
            let work = async move { context.pods.patch(&pod, patch).await.map(drop) };
            Some(Write::new(title, None, (), work))
        };
        self.snapshot.proxies.iter().filter_map(write).collect()
    }

    fn apply(
        &self,
        title: String,
        live: &Option<Arc<Service>>,
        request: &Arc<Request>,
        details: impl Hash,
        desired: impl FnOnce(&Request, &Settings) -> Value + Send + 'static,
    ) -> Write {
        let version = live.as_ref().and_then(|live| live.resource_version());
        let wanted = (request.revision(), &request.ports, details);
        let (context, request) = (self.context.clone(), request.clone());
        Write::new(title, version.as_deref(), wanted, async move {
            let desired = desired(&request, &context.settings);
            context.services.apply(&desired).await.map(drop)
        })
    }

    /// Deletes the Services of the resources that are gone, or that no group serves.
    fn sweep(&self, served: &HashSet<&str>) -> Vec<Write> {
        let home = &self.context.settings.namespace;
        let delete = |service: Arc<Service>| {
            objects::served_by(&service, home).filter(|key| !served.contains(key))?;
            let title = format!("Service {}/{}", service.namespace()?, service.name_any());
            let (context, version) = (self.context.clone(), service.resource_version());
            let work = async move { context.services.delete(&service).await };
            Some(Write::new(title, version.as_deref(), (), work))
        };
        let services = self.context.services.all();
        services.into_iter().filter_map(delete).collect()
    }

    /// One for each ingress group.
    fn external_services(&self) -> Vec<Write> {
        let write = |Group { name, .. }: &Group| {
            let home = &self.context.settings.namespace;
            let (resource, live) = (self.context.groups.get("", name)?, self.external(name));
            let title = format!("Service {home}/{}", external::name(name));
            let ports = |may_ask: &dyn Fn(i32) -> bool| {
                external_ports::ports(self.snapshot, name, live.as_deref(), may_ask)
            };
            let mut wanted = ports(&|_| true);
            // A node port that was lost may be another's by now. One refusal does not show that: the
            // API server frees a Service's ports only after it has announced the deletion.
            if self.past.is_stuck(&title) {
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
            let version = live.and_then(|live| live.resource_version());
            let (context, text) = (self.context.clone(), desired.to_string());
            let work = async move { context.services.apply(&desired).await.map(drop) };
            Some(Write::new(title, version.as_deref(), text, work))
        };
        let groups = self.snapshot.groups.values();
        let ingress = groups.filter(|group| group.kind == GroupType::Ingress);
        ingress.filter_map(write).collect()
    }

    fn node_ports(&self) -> HashSet<i32> {
        let services = self.context.services.all();
        let ports = services.iter().flat_map(|service| external::ports(service));
        ports.filter_map(|port| port.node_port).collect()
    }

    fn external(&self, group: &str) -> Option<Arc<Service>> {
        let home = &self.context.settings.namespace;
        let live = self.context.services.get(home, &external::name(group));
        live.filter(|service| is_ours(&**service))
    }

    /// Where clients reach each port of an IngressService, once all are open.
    fn external_ports(&self, request: &Request, listen: &[Port]) -> Option<Vec<ExternalPort>> {
        let service = request
            .is_ingress()
            .then(|| self.external(&request.group))??;
        let open = external_ports::open(&service, request, listen)?;
        let pods = self.context.pods_of(&request.group);
        let ports = request.ports.iter().zip(open);
        let ports = ports.map(|(asked, open)| ExternalPort {
            protocol: asked.protocol,
            port: asked.port,
            address: external::address(&service, open, None, &pods),
            node_port: open.node_port,
        });
        Some(ports.collect())
    }
}

impl Admitted<'_> {
    /// Whether every Service between a client and the proxies is as it should be.
    fn is_in_place(&self) -> bool {
        let Declared { request, alias, .. } = self.declared;
        let has_alias =
            (alias.as_ref()).is_some_and(|alias| objects::resolves_to_request(alias, request));
        self.is_routed && (has_alias || self.external_ports.is_some())
    }
}
