//! What a client learns from a proxy, and what a proxy's token can change.

use std::net::SocketAddr;

use outfall_tests::{
    Finished, HTTP_PORT, Process,
    cluster::{Cluster, Mode, Operator, Pod, SERVICE, until},
};
use serde_json::{Value, json};

use super::memory::assert_request_covers_the_maps;

/// Tries a write as an account of the namespace, with the token that `pod` would have.
fn try_as(cluster: &Cluster, account: &str, pod: &Pod, line: &str, input: &Value) -> Finished {
    let mut kubectl = cluster.command("kubectl");
    let token = cluster.kubectl(&format!(
        "create token {account} --bound-object-kind=Pod --bound-object-name={}",
        pod.name
    ));
    kubectl.args(line.split(' '));
    kubectl.args(["--dry-run=server", "--token", token.trim()]);
    Process::spawn_with_input(kubectl, &input.to_string()).wait()
}

fn assert_writes_only_markers(cluster: &Cluster, account: &str, pod: &Pod, service: &str) {
    let create = |service: &str| {
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": "mine", "labels": {"kubernetes.io/service-name": service}},
            "addressType": "IPv4",
            "endpoints": [],
        });
        try_as(cluster, account, pod, "create --filename=-", &slice)
    };
    let refusal = "only the EndpointSlices of the Service outfall-marker";
    assert!(create(service).stderr.contains(refusal));
    create("outfall-marker").success();
    let line = format!("delete endpointslices --selector=kubernetes.io/service-name={service}");
    let said = try_as(cluster, account, pod, &line, &Value::Null).stderr;
    assert!(said.contains(refusal), "{said}");
}

fn assert_shows_only_checks(cluster: &Cluster, health: SocketAddr) {
    let get = |path| cluster.client(0).http("GET", health, path);
    assert_eq!(get("/healthz").status, 200);
    for path in ["/status", "/metrics", "/flows", "/drain", "/preshutdown"] {
        assert_eq!(get(path).status, 404, "{path}");
    }
}

/// Another Pod learns nothing of `service` at the proxy's own port, unless it knows the Pod's UID.
fn assert_needs_the_key(cluster: &Cluster, proxy: &Pod, service: &str) {
    let get = |path: &str| cluster.client(0).http("GET", proxy.at(HTTP_PORT), path);
    for path in ["/metrics", "/flows", "/drain", "/status?key=guess"] {
        assert_eq!(get(path).status, 403, "{path}");
    }
    let brief = get("/status");
    assert!(brief.json()["config"]["hash"].is_string() && !brief.body.contains(service));
    let uid = proxy.object["metadata"]["uid"].as_str().unwrap();
    for path in ["/status", "/metrics"] {
        assert!(get(&format!("{path}?key={uid}")).body.contains(service));
    }
}

#[test]
fn a_health_port_has_only_the_checks_and_a_proxy_writes_only_its_marker_and_its_label() {
    let cluster = Cluster::shared();
    let mut values = cluster.values();
    values["networkPolicy"] = json!({"enabled": true});
    cluster.install(&values);
    let proxies = cluster.proxies();
    let (own, other) = (&proxies[0], &proxies[1]);

    assert_shows_only_checks(&cluster, cluster.service(SERVICE, HTTP_PORT));
    assert_needs_the_key(&cluster, own, SERVICE);
    assert_writes_only_markers(&cluster, "outfall", own, SERVICE);
    assert_eq!(own.object["spec"]["priority"], 1_000_000_000);
    assert_request_covers_the_maps(own);

    let patch = |pod: &Pod, patch: &Value| {
        let line = format!("patch pod {} --patch={patch}", pod.name);
        try_as(&cluster, "outfall", own, &line, &Value::Null)
    };
    let shed = json!({"metadata": {"labels": {"app.kubernetes.io/managed-by": null}}});
    patch(own, &shed).success();
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": "n1", "uid": "1"});
    for (pod, change) in [
        (other, shed),
        (
            own,
            json!({"metadata": {"labels": {"outfall.dev/group": "shared"}}}),
        ),
        (
            own,
            json!({"metadata": {"labels": {"helm.sh/chart": null}}}),
        ),
        (own, json!({"metadata": {"annotations": {"a": "b"}}})),
        (
            own,
            json!({"metadata": {"finalizers": ["example.com/hold"]}}),
        ),
        (own, json!({"metadata": {"ownerReferences": [owner]}})),
        (
            own,
            json!({"spec": {"containers": [{"name": "proxy", "image": "mine"}]}}),
        ),
    ] {
        let said = patch(pod, &change).stderr;
        assert!(said.contains("only the label"), "{change}: {said}");
    }
}

#[test]
#[ignore = "a long run"]
fn full_a_group_is_confined_too_and_is_all_that_runs_as_root() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let values = json!({"operator": {"enabled": true}, "networkPolicy": {"enabled": true}});
    let operator = Operator::install_with(&cluster, &values);
    assert!(cluster.proxies().is_empty());
    operator.apply("ProxyGroup", "shared", json!({}));
    operator.apply("EgressService", "default/db", operator.echo_spec("shared"));
    operator.await_ready("EgressService", "default/db");
    let proxy = operator.proxies("shared").remove(0);

    let health = operator.front("default/db", HTTP_PORT);
    until("it is routed", || cluster.client(0).reaches(health));
    assert_shows_only_checks(&cluster, health);
    assert_needs_the_key(&cluster, &proxy, "default/db");
    let alias = cluster.api("/api/v1/namespaces/default/services/db");
    let cluster_service = alias.as_ref().unwrap()["spec"]["externalName"].as_str();
    let (cluster_service, _) = cluster_service.unwrap().split_once('.').unwrap();
    assert_writes_only_markers(&cluster, "outfall-groups", &proxy, cluster_service);
    assert_eq!(proxy.object["spec"]["priority"], 1_000_000_000);

    cluster.kubectl(&format!("delete pod {} --wait=false", proxy.name));
    let report = cluster.await_exit(&proxy, "proxy").report();
    assert_eq!(report["nodes"]["confirmed"]["count"], 2, "{report}");
}
