//! Policies: their verdicts, their numbers and their status.

use std::collections::HashSet;

use k8s_openapi::jiff::Timestamp;
use serde_json::from_value;

use super::{
    super::policies::{
        census::{self, CHANGES_AT_ONCE, Finding, Findings},
        population::Population,
        request::{self, Resource as Policy},
        status::Reporter,
    },
    *,
};
use crate::operator::{api::PolicyStatus, names::Labels};

pub const ADDRESS: &str = "10.88.0.50";

/// A resource that selects every Pod, with `changes` over its spec. A key with no namespace makes
/// one of the cluster.
fn policy(key: &str, changes: Value, created: usize, generation: i64) -> Policy {
    let mut spec = json!({
        "proxyGroup": "one", "podSelector": {}, "namespaceSelector": {},
        "to": [{"cidr": "203.0.113.0/24"}],
    });
    (spec.as_object_mut().unwrap()).extend(changes.as_object().unwrap().clone());
    let (namespace, name) = key.split_once('/').unzip();
    let metadata = json!({
        "namespace": namespace, "name": name.unwrap_or(key), "uid": key, "generation": generation,
        "creationTimestamp": Timestamp::from_second(created as i64).unwrap().to_string(),
    });
    let resource = json!({"metadata": metadata, "spec": spec});
    match namespace {
        Some(_) => Policy::Namespaced(Arc::new(from_value(resource).unwrap())),
        None => Policy::Cluster(Arc::new(from_value(resource).unwrap())),
    }
}

impl Rig {
    /// With agents, and a group `one` that allows policies.
    pub(super) fn with_tunnel(spec: Value) -> Self {
        let mut rig = Self::new();
        rig.snapshot.agents.are_on = true;
        rig.snapshot.agents.keys = [("one".into(), Default::default())].into();
        rig.tunnel(spec);
        rig
    }

    pub(super) fn tunnel(&mut self, mut spec: Value) {
        (spec["addresses"], spec["allowPolicies"]) = (json!([ADDRESS, "10.88.0.51"]), true.into());
        self.floating("one", spec, [1, 2]);
    }

    /// The proxies report the current config, and an owner.
    pub(super) fn catch_up(&mut self) {
        let config = self.config("one");
        let up = reported(ServiceState::Up);
        let policies = config.policies().iter();
        let report = Arc::new(Report {
            hash: config::hash(&config),
            services: policies.map(|one| (one.name.clone(), up.clone())).collect(),
            has_checks_port: true,
            floating: from_value(json!({"owner": "10.88.1.1", "announced": true})).unwrap(),
            ..Report::default()
        });
        for (_, poll) in &mut self.snapshot.proxies {
            *poll = Poll::Answered(report.clone());
        }
    }

    /// Makes or edits a policy. An edit keeps the status.
    fn policy(&mut self, key: &str, changes: Value) {
        let policies = &mut self.snapshot.policies;
        let at = (policies.iter()).position(|one| one.request.revision.0 == key);
        let old = at.map(|n| policies.remove(n));
        let generation = old.as_ref().map_or(1, |old| old.request.revision.1 + 1);
        let at = at.unwrap_or(policies.len());
        let mut resource = policy(key, changes, at, generation);
        set_status(
            &mut resource,
            old.and_then(|old| old.resource.view().status.cloned()),
        );
        policies.splice(
            at..at,
            request::declared(vec![resource], &mut HashMap::new()),
        );
    }

    /// Reconciles, and gives the reason against each policy, or "".
    fn judge(&mut self) -> Vec<&'static str> {
        self.reconcile(NOW);
        let reason = |verdict: &Verdict| verdict.as_ref().err().map_or("", |why| why.reason);
        self.verdicts.iter().map(reason).collect()
    }

    /// Reconciles, and stores and returns the statuses that would be written.
    fn report(&mut self, unwritten: &[&str]) -> Vec<PolicyStatus> {
        self.reconcile(NOW);
        let unwritten = unwritten
            .iter()
            .map(|group| (group.to_string(), "quota".into()));
        let reporter = Reporter {
            snapshot: &self.snapshot,
            configs: &self.configs,
            unwritten: &unwritten.collect(),
            keys_failure: None,
            findings: &Findings::default(),
        };
        let changes = reporter
            .changes(&self.verdicts, Timestamp::now())
            .into_iter();
        let changes = changes.map(|(one, status)| (one.request.key.clone(), status));
        let changes = BTreeMap::from_iter(changes);
        for one in &mut self.snapshot.policies {
            if let Some(status) = changes.get(&one.request.key) {
                set_status(&mut one.resource, Some(status.clone()));
            }
        }
        changes.into_values().collect()
    }

    fn numbers(&self) -> Vec<u16> {
        let entries = self.verdicts.iter().flatten();
        entries.map(|entry| entry.number.get()).collect()
    }
}

