//! The decisions of a reconcile, on virtual time.

mod floating;
mod identity;
mod policies;
mod sharing;
mod warnings;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{
    admission::{self, Admission},
    allocator::PortAllocator,
    desired::{DesiredConfig, LINGER},
    external_ports,
    floating::Planner,
    identity::Identity,
    objects::{self, Endpoints, Route},
    policies::{Verdict, admit as admit_policies},
    ports,
    readiness::Readiness,
    reports::{Poll, Proxy, Report, ServiceReport},
    resources,
    snapshot::{Declared, Resource, Snapshot},
    topology::Topology,
};
use crate::{
    config,
    model::{
        settings::Config,
        status::ServiceState,
        tenancy::{Networks, PodNetworks},
    },
    operator::{
        Settings,
        api::{EgressService, NotReady},
    },
};

struct Rig {
    snapshot: Snapshot,
    allocator: PortAllocator,
    configs: BTreeMap<String, DesiredConfig>,
    planner: Planner,
    identity: Identity,
    withheld: HashMap<String, NotReady>,
    /// One for each policy, from the last reconcile.
    verdicts: Vec<Verdict>,
}

/// A ready proxy of the group `one`.
pub fn proxy() -> Proxy {
    Proxy {
        group: "one".into(),
        uid: String::new(),
        address: ([10, 0, 0, 2], 9002).into(),
        ready: true,
    }
}

fn reported(state: ServiceState) -> ServiceReport {
    ServiceReport {
        state,
        veto: None,
        cause: None,
        ports: Vec::new(),
        opened: 0,
        last_arrival: None,
        attempts: Default::default(),
        denials: Vec::new(),
        sources: Vec::new(),
    }
}

fn networks(texts: &[&str]) -> Networks {
    texts
        .iter()
        .map(|text| text.parse::<ipnet::IpNet>().unwrap())
        .collect()
}

impl Rig {
    fn new() -> Self {
        let snapshot = Snapshot {
            now: Instant::now(),
            time: 1_000,
            declared: Vec::new(),
            groups: BTreeMap::new(),
            routes: HashMap::new(),
            proxies: Vec::new(),
            pods: Arc::new(PodNetworks {
                by_namespace: [("a".into(), networks(&["10.0.0.1/32"]))].into(),
                all: networks(&["10.0.0.1/32"]),
            }),
            topology: Topology {
                nodes: networks(&["10.88.0.11/32"]),
                cluster_ips: networks(&["10.96.0.0/16"]),
                all: networks(&["10.88.0.11/32", "10.96.0.0/16"]),
            },
            own_node: None,
            warnings: HashMap::new(),
            policies: Vec::new(),
            agents: Default::default(),
        };
        let mut rig = Self {
            snapshot,
            allocator: PortAllocator::default(),
            configs: BTreeMap::new(),
            planner: Planner::default(),
            identity: Identity::default(),
            withheld: HashMap::new(),
            verdicts: Vec::new(),
        };
        rig.group("one", json!({}));
        rig
    }

