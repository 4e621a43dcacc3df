//! Each verdict, from facts that are written out.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    facts::{Agent, Proxies},
    question::as_service,
    *,
};
use crate::{
    agent::{Key, view::Table},
    config,
    model::Target,
};

const SOURCE: &str = "192.0.2.50";

fn read<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn not_ready(reason: &str, message: &str) -> Value {
    json!([Condition::new(Condition::READY, false, reason, message)])
}

/// An accepted one, for `app: billing`.
fn policy(name: &str, to: Value) -> Value {
    json!({
        "metadata": {"namespace": "shop", "name": name, "generation": 1},
        "spec": {"proxyGroup": "shared", "podSelector": {"matchLabels": {"app": "billing"}}, "to": to},
        "status": {"observedGeneration": 1, "number": 7},
    })
}

fn group(spec: Value, owner: Option<&str>) -> Value {
    let addresses = json!([{"address": SOURCE, "node": owner}]);
    let status = json!({"namespace": "outfall", "addresses": addresses});
    json!({"metadata": {"name": "shared"}, "spec": spec, "status": status})
}

/// As an administrator sees the Pod `shop/billing` with one policy.
fn facts(to: Value) -> Facts {
    let mut facts = Facts {
        pod: read(json!({
            "metadata": {"namespace": "shop", "name": "billing", "labels": {"app": "billing"}},
            "spec": {"nodeName": "n1", "containers": []},
            "status": {"podIPs": [{"ip": "10.88.0.5"}], "hostIPs": [{"ip": "192.0.2.1"}]},
        })),
        namespace_labels: Some(read(json!({"tier": "gold"}))),
        policies: Some(vec![read(policy("partner", to))]),
        groups: Some(vec![read(group(json!({}), Some("n2")))]),
        agent: Some(Agent::Ready),
        ..Facts::default()
    };
    let pod_range = vec!["10.88.0.0/16".parse().unwrap()];
    facts.networks.nodes = Table::from_iter([(Key::new("", "n1"), pod_range)]);
    facts
}

fn everything() -> Facts {
    facts(json!([{"cidr": "0.0.0.0/0"}, {"cidr": "::/0"}]))
}

fn routes(facts: &mut Facts, destination: &str, resolved: &[&str]) -> Vec<Route> {
    let question = Question {
        pod: "billing".into(),
        destination: destination.parse().unwrap(),
        protocol: Protocol::Tcp,
        addresses: Vec::new(),
    };
    if !matches!(facts.subject, Subject::Egress(_)) {
        let (name, addresses) = match question.destination.host.clone() {
            Target::Address(address) => (None, vec![address]),
            Target::Name(name) => (Some(name), resolved.iter().copied().map(ip).collect()),
        };
        facts.subject = Subject::Host { name, addresses };
    }
    answer(&question, facts).routes
}

#[track_caller]
fn expect(facts: &mut Facts, destination: &str, reason: Reason, words: &str) -> Route {
    let [route] = routes(facts, destination, &[]).try_into().unwrap();
    assert_eq!(route.reason, reason, "{route:?}");
    assert!(format!("{route:?}").contains(words), "{route:?}");
    route
}

#[test]
fn a_policy_names_its_group_its_owner_and_the_source() {
    let mut facts = facts(json!([{"cidr": "203.0.113.0/24"}]));
    let route = expect(&mut facts, "203.0.113.9:443", Reason::Policy, "/24");
    assert_eq!(route.resource.unwrap(), "EgressPolicy shop/partner");
    assert_eq!(route.group.unwrap(), "shared");
    assert_eq!(route.proxies[0].node.as_deref(), Some("n2"));
    assert_eq!(route.sources, [ip(SOURCE)]);

    facts.policies.as_mut().unwrap()[0].spec.source_address = Some("192.0.2.51".into());
    let route = expect(&mut facts, "203.0.113.9:443", Reason::Policy, "/24");
    assert_eq!(route.sources, [ip("192.0.2.51")]);
}

#[test]
fn each_cause_of_a_direct_connection_is_told_apart() {
    use Reason::*;
    let to = json!([
        {"cidr": "203.0.113.0/24", "except": ["203.0.113.128/25"], "ports": [{"port": 443}]},
    ]);
    let (facts, covered) = (&mut facts(to), "203.0.113.9:443");
    expect(facts, "203.0.113.9:80", OtherPort, "at 443/TCP");
    expect(facts, "203.0.113.200:443", OtherDestination, "shop/partner");
    expect(&mut everything(), "10.88.1.1:443", Exempt, "cluster's own");
    expect(&mut everything(), "224.0.0.1:443", Exempt, "multicast");
    facts.agent = Some(Agent::Absent);
    expect(facts, covered, NoAgent, "the node n1");
    facts.pod.labels_mut().clear();
    expect(facts, covered, NotSelected, "lists it, but does not select");
    facts.pod.metadata.labels = read(json!({"app.kubernetes.io/name": "outfall"}));
    facts.settings.own_namespace = "shop".into();
    expect(facts, covered, OwnPod, "own Pods");
    facts.pod.spec.as_mut().unwrap().host_network = Some(true);
    expect(facts, covered, HostNetwork, "host's network");
}