fn set_status(resource: &mut Policy, status: Option<PolicyStatus>) {
    match resource {
        Policy::Namespaced(policy) => Arc::make_mut(policy).status = status,
        Policy::Cluster(policy) => Arc::make_mut(policy).status = status,
    }
}

/// Each status as whether it has a number, and the reason of `Ready`.
fn told(statuses: &[PolicyStatus]) -> Vec<(bool, &str)> {
    let told = statuses.iter();
    (told.map(|status| (status.number.is_some(), &*status.conditions[0].reason))).collect()
}

/// A `to` of CIDRs and hosts.
fn to(entries: &[&str]) -> Value {
    let entry = |text: &&str| match text.contains('/') {
        true => json!({"cidr": text}),
        false => json!({"host": text}),
    };
    json!({"to": Value::from_iter(entries.iter().map(entry))})
}

#[test]
fn a_config_has_policies_exactly_while_the_group_has_all_that_they_need() {
    let mut rig = Rig::new();
    rig.policy("a/p", json!({}));
    let whole = json!({"addresses": [ADDRESS], "allowPolicies": true});
    for (has_agents, spec, reason) in [
        (
            true,
            json!({"addresses": ["10.88.0.11"], "allowPolicies": true}),
            "NoAddresses",
        ),
        (false, whole.clone(), "NoAgents"),
        (true, whole, ""),
        (true, json!({"addresses": [ADDRESS]}), "PoliciesNotAllowed"),
    ] {
        rig.snapshot.agents.are_on = has_agents;
        rig.floating("one", spec, [1]);
        assert_eq!(rig.judge(), [reason]);
        let policies = rig.config("one").policies.map(|policies| policies.len());
        assert_eq!(policies, reason.is_empty().then_some(1));
    }
    rig.snapshot.policies.clear();
    rig.tunnel(json!({}));
    rig.reconcile(NOW);
    let config = rig.config("one");
    assert!(config.policies == Some(Vec::new()) && config.tenancy.is_some());
}

#[test]
fn each_refusal_of_a_policy_has_its_reason_and_leaves_the_others_alone() {
    let mut rig = Rig::with_tunnel(json!({
        "allowedNamespaces": ["a", "b"],
        "deniedTargets": ["198.51.100.0/24", "*.secret.example"],
        "grants": [{"namespaces": ["a"], "sourceAddresses": ["10.88.0.51"]}],
    }));
    let source = |address| json!({"sourceAddress": address});
    let halves =
        json!({"to": [{"cidr": "192.0.2.0/31", "except": ["192.0.2.0/32", "192.0.2.1/32"]}]});
    let vague = json!({"podSelector": {"matchExpressions": [{"key": "app", "operator": "NotIn"}]}});
    let holes = |n| Value::from_iter((0..32).map(|hole| format!("2001:{n}:{hole}::1/128")));
    let sieve = (0..2).map(|n| json!({"cidr": format!("2001:{n}::/32"), "except": holes(n)}));
    let cases = [
        ("a/all", to(&["0.0.0.0/0", "::/0", "*.example"]), ""),
        ("a/granted", source("10.88.0.51"), ""),
        ("admin", source("10.88.0.51"), ""),
        (&*format!("a/{}", "n".repeat(253)), json!({}), ""),
        (&*format!("a/{}", "n".repeat(252)), json!({}), ""),
        ("b/greedy", source("10.88.0.51"), "NotGranted"),
        ("a/foreign", source("10.88.0.52"), "GroupUnfit"),
        ("a/family", to(&["2001:db8::/32"]), "GroupUnfit"),
        ("c/stranger", json!({}), "NamespaceNotAllowed"),
        ("a/lost", json!({"proxyGroup": "none"}), "GroupNotFound"),
        (
            "a/denied",
            to(&["192.0.2.0/24", "198.51.100.0/25"]),
            "TargetNotAllowed",
        ),
        ("a/secret", to(&["*.secret.example"]), "TargetNotAllowed"),
        ("a/inside", to(&["10.96.1.0/24"]), "TargetNotAllowed"),
        (
            "a/metadata",
            to(&["100.100.100.200/32"]),
            "TargetNotAllowed",
        ),
        ("a/link", to(&["169.254.0.0/16"]), "Invalid"),
        ("a/host", to(&["a..example"]), "Invalid"),
        ("a/empty", halves, "Invalid"),
        ("a/vague", vague, "Invalid"),
        ("a/sieve", json!({"to": Value::from_iter(sieve)}), "Invalid"),
    ];
    for (key, spec, _) in &cases {
        rig.policy(key, spec.clone());
    }
    assert_eq!(rig.judge(), Vec::from_iter(cases.iter().map(|case| case.2)));
    assert_eq!(rig.config("one").policies().len(), 5);
    let why = &rig.verdicts[10].as_ref().unwrap_err().message;
    assert!(
        why.starts_with("to[1]: 198.51.100.0/25 is among deniedTargets"),
        "{why}"
    );
}

