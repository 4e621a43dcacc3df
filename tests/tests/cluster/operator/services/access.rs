//! Who gets traffic, how soon, and who does not.

use std::{net::Ipv4Addr, time::Duration};

use outfall_tests::{cluster::BOX_IMAGE, eventually, eventually_some, throughout};

use super::*;

#[test]
#[ignore = "a full run"]
fn full_serial_new_services_and_new_pods_are_served_within_seconds() {
    let cluster = Cluster::exclusive(Mode::Iptables);
    let _server = cluster.target.echo(TARGET_PORT);
    let operator = Operator::install(&cluster);
    let proxies = add_group(&operator, GROUP, 2);

    let mut to_traffic = Vec::new();
    for name in (0..5).map(|n| format!("default/new-{n}")) {
        declare(&operator, &name, json!({}));
        let applied = Instant::now();
        let front = operator.front(&name, TARGET_PORT);
        for client in [0, 1].map(|node| cluster.client(node)) {
            eventually("a node routes it", || client.reaches(front));
        }
        assert_carries(&cluster, front);
        to_traffic.push(applied.elapsed());
        operator.await_ready(KIND, &name);
        println!(
            "traffic after {:?}, Ready after {:?}",
            to_traffic.last().unwrap(),
            applied.elapsed()
        );
    }

    cluster.kubectl("create namespace team");
    until("the namespace admits Pods", || {
        cluster
            .api("/api/v1/namespaces/team/serviceaccounts/default")
            .is_some()
    });
    serve(&operator, "team/db", json!({}));
    let hash = |proxy| status(proxy)["config"]["hash"].clone();
    let with_no_pod = hash(&proxies[0]);
    let mut lags = Vec::new();
    for name in ["first", "second", "third"] {
        // Its very first act is to connect, and it tries once.
        let script = format!(
            "trap 'exit 0' TERM; echo hello | nc db {TARGET_PORT}; echo done; sleep 600 & wait"
        );
        let container = json!({"name": "box", "image": BOX_IMAGE, "command": ["sh", "-c", script]});
        let metadata = json!({"namespace": "team", "name": name});
        cluster.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}}).to_string());
        let has_address = || {
            let pod = cluster.api(&format!("/api/v1/namespaces/team/pods/{name}"));
            pod.is_some_and(|pod| {
                pod["status"]["podIP"].is_string() && pod["status"]["phase"] != "Succeeded"
            })
        };
        let mut time = |is_there: bool| {
            eventually("the API shows the change", || has_address() == is_there);
            let shown = Instant::now();
            eventually("the proxies follow", || {
                proxies
                    .iter()
                    .all(|proxy| (hash(proxy) != with_no_pod) == is_there)
            });
            lags.push(shown.elapsed());
        };
        time(true);
        let log = eventually_some("its connection ends", || {
            Some(cluster.kubectl(&format!("--namespace=team logs {name}")))
                .filter(|log| log.contains("done"))
        });
        assert_eq!(log.trim(), "hello\ndone");
        cluster.kubectl(&format!("--namespace=team delete pod {name} --wait=false"));
        time(false);
    }
    println!("Pods admitted and removed, in turn, after {lags:?}");
    assert!(
        to_traffic.iter().all(|time| *time < Duration::from_secs(3)),
        "{to_traffic:?}"
    );
    assert!(
        lags.iter().all(|lag| *lag < Duration::from_secs(2)),
        "{lags:?}"
    );
}

/// Has cluster DNS answer `db.default.svc` with this address.
pub(super) fn point_name_at(cluster: &Cluster, address: impl ToString) {
    let labels = json!({"kubernetes.io/service-name": "db"});
    let metadata = json!({"namespace": "default", "name": "db", "labels": labels});
    let ports = json!([{"port": TARGET_PORT}]);
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "None", "ports": ports}});
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
        "addressType": "IPv4", "ports": ports, "endpoints": [{"addresses": [address.to_string()]}],
    });
    cluster.apply(&format!("{service}\n{slice}"));
}

