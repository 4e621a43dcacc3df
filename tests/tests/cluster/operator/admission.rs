//! What the API server refuses by itself, with no operator running.

use outfall_tests::{
    Finished, Process,
    cluster::{CLUSTER_PATIENCE, Cluster, Mode, Operator, resource},
};
use serde_json::{Value, json};

const CRDS: &str = include_str!("../../../../deploy/chart/files/crds.yaml");

fn try_apply(cluster: &Cluster, object: &Value) -> Finished {
    let mut kubectl = cluster.command("kubectl");
    kubectl.args(["apply", "--filename=-"]);
    Process::spawn_with_input(kubectl, &object.to_string()).wait_for(CLUSTER_PATIENCE)
}

fn group(name: &str, spec: Value) -> Value {
    resource("ProxyGroup", name, spec)
}

/// A good group with floating addresses, but for one key.
fn floating(key: &str, value: Value) -> Value {
    let mut spec =
        json!({"perNode": true, "hostNetwork": true, "addresses": ["192.0.2.50", "fd00::50"]});
    spec[key] = value;
    group("floating", spec)
}

/// A good EgressService, but for one key.
fn service(name: &str, key: &str, value: Value) -> Value {
    let mut spec = json!({"proxyGroup": "main", "target": "db.test", "ports": [{"port": 53}]});
    spec[key] = value;
    resource("EgressService", &format!("default/{name}"), spec)
}

/// Each with what its refusal must say. The groups `main` and `api` exist.
#[rustfmt::skip]
fn mistakes() -> Vec<(Value, &'static str)> {
    let with = |key, value| service("db", key, value);
    vec![
        (group("main", json!({"type": "ingress"})), "type is immutable"),
        (group("main", json!({"perNode": true})), "perNode is immutable"),
        (group("a", json!({"type": "sideways"})), "Unsupported value"),
        (group("a", json!({"replicas": -1})), "spec.replicas"),
        (group("a", json!({"hostNetwork": true})), "hostNetwork needs perNode"),
        (group("a", json!({"addresses": ["192.0.2.50"]})), "need perNode: true and hostNetwork"),
        (floating("addresses", json!(["192.0.2.0/24"])), "write one IP address"),
        (floating("addresses", json!(["fe80::1"])), "link-local"),
        (floating("announce", json!({"mode": "Route"})), "Route needs table"),
        (floating("announce", json!({"mode": "Route", "table": 254})), "the kernel's"),
        (floating("announce", json!({"url": "http://localhost/"})), "no other mode takes it"),
        (floating("announce", json!({"mode": "Webhook", "url": "localhost"})), "spec.announce.url"),
        (group("a", json!({"drain": {"deadline": "0s"}})), "above zero"),
        (group("a", json!({"drain": {"deadline": "721h"}})), "at most 720h"),
        (group("a", json!({"drain": {"quietPeriod": "soon"}})), "spec.drain.quietPeriod"),
        (group("a", json!({"allowedTargets": ["10.0.0.1/8"]})), "no bits beyond"),
        (group("a", json!({"allowedTargets": ["db.*.test"]})), "write an address"),
        (group("a", json!({"deniedTargets": ["192.0.2.300"]})), "write an address"),
        (group("a", json!({"grants": [{"via": ["wg0"]}]})), "spec.grants[0].namespaces"),
        (group("a", json!({"type": "ingress"})), "needs allowedNamespaces"),
        (group("a", json!({"type": "ingress", "grants": []})), "are for type egress"),
        (group("a", json!({"type": "ingress", "service": {"type": "NodePort", "loadBalancerSourceRanges": []}})), "needs service.type: LoadBalancer"),
        (resource("IngressService", "default/a", json!({"proxyGroup": "a", "service": "web"})), "ports is required"),
        (group("a", json!({"allowedNamespaces": ["*"]})), "spec.allowedNamespaces[0]"),
        (group("a.b", json!({})), "no dot"),
        (group(&"a".repeat(64), json!({})), "at most 63"),
        (group("a", json!({"service": {}})), "service is for the types"),
        (group("a", json!({"kubeAPIServer": {}})), "needs type: kube-apiserver"),
        (group("a", json!({"type": "ingress", "service": {"type": "ClusterIP"}})), "LoadBalancer or NodePort"),
        (group("a", json!({"type": "ingress", "perNode": true, "hostNetwork": true})), "for type egress"),
        (group("a", json!({"type": "kube-apiserver", "allowedTargets": []})), "has none"),
        (group("a", json!({"type": "kube-apiserver", "kubeAPIServer": {"mode": "noauth", "grants": []}})), "checks no certificate"),
        (group("api", json!({"type": "kube-apiserver", "kubeAPIServer": {"mode": "noauth"}})), "mode is immutable"),
        (resource("IngressService", "default/a", json!({"proxyGroup": "a", "service": "other/web"})), "spec.service"),
        (resource("ProxyClass", "a", json!({"serviceAccountName": "a"})), "unknown field"),
        (resource("ProxyClass", "a", json!({"flows": 1})), "spec.flows"),
        (resource("ProxyClass", "a", json!({"imag": "a"})), "unknown field"),
        (service("1st", "target", json!("db.test")), "a letter first"),
        (service(&"a".repeat(64), "target", json!("db.test")), "at most 63"),
        (with("target", json!("db.test:5432")), "no scheme and no port"),
        (with("target", json!("::1")), "cannot be loopback"),
        (with("target", json!("fe80::1")), "link-local"),
        (with("ports", json!([])), "at least 1"),
        (with("ports", json!([{"port": 65536}])), "spec.ports[0].port"),
        (with("ports", json!([{"port": 1}, {"port": 1, "protocol": "TCP"}])), "listed twice"),
        (with("ports", json!([{"port": 1, "name": "a"}, {"port": 2, "name": "a"}])), "one name"),
        (with("ports", json!([{"port": 1, "name": "health"}])), "health is taken"),
        (with("ports", json!([{"port": 1, "protocol": "SCTP"}])), "Unsupported value"),
        (with("allowFrom", json!(["shop"])), "spec.allowFrom[0]"),
        (with("allowFrom", json!([{"namspace": "shop"}])), "spec.allowFrom[0].namespace"),
        (with("sourceAddress", json!("10.0.0.0/8")), "one IP address"),
        (with("maxConnections", json!(0)), "spec.maxConnections"),
    ]
}