#[test]
fn the_proxies_hold_a_policy_to_its_cidrs_and_a_host_to_what_the_group_allows() {
    let limits = json!(["203.0.113.0/25", "203.0.113.128/26", "*.partner.example"]);
    let cut = json!({"to": [{"cidr": "203.0.113.0/24", "except": ["203.0.113.192/26"]}]});
    let (networks, any) = (json!(["203.0.113.0/25", "203.0.113.128/26"]), Value::Null);
    let refused = json!("TargetNotAllowed");
    for (allowed, spec, expected) in [
        (&any, cut.clone(), &networks),
        (&any, to(&["203.0.113.0/24", "db.example"]), &any),
        (&limits, cut, &networks),
        (&limits, to(&["203.0.113.0/24"]), &refused),
        (
            &limits,
            to(&["API.partner.example.", "*.partner.example"]),
            &any,
        ),
        (
            &limits,
            to(&["*.eu.partner.example", "203.0.113.1/32"]),
            &any,
        ),
        (&limits, to(&["partner.example"]), &networks),
        (&limits, to(&["*.example"]), &networks),
        (
            &limits,
            to(&["api.partner.example", "db.example"]),
            &refused,
        ),
        (&json!(["db.example"]), to(&["*.db.example"]), &refused),
    ] {
        let mut rig = Rig::with_tunnel(json!({"allowedTargets": allowed}));
        rig.policy("a/p", spec.clone());
        let found = match rig.judge()[0] {
            "" => json!(rig.config("one").policies()[0].allowed_targets),
            reason => json!(reason),
        };
        assert_eq!(found, *expected, "{spec}");
    }
}

#[test]
fn no_cidr_and_no_exception_makes_a_config_that_a_gateway_refuses() {
    let (mut rig, mut random) = (Rig::with_tunnel(json!({})), fastrand::Rng::with_seed(1));
    let edges = [
        "0.0.0.0",
        "127.0.0.1",
        "255.255.255.255",
        "::",
        "::fffe:0:0",
        "::ffff:0:1",
        "ff00::",
    ];
    let mut network = |longest: u8| {
        let address: std::net::IpAddr = edges[random.usize(..edges.len())].parse().unwrap();
        let most = ipnet::IpNet::from(address).prefix_len().min(longest);
        ipnet::IpNet::new_assert(address, random.u8(most / 2..=most)).trunc()
    };
    for n in 0..200 {
        let entry =
            json!({"cidr": network([0, 128][n % 2]), "except": [network(128), network(128)]});
        rig.policy(
            &format!("a/p{n}"),
            json!({"to": [entry, {"cidr": "192.0.2.0/24"}]}),
        );
    }
    let mapped = json!({"cidr": "::/0", "except": ["::fffe:0:0/96"]});
    rig.policy(
        "a/mapped",
        json!({"to": [mapped, {"cidr": "192.0.2.0/24"}]}),
    );
    let accepted = rig
        .judge()
        .iter()
        .filter(|reason| reason.is_empty())
        .count();
    assert!((50..200).contains(&accepted), "{accepted}");
    assert_eq!(rig.config("one").policies().len(), accepted);
}