#[test]
#[ignore = "a full run"]
fn full_what_is_not_allowed_or_not_valid_gets_a_reason_and_no_traffic_and_disturbs_no_other() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let far = cluster.outside(Ipv4Addr::new(192, 0, 2, 10));
    let (_server, far_server) = (cluster.target.echo(TARGET_PORT), far.echo(TARGET_PORT));
    let operator = Operator::install(&cluster);
    let proxies = add_group(&operator, GROUP, 2);
    let (long, client) = ("x".repeat(63), cluster.client(0));
    for namespace in ["a", "a-b", "stranger", &long] {
        cluster.kubectl(&format!("create namespace {namespace}"));
    }
    let limit = |namespaces: &[&str]| {
        let limits =
            json!({"allowedNamespaces": namespaces, "allowedTargets": ["198.51.100.0/24"]});
        operator.apply("ProxyGroup", GROUP, limits);
    };
    limit(&["default", "a", "a-b", &long]);
    let load = Load {
        per_second: Some(50),
        ..Load::to(serve(&operator, ECHO, json!({})))
    }
    .start_in(client);

    let bad = [
        ("stranger/db", json!({}), "NamespaceNotAllowed"),
        (
            "default/far",
            json!({"target": far.address()}),
            "TargetNotAllowed",
        ),
        ("default/local", json!({"target": "localhost"}), "Invalid"),
        (
            "default/odd",
            json!({"allowFrom": ["10.89.0.1/16"]}),
            "Invalid",
        ),
        (
            "default/lost",
            json!({"proxyGroup": "none"}),
            "GroupNotFound",
        ),
    ];
    for (name, changes, reason) in bad {
        declare(&operator, name, changes);
        println!("{name}: {}", operator.await_reason(KIND, name, reason));
        assert_eq!(team_service(&cluster, name), None);
    }
    assert!(proxies.iter().all(|proxy| programmed(proxy) == [ECHO]));
    declare(
        &operator,
        "default/nameless",
        json!({"target": "none.default.svc.cluster.local"}),
    );
    operator.await_reason(KIND, "default/nameless", "TargetUnreachable");

    let open = json!({"allowFrom": [{"namespace": "default"}]});
    let names = ["a-b/c", "a/b-c", &format!("{long}/{long}")];
    names
        .iter()
        .for_each(|name| declare(&operator, name, open.clone()));
    let fronts = names.map(|name| serve(&operator, name, open.clone()));
    fronts
        .iter()
        .for_each(|front| assert_carries(&cluster, *front));
    assert_ne!(fronts[0], fronts[1]);

    // By default only a Service's own namespace is admitted.
    let closed = serve(&operator, "a/closed", json!({}));
    assert!(is_refused(client, closed));
    assert!(is_refused(
        client,
        proxies[0].at(listen_ports(&operator, "a/closed")[0])
    ));
    let by_address = serve(
        &operator,
        "a/closed",
        json!({"allowFrom": [client.address()]}),
    );
    assert!(client.reaches(by_address) && is_refused(cluster.client(1), by_address));

    point_name_at(&cluster, cluster.target.address());
    let named = serve(
        &operator,
        "default/named",
        json!({"target": "db.default.svc.cluster.local"}),
    );
    assert_carries(&cluster, named);
    point_name_at(&cluster, far.address());
    operator.await_reason(KIND, "default/named", "TargetNotAllowed");
    until("no proxy serves it", || {
        operator.get(KIND, "default/named").unwrap()["status"]["proxies"] == 0
    });
    throughout(Duration::from_secs(1), "it has no traffic", || {
        !client.reaches(named)
    });
    assert_eq!(far_server.peers(), []);

    let direct = proxies[0].at(listen_ports(&operator, "a-b/c")[0]);
    assert!(client.reaches(direct));
    limit(&["default"]);
    operator.await_reason(KIND, "a-b/c", "NamespaceNotAllowed");
    eventually("its traffic ends", || {
        !client.reaches(direct) && !client.reaches(fronts[0])
    });
    assert_nothing_lost(load);
}