    fn group(&mut self, name: &str, spec: Value) {
        let resource = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}));
        let cluster = (&self.snapshot.topology, "cluster.local");
        let group = resources::group(&resource.unwrap(), None, &Config::default(), &[], cluster);
        self.snapshot.groups.insert(name.into(), group);
        self.configs.entry(name.into()).or_default();
    }

    /// Makes or edits a resource. `changes` go over a plain spec.
    fn declare(&mut self, key: &str, changes: Value) {
        let (namespace, name) = key.split_once('/').unwrap();
        let mut spec = json!({"proxyGroup": "one", "target": "192.0.2.1", "ports": [{"port": 80}]});
        spec.as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        let old = self
            .snapshot
            .declared
            .iter()
            .position(|case| case.request.key.as_str() == key);
        let generation = old.map_or(1, |n| {
            self.snapshot.declared.remove(n).request.generation + 1
        });
        let metadata =
            json!({"namespace": namespace, "name": name, "uid": key, "generation": generation});
        let resource: EgressService =
            serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        let request = resources::egress(&resource, "home").unwrap().into();
        let case = Declared {
            resource: Resource::Egress(resource.into()),
            request,
            alias: None,
            cluster_service: None,
        };
        self.snapshot
            .declared
            .insert(old.unwrap_or(self.snapshot.declared.len()), case);
    }

    /// Makes an IngressService, whose Service has this spec unless that is null.
    fn expose(&mut self, name: &str, mut spec: Value, service: Value) {
        (spec["proxyGroup"], spec["service"]) = (spec["group"].take(), "web".into());
        let status = json!({"entrances": spec.get("published").unwrap_or(&json!([]))});
        if spec["published"].is_null() && spec["ports"].is_null() {
            spec["ports"] = json!([{"port": 80}]);
        }
        let metadata = json!({"namespace": "a", "name": name, "uid": name, "generation": 1});
        let resource = json!({"metadata": metadata, "spec": spec, "status": status});
        let resource = serde_json::from_value(resource).unwrap();
        let service =
            (!service.is_null()).then(|| serde_json::from_value(json!({"spec": service})).unwrap());
        let request = resources::ingress(&resource, service.as_ref(), "home");
        self.snapshot.declared.push(Declared {
            resource: Resource::Ingress(resource.into()),
            request: request.unwrap().into(),
            alias: None,
            cluster_service: None,
        });
    }

    /// Returns the reason against each resource, or "".
    fn reconcile(&mut self, later: Duration) -> Vec<&'static str> {
        self.snapshot.now += later;
        self.withheld = self.planner.plan(&mut self.snapshot, &self.configs);
        self.identity.plan(&mut self.snapshot);
        let mut admissions = admission::admit(&self.snapshot);
        self.verdicts = admit_policies(&self.snapshot, &self.configs);
        let requests = self.snapshot.declared.iter().map(|case| &*case.request);
        ports::update(&mut self.allocator, &self.snapshot, requests, &self.configs);
        let portless = NotReady::new("NoFreePort", "");
        admission::compose(
            &mut self.configs,
            &self.snapshot,
            (&mut admissions, &mut self.verdicts),
            (&self.allocator, &portless),
            &self.identity,
        );
        let reason = |admission: &Admission| match admission {
            Admission::Admitted(_) => "",
            Admission::Waiting(why) | Admission::Refused(why) => why.reason,
        };
        admissions.iter().map(reason).collect()
    }

    /// Brings the first resource's ClusterIP Service up to date.
    fn route(&mut self) {
        let (is_narrow, health) = (false, "http");
        self.route_to(&Endpoints::Pods { is_narrow, health });
    }

    fn route_to(&mut self, endpoints: &Endpoints) -> Value {
        let request = &self.snapshot.declared[0].request;
        let listen_ports = ports::listen_ports(&self.allocator, request).unwrap();
        let cluster_service =
            objects::cluster_service(request, &listen_ports, endpoints, &Settings::default());
        let route = Route::of(&serde_json::from_value(cluster_service.clone()).unwrap());
        assert!(route.is_as_asked(request, &listen_ports));
        self.snapshot
            .routes
            .insert(request.cluster_service.clone(), route);
        cluster_service
    }

    /// As a gateway reads it.
    fn config(&self, group: &str) -> Config {
        let config = config::parse(group, self.configs[group].text().as_bytes()).unwrap();
        assert_eq!(config::hash(&config), self.configs[group].hashes()[0]);
        assert!(self.configs[group].text().len() < 1 << 20);
        config
    }
}

const NOW: Duration = Duration::ZERO;

#[test]
fn an_empty_group_gets_a_config_with_its_drain() {
    let mut rig = Rig::new();
    rig.group("one", json!({"drain": {"deadline": "90s"}}));
    rig.reconcile(NOW);
    assert_eq!(rig.config("one").drain.deadline, Duration::from_secs(90));
}

#[test]
fn each_refusal_has_its_reason_and_leaves_the_others_alone() {
    let mut rig = Rig::new();
    let limits = json!({"allowedNamespaces": ["a"], "allowedTargets": ["192.0.2.0/24"], "maxConnections": 5});
    rig.group("one", limits);
    rig.group("shut", json!({"allowedTargets": []}));
    rig.declare("a/good", json!({"maxConnections": 9}));
    rig.declare("b/stranger", json!({}));
    rig.declare("a/far", json!({"target": "198.51.100.1"}));
    rig.declare(
        "a/named",
        json!({"proxyGroup": "shut", "target": "db.example"}),
    );
    rig.declare("a/local", json!({"target": "localhost"}));
    rig.declare("a/odd", json!({"allowFrom": [7]}));
    rig.declare(
        "a/twice",
        json!({"ports": [{"port": 1}, {"name": "tcp-1", "port": 2}]}),
    );
    rig.declare("a/lost", json!({"proxyGroup": "none"}));
    let expected = [
        "",
        "NamespaceNotAllowed",
        "TargetNotAllowed",
        "TargetNotAllowed",
        "Invalid",
        "Invalid",
        "Invalid",
        "GroupNotFound",
    ];
    assert_eq!(rig.reconcile(NOW), expected);
    let [good] = &rig.config("one").services[..] else {
        panic!("{}", rig.configs["one"].text())
    };
    assert_eq!(good.max_connections, 5.try_into().ok());
    assert_eq!(
        good.allow_from.as_deref(),
        Some(rig.snapshot.pods.of_namespace("a"))
    );
    assert!(good.refuse_after.is_some() && good.allowed_targets.is_some());

    rig.route();
    rig.group("one", json!({"allowedNamespaces": []}));
    rig.reconcile(NOW);
    assert_eq!(rig.config("one").services, []);
}