#[test]
fn a_number_is_told_at_once_and_ready_waits_for_the_proxies() {
    let mut rig = Rig::with_tunnel(json!({}));
    rig.reconcile(NOW);
    rig.catch_up();
    rig.policy("a/p", json!({}));
    assert_eq!(told(&rig.report(&["one"])), [(false, "WriteFailed")]);
    rig.snapshot.proxies[1].1 = Poll::Pending;
    assert_eq!(told(&rig.report(&[])), [(true, "Pending")]);
    rig.catch_up();
    assert_eq!(told(&rig.report(&[])), [(true, "Serving")]);
    for poll in [Poll::Pending, Poll::Unanswered] {
        rig.snapshot.proxies[1].1 = poll;
        assert_eq!(rig.report(&["one"]), []);
    }

    rig.catch_up();
    let numbers = rig.numbers();
    rig.policy("a/p", to(&["192.0.2.0/24"]));
    assert_eq!(told(&rig.report(&[])), [(true, "Pending")]);
    assert_eq!(rig.numbers(), numbers);
    rig.snapshot.proxies.clear();
    assert_eq!(told(&rig.report(&[])), [(true, "NoProxies")]);
    rig.tunnel(json!({"allowedNamespaces": []}));
    assert_eq!(told(&rig.report(&[])), [(false, "NamespaceNotAllowed")]);
    assert_eq!(rig.config("one").policies(), []);
}

#[test]
fn a_thousand_policies_take_two_writes_each_and_keep_their_numbers_under_a_new_leader() {
    let mut rig = Rig::with_tunnel(json!({}));
    for n in 0..1_000 {
        rig.policy(&format!("team{}/p{n}", n % 10), json!({}));
    }
    assert_eq!(rig.report(&[]).len(), 1_000);
    rig.catch_up();
    assert_eq!(told(&rig.report(&[])), [(true, "Serving"); 1_000]);
    assert_eq!(HashSet::<u16>::from_iter(rig.numbers()).len(), 1_000);

    // Some of them did not get the number of their hash, and would now.
    rig.snapshot.policies.reverse();
    let text = rig.configs["one"].text().to_owned();
    let resumed = DesiredConfig::resume(rig.config("one"), rig.snapshot.now);
    for successor in [resumed, DesiredConfig::default()] {
        rig.configs.insert("one".into(), successor);
        assert_eq!(rig.report(&[]), []);
        assert!(rig.configs["one"].text() == text);
    }
}

#[test]
fn the_number_of_a_deleted_policy_does_not_go_to_the_next() {
    let mut rig = Rig::with_tunnel(json!({}));
    let mut seen = HashSet::new();
    for n in 0..20 {
        rig.snapshot.policies.clear();
        rig.reconcile(NOW);
        rig.policy(&format!("a/p{n}"), json!({}));
        rig.reconcile(NOW);
        assert!(seen.insert(rig.numbers()[0]));
    }
}

#[test]
fn policies_and_services_share_the_bytes_and_one_namespace_gets_only_its_share() {
    let mut rig = Rig::with_tunnel(json!({}));
    let hosts = Vec::from_iter((0..256).map(|n| format!("2001:db8:aaaa:bbbb:cccc:dddd:{n}:1/128")));
    let large = to(&Vec::from_iter(
        hosts.iter().map(String::as_str).chain(["192.0.2.0/24"]),
    ));
    rig.policy("a/small", json!({}));
    for n in 0..80 {
        rig.policy(&format!("a/p{n}"), large.clone());
    }
    rig.policy("b/p", large);
    let reasons = rig.judge();
    assert_eq!(
        (reasons[60], reasons[80], reasons[81]),
        ("", "GroupFull", "")
    );

    let networks = Value::from_iter(hosts);
    rig.declare("a/db", json!({"allowFrom": networks}));
    rig.declare("b/db", json!({"allowFrom": networks}));
    assert_eq!(rig.reconcile(NOW), ["GroupFull", ""]);
    assert_eq!(rig.judge(), reasons);
    let accepted = reasons.iter().filter(|reason| reason.is_empty()).count();
    assert_eq!(rig.config("one").policies().len(), accepted);
}

fn labels(app: &str) -> Labels {
    [("app".to_owned(), app.to_owned())].into()
}

/// The findings for these policies, oldest first. Each namespace has its name as the label `app`.
fn census(population: &Population, policies: &[(&str, Value)]) -> Vec<Finding> {
    let policies = policies.iter().enumerate();
    let policies = Vec::from_iter(policies.map(|(n, (key, spec))| policy(key, spec.clone(), n, 1)));
    let views = Vec::from_iter(policies.iter().map(Policy::view));
    census::take(&views, &population.cohorts(), labels)
}