#[test]
#[ignore = "a cluster of its own"]
fn full_the_api_server_refuses_mistakes_and_fills_in_defaults() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    cluster.apply(CRDS);
    let api = Operator::of(&cluster);
    let both_protocols = json!([{"port": 53}, {"port": 53, "protocol": "UDP"}]);
    let clients = json!(["10.0.0.0/8", "fd00::1", {"namespace": "shop"}]);
    let strict = json!({"allowedTargets": ["10.0.0.0/8", "::/0", "192.0.2.1", "db.test", "*.db.test"], "drain": {"deadline": "1m30s"}});
    for good in [
        group("main", json!({})),
        group("api", json!({"type": "kube-apiserver"})),
        group(&"a".repeat(63), strict),
        group("nodes", json!({"perNode": true, "hostNetwork": true})),
        floating("announce", json!({})),
        floating("announce", json!({"mode": "Route", "table": u32::MAX})),
        floating(
            "announce",
            json!({"mode": "Webhook", "url": "http://localhost:8080/"}),
        ),
        service(&"a".repeat(63), "ports", both_protocols),
        service("mixed", "allowFrom", clients.clone()),
        service("private", "target", json!("10.0.0.1")),
        service("six", "target", json!("fd00::1")),
    ] {
        try_apply(&cluster, &good).success();
    }

    for (object, cause) in mistakes() {
        let Finished { status, stderr, .. } = try_apply(&cluster, &object);
        assert!(
            !status.success() && stderr.contains(cause),
            "{object}\n{stderr}"
        );
    }

    let spec = |kind, name| api.get(kind, name).unwrap()["spec"].clone();
    assert_eq!(spec("EgressService", "default/mixed")["allowFrom"], clients);
    assert_eq!(spec("ProxyGroup", "main")["replicas"], 2);
    cluster.kubectl("scale proxygroup/main --replicas=3");
    assert_eq!(spec("ProxyGroup", "main")["replicas"], 3);
    let table = cluster.kubectl("get outfall --all-namespaces");
    for word in ["TYPE", "egress", "TARGET", "db.test", "READY", "REASON"] {
        assert!(table.contains(word), "{table}");
    }
}