#[test]
fn a_cluster_policy_wins_and_the_loser_is_named() {
    let mut facts = facts(json!([{"cidr": "203.0.113.9/32"}]));
    let mut wide = policy("wide", json!([{"cidr": "203.0.0.0/8"}]));
    wide["metadata"]["namespace"].take();
    wide["spec"]["namespaceSelector"] = json!({"matchLabels": {"tier": "gold"}});
    facts.cluster_policies.push(read(wide));
    let loses = "shop/partner covers it too, but loses";
    let route = expect(&mut facts, "203.0.113.9:1", Reason::Policy, loses);
    assert_eq!(route.resource.unwrap(), "ClusterEgressPolicy wide");

    facts.namespace_labels = Some(Default::default());
    let route = expect(&mut facts, "203.0.113.9:1", Reason::Policy, "/32");
    assert_eq!(route.resource.unwrap(), "EgressPolicy shop/partner");
    facts.namespace_labels = None;
    expect(&mut facts, "203.0.113.9:1", Reason::NotSeen, "namespace");
}

#[test]
fn a_name_is_judged_for_each_of_its_addresses_and_without_any() {
    let facts = &mut facts(json!([{"host": "*.partner.example"}, {"cidr": "198.51.100.0/24"}]));
    let resolved = ["203.0.113.1", "10.88.1.1", "203.0.113.2"];
    let found = routes(facts, "API.partner.example.:443", &resolved);
    let found = Vec::from_iter(found.iter().map(|one| (one.reason, one.addresses.len())));
    assert_eq!(found, [(Reason::Policy, 2), (Reason::Exempt, 1)]);
    expect(facts, "api.partner.example:1", Reason::Policy, "--resolve");
    expect(facts, "partner.example:1", Reason::NoAddress, "--resolve");
    let by_network = routes(facts, "partner.example:1", &["198.51.100.1"]);
    assert_eq!(by_network[0].reason, Reason::Policy);
    expect(facts, "203.0.113.1:1", Reason::OtherDestination, "looked");
}

#[test]
fn a_policy_that_is_refused_or_not_yet_judged_never_goes_directly() {
    let (facts, to) = (&mut everything(), "203.0.113.9:443");
    expect(facts, "[2001:db8::1]:1", Reason::NoSourceAddress, "IPv6");
    facts.groups = Some(vec![read(group(json!({}), None))]);
    expect(facts, to, Reason::NoProxies, "owns");
    facts.groups = Some(Vec::new());
    expect(facts, to, Reason::NotReady, "no address in force");
    let conditions = not_ready("GroupNotFound", "there is no such group");
    let status = json!({"observedGeneration": 1, "conditions": conditions});
    facts.policies.as_mut().unwrap()[0].status = read(status);
    let route = expect(facts, to, Reason::PolicyRefused, "no such group");
    assert!(route.notes.is_empty(), "{route:?}");
    facts.policies.as_mut().unwrap()[0].metadata.generation = Some(2);
    expect(facts, to, Reason::NotReady, "has not judged");
}

#[test]
fn the_proxies_limits_are_read_from_their_config_or_else_from_the_group() {
    let (facts, refused) = (&mut everything(), Reason::TargetNotAllowed);
    let denied = json!({"deniedTargets": ["203.0.113.0/28", "bad.example"]});
    facts.groups = Some(vec![read(group(denied, Some("n2")))]);
    expect(facts, "203.0.113.9:1", refused, "deniedTargets");
    let by_name = routes(facts, "bad.example:1", &["198.51.100.1"]);
    assert_eq!(by_name[0].reason, refused);
    facts.pod_networks.all = [ip("172.20.0.9")].into_iter().collect();
    expect(facts, "172.20.0.9:1", refused, "inside the cluster");

    expect(facts, "203.0.113.99:1", Reason::Policy, SOURCE);
    let text = json!({
        "version": "v1", "services": [],
        "floating": {"addresses": [SOURCE], "members": ["198.51.100.7"], "keyFile": "key"},
        "policies": [{"name": "p", "number": 7, "allowedTargets": ["198.51.100.0/24"]}],
    });
    let config = Some(config::parse("test", text.to_string().as_bytes()).unwrap());
    let pods = Vec::new();
    (facts.proxies).insert("shared".into(), Proxies { config, pods });
    expect(facts, "203.0.113.99:1", refused, "outside allowedTargets");
    expect(facts, "198.51.100.7:1", refused, "a proxy's own");
    expect(facts, "198.51.100.8:1", Reason::Policy, SOURCE);
}