#[test]
fn the_count_of_pods_follows_their_labels_as_they_come_and_go() {
    let (mut random, mut population) = (fastrand::Rng::with_seed(1), Population::default());
    let web = json!({"matchLabels": labels("web")});
    let policies = [
        ("a/web", json!({"podSelector": web})),
        ("web", json!({"podSelector": web})),
        (
            "of-b",
            json!({"namespaceSelector": {"matchLabels": labels("b")}}),
        ),
    ];
    let mut pods = HashMap::new();
    for _ in 0..300 {
        let (namespace, name) = (["a", "b"][random.usize(..2)], random.u8(..6));
        let app = [None, Some("web"), Some("db")][random.usize(..3)];
        let is_news = pods.insert((namespace, name), app).flatten() != app;
        assert_eq!(
            population.set(namespace.into(), name.to_string(), app.map(labels)),
            is_news
        );
        let count = |namespaces: &[&str], apps: &[&str]| {
            let pods = pods.iter().filter_map(|(key, app)| Some((key.0, (*app)?)));
            pods.filter(|(own, app)| namespaces.contains(own) && apps.contains(app))
                .count()
        };
        let expected = [
            count(&["a"], &["web"]),
            count(&["a", "b"], &["web"]),
            count(&["b"], &["web", "db"]),
        ];
        let found = census(&population, &policies).into_iter();
        assert_eq!(Vec::from_iter(found.map(|finding| finding.pods)), expected);
    }
}

#[test]
fn the_loser_of_an_overlap_is_told_who_wins_and_nothing_of_other_namespaces() {
    let mut population = Population::default();
    for (namespace, app) in [("a", "web"), ("a", "db"), ("b", "web")] {
        population.set(namespace.into(), app.into(), Some(labels(app)));
    }
    let (wide, narrow) = (to(&["203.0.113.0/24"]), to(&["203.0.113.0/25"]));
    let cut = json!({"to": [{"cidr": "203.0.113.0/24", "except": ["203.0.113.0/25"]}]});
    let of = |app| json!({"podSelector": {"matchLabels": labels(app)}});
    let port = |port| json!({"to": [{"host": "db.example", "ports": [{"port": port}]}]});
    let (old_wins, new_wins) = (
        [None, Some("EgressPolicy old")],
        [Some("EgressPolicy new"), None],
    );
    for (old, key, new, expected) in [
        (&wide, "a/new", &wide, old_wins),
        (&wide, "a/new", &narrow, new_wins),
        (
            &narrow,
            "new",
            &wide,
            [Some("ClusterEgressPolicy new"), None],
        ),
        (&wide, "b/new", &narrow, [None; 2]),
        (&cut, "a/new", &narrow, [None; 2]),
        (&of("web"), "a/new", &of("db"), [None; 2]),
        (&to(&["*.example"]), "a/new", &port(1), new_wins),
        (
            &to(&["*.db.example"]),
            "a/new",
            &to(&["*.example"]),
            old_wins,
        ),
        (&to(&["*.db.example"]), "a/new", &port(1), [None; 2]),
        (&port(2), "a/new", &port(1), [None; 2]),
    ] {
        let found = census(&population, &[("a/old", old.clone()), (key, new.clone())]);
        let winners = found
            .iter()
            .map(|one| one.loss.as_ref()?.split(" selects").next());
        assert_eq!(Vec::from_iter(winners), expected, "{old} {new}");
    }
}

#[test]
fn churn_that_touches_every_policy_changes_a_few_at_a_time_and_each_in_its_turn() {
    let revisions = Vec::from_iter((0..5 * CHANGES_AT_ONCE).map(|n| (n.to_string(), 1)));
    let mut findings = Findings::default();
    let mut update = |pods: usize| {
        let found = revisions
            .iter()
            .map(|one| (one.clone(), Finding { pods, loss: None }));
        let is_settled = findings.update(found.collect());
        let counts = revisions.iter().map(|one| findings.get(one).unwrap().pods);
        (is_settled, Vec::from_iter(counts))
    };
    assert!(update(0).0);
    for pods in 1..=5 {
        let (is_settled, counts) = update(pods);
        let having = |wanted| counts.iter().filter(|count| **count == wanted).count();
        let expected = (false, CHANGES_AT_ONCE, (5 - pods) * CHANGES_AT_ONCE);
        assert_eq!((is_settled, having(pods), having(0)), expected);
    }
    assert_eq!([(); 4].map(|()| update(5).0), [false, false, false, true]);
}