#[test]
fn a_port_and_a_group_are_left_only_a_while_after_the_route() {
    let mut rig = Rig::new();
    rig.group(
        "two",
        json!({"grants": [{"namespaces": ["a"], "via": ["wg0"]}]}),
    );
    rig.declare("a/db", json!({"ports": [{"port": 80}, {"port": 81}]}));
    rig.reconcile(NOW);
    rig.route();
    rig.declare("a/db", json!({}));
    for (later, is_rerouted, ports) in [
        (LINGER * 9, true, 2),
        (LINGER / 2, false, 2),
        (LINGER / 2, false, 1),
    ] {
        rig.reconcile(later);
        assert_eq!(rig.config("one").services[0].ports.len(), ports);
        if is_rerouted {
            rig.route();
        }
    }

    rig.declare(
        "a/db",
        json!({"proxyGroup": "two", "via": "wg0", "allowFrom": []}),
    );
    rig.reconcile(LINGER * 9);
    let [old, new] = ["one", "two"].map(|group| rig.config(group).services.remove(0));
    assert_eq!(
        (old.ports, old.allow_from, old.via),
        (new.ports, Some(vec![]), None)
    );
    rig.route();
    rig.reconcile(LINGER);
    assert_eq!(rig.config("one").services, []);
}

#[test]
fn on_the_hosts_network_a_newcomer_cannot_make_too_many_runs() {
    let mut rig = Rig::new();
    rig.group(
        "one",
        json!({"hostNetwork": true, "allowedNamespaces": ["a"]}),
    );
    for n in 0..=Config::MAX_RUNS {
        rig.declare(&format!("a/s{n}"), json!({}));
        let request = &rig.snapshot.declared[n].request;
        rig.allocator
            .restore(20_000 + 2 * n as u16, request.claim(&request.ports[0]));
    }
    let reasons = rig.reconcile(NOW);
    assert_eq!(
        (reasons.concat().as_str(), reasons[Config::MAX_RUNS]),
        ("GroupFull", "GroupFull")
    );
}

#[test]
fn a_service_is_routed_when_every_ready_proxy_has_the_ports_and_for_a_move_when_all_forward() {
    let mut rig = Rig::new();
    rig.declare("a/db", json!({}));
    rig.reconcile(NOW);
    let stale = rig.configs["one"].hashes()[0].clone();
    rig.declare("a/db", json!({"target": "192.0.2.2"}));
    rig.reconcile(NOW);
    let (desired, request) = (&rig.configs["one"], &rig.snapshot.declared[0].request);
    let listen_ports = ports::listen_ports(&rig.allocator, request).unwrap();
    let says = |hash: &str, state, port| {
        let reported = ServiceReport {
            ports: vec![port],
            ..reported(state)
        };
        let services = [(request.key.clone(), reported)].into();
        Poll::Answered(Arc::new(Report {
            hash: hash.into(),
            services,
            ..Report::default()
        }))
    };
    let proxy = proxy();
    let ([hash, v1_hash], port) = (&desired.hashes(), listen_ports[0].get());
    let good = (proxy.clone(), says(hash, ServiceState::Up, port));
    for (other, expected) in [
        (good.1.clone(), [true, true]),
        (says(v1_hash, ServiceState::Up, port), [true, true]),
        (says(&stale, ServiceState::Up, port), [true, false]),
        (says(hash, ServiceState::Down, port), [true, false]),
        (says(hash, ServiceState::Resolving, port), [false, false]),
        (says(hash, ServiceState::Up, port + 1), [false, false]),
        (Poll::Unanswered, [false, false]),
    ] {
        let readiness = Readiness::count(
            &request.key,
            &listen_ports,
            desired,
            &[&good, &(proxy.clone(), other)],
        );
        assert_eq!(
            [false, true].map(|is_moving| readiness.may_route(is_moving)),
            expected,
            "{readiness:?}"
        );
    }
    assert!(!Readiness::count(&request.key, &listen_ports, desired, &[]).may_route(false));
}