#[test]
fn a_team_that_sees_no_group_still_learns_of_its_policy() {
    let (facts, to) = (&mut everything(), "203.0.113.9:443");
    (facts.groups, facts.agent) = (None, None);
    let route = expect(facts, to, Reason::Policy, "shop/partner");
    assert!(route.proxies.is_empty() && route.sources.is_empty());
    let status = facts.policies.as_mut().unwrap()[0].status.as_mut();
    status.unwrap().source = Some(format!("{SOURCE},2001:db8::50"));
    assert_eq!(routes(facts, to, &[])[0].sources, [ip(SOURCE)]);
    facts.policies = None;
    expect(facts, to, Reason::NotSeen, "may not list");
}

/// `db/pg`, whose port 5432 leads to 203.0.113.11:6432.
fn service(allow_from: Value, status: Value) -> Facts {
    let ports = json!([{"port": 5432, "targetPort": 6432}]);
    let spec = json!({
        "proxyGroup": "shared", "target": "203.0.113.11", "ports": ports, "allowFrom": allow_from,
    });
    let metadata = json!({"namespace": "db", "name": "pg"});
    let resource = json!({"metadata": metadata, "spec": spec, "status": status});
    Facts {
        subject: Subject::Egress(read(resource)),
        ..everything()
    }
}

#[test]
fn a_service_admits_by_namespace_by_labels_if_it_is_wrapped_and_by_address() {
    use Reason::*;
    let labels = json!({"matchLabels": {"app": "billing"}});
    let by_labels = json!([{"namespace": "shop", "podSelector": labels}]);
    for (allow_from, wrapped, reason, words) in [
        (Value::Null, false, ClientNotAllowed, "its own namespace"),
        (json!([{"namespace": "shop"}]), false, Service, SOURCE),
        (
            json!([{"namespace": "shpo"}]),
            true,
            ClientNotAllowed,
            "no entry",
        ),
        (by_labels.clone(), true, Service, "203.0.113.11:6432"),
        (by_labels.clone(), false, ClientNotAllowed, "no entry"),
        (json!(["10.88.0.0/24"]), false, Service, SOURCE),
        (json!(["192.0.2.0/24"]), false, Masquerade, "node"),
    ] {
        let facts = &mut service(allow_from, json!({"proxies": 2, "wrapped": wrapped}));
        expect(facts, "pg.db:5432", reason, words);
    }
    let facts = &mut service(by_labels, json!({"proxies": 2, "wrapped": true}));
    expect(facts, "pg.db:80", NoSuchPort, "only 5432/TCP");
    facts.agent = Some(Agent::Absent);
    expect(facts, "pg.db:5432", ClientNotAllowed, "no agent");
}

#[test]
fn a_service_that_no_proxy_serves_says_why() {
    let explain = |status: Value, reason: Reason, words: &str| {
        let facts = &mut service(json!([{"namespace": "shop"}]), status);
        expect(facts, "pg.db:5432", reason, words);
    };
    let faulty = |reason: &str, proxies: u8| json!({"proxies": proxies, "conditions": not_ready(reason, "the cause")});
    explain(Value::Null, Reason::NotReady, "not been set up");
    explain(faulty("NoProxies", 0), Reason::NoProxies, "the cause");
    explain(faulty("Invalid", 0), Reason::ServiceDown, "the cause");
    explain(
        faulty("Pending", 1),
        Reason::Service,
        "(Pending): the cause",
    );
    let masqueraded = faulty("ClientsMasqueraded", 2);
    explain(masqueraded, Reason::ClientNotAllowed, "the cause");
}

#[test]
fn a_destination_needs_a_host_and_a_port() {
    let host = |text: &str| Some(text.parse::<Destination>().ok()?.host.to_string());
    assert_eq!(host("[::ffff:192.0.2.1]:1").unwrap(), "192.0.2.1");
    assert_eq!(host("DB.Example.:65535").unwrap(), "db.example");
    let bad = "a a:0 a:65536 :1 ::1:1 [a]:1 *.a:1 10.0.0.0/8:1 https://a:1 ../a:1 a?b:1";
    for text in bad.split(' ') {
        assert_eq!(host(text), None, "{text}");
    }
}

#[test]
fn a_name_is_tried_as_a_service_as_a_pods_search_list_would() {
    let key = |namespace: &str, is_certain: bool| Some((Key::new(namespace, "pg"), is_certain));
    assert_eq!(as_service("pg", "shop"), key("shop", true));
    assert_eq!(as_service("pg.db", "shop"), key("db", false));
    assert_eq!(as_service("pg.db.svc", "shop"), key("db", true));
    assert_eq!(as_service("pg.db.svc.k8s.test", "shop"), key("db", false));
    assert_eq!(as_service("pg.db.example", "shop"), None);
}