#[test]
fn a_lost_record_is_rebuilt_from_the_routes_with_its_gaps_in_quarantine() {
    let mut rig = Rig::new();
    rig.declare("a/gone", json!({}));
    rig.declare("a/db", json!({}));
    rig.reconcile(NOW);
    rig.snapshot.declared.remove(0);
    rig.route();
    let allocator = ports::recover(None, &rig.snapshot);
    let request = &rig.snapshot.declared[0].request;
    assert_eq!(
        ports::listen_ports(&allocator, request),
        ports::listen_ports(&rig.allocator, request)
    );
    assert!(
        allocator
            .text()
            .starts_with("10000 unknown TCP 10000 1000\n")
    );
}

fn web(cluster_ip: &str) -> Value {
    json!({"clusterIP": cluster_ip, "ports": [{"protocol": "TCP", "port": 80}, {"protocol": "SCTP", "port": 9}]})
}

#[test]
fn each_refusal_of_an_ingress_service_has_its_reason() {
    let mut rig = Rig::new();
    rig.group("in", json!({"type": "ingress", "allowedNamespaces": ["a"]}));
    rig.group(
        "local",
        json!({"type": "ingress", "allowedNamespaces": ["a"], "service": {"externalTrafficPolicy": "Local"}}),
    );
    let good = web("10.96.0.7");
    let cases = [
        (json!({"group": "in"}), &good, ""),
        (json!({"group": "in"}), &good, "PortTaken"),
        (
            json!({"group": "in", "ports": [{"port": 81, "targetPort": 80}]}),
            &good,
            "",
        ),
        (
            json!({"group": "in", "ports": [{"port": 82}]}),
            &good,
            "Invalid",
        ),
        (json!({"group": "in"}), &Value::Null, "ServiceNotFound"),
        (json!({"group": "in"}), &web("None"), "Invalid"),
        (json!({"group": "one"}), &good, "GroupUnfit"),
        (json!({"group": "in", "allowFrom": []}), &good, "GroupUnfit"),
        (json!({"group": "local", "allowFrom": []}), &good, ""),
    ];
    for (n, (spec, service, _)) in cases.iter().enumerate() {
        rig.expose(&format!("s{n}"), spec.clone(), (*service).clone());
    }
    rig.declare("a/s0", json!({"proxyGroup": "in"}));
    let expected = cases.iter().map(|case| case.2).chain(["GroupUnfit"]);
    assert_eq!(rig.reconcile(NOW), Vec::from_iter(expected));
    let admits = |group| {
        Vec::from_iter(
            rig.config(group)
                .services
                .into_iter()
                .map(|service| service.allow_from),
        )
    };
    assert_eq!(
        (admits("in"), admits("local")),
        (vec![None, None], vec![Some(vec![])])
    );
}

#[test]
fn a_port_of_a_group_opens_with_its_route_and_stays_with_whoever_has_that() {
    let mut rig = Rig::new();
    rig.group("in", json!({"type": "ingress", "allowedNamespaces": ["a"]}));
    let open = |rig: &Rig| external_ports::ports(&rig.snapshot, "in", None, |_| true);
    rig.expose("young", json!({"group": "in"}), web("10.96.0.7"));
    rig.reconcile(NOW);
    assert!(open(&rig).is_empty());
    rig.route();
    let port = json!({"name": "tcp-80", "protocol": "TCP", "port": 80, "targetPort": 10_000});
    assert_eq!(open(&rig), std::slice::from_ref(&port));
    let mut allocated = port;
    allocated["nodePort"] = 30_080.into();
    let live = serde_json::from_value(json!({"spec": {"ports": [allocated]}})).unwrap();
    let kept = external_ports::ports(&rig.snapshot, "in", Some(&live), |_| false);
    assert_eq!(kept, [allocated]);
    assert_eq!(
        rig.config("in").services[0].target_service.as_deref(),
        Some("web")
    );

    rig.expose("old", json!({"group": "in"}), web("10.96.0.8"));
    rig.snapshot.declared.reverse();
    assert_eq!(rig.reconcile(NOW), ["PortTaken", ""]);
}
