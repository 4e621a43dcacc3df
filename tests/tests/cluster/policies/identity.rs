//! The proxies know a client's namespace and Pod, although its node masquerades it.

use std::net::SocketAddr;

use outfall_tests::{
    Conversation, TARGET_PORT,
    cluster::{Cluster, Partner, Pod, until},
    floating::Crowd,
};
use serde_json::{Value, json};

use super::scene::*;

const ORDERS: &str = "shop/orders";

fn names(entry: &Value, pod: &Pod) -> bool {
    entry["namespace"] == pod.object["metadata"]["namespace"] && entry["pod"] == pod.name
}

/// Waits until both `outfall flows` and the flow log tell of a Pod. `list` is `flows` or `refused`.
#[track_caller]
fn await_named(scene: &Scene, list: &str, service: &str, pod: &Pod) {
    let owner = scene.proxy(scene.operator.await_in_sync().owner);
    let (flag, event) = match list {
        "refused" => ("--refused", "refuse"),
        _ => ("", "open"),
    };
    let is_it = |entry: &Value| names(entry, pod) && entry["service"] == service;
    let command = format!("exec {} -- outfall flows {flag}", owner.name);
    until(&format!("{list} has {} at {service}", pod.name), || {
        let listing = scene.cluster.kubectl(&format!("{command} --json"));
        let listing: Value = serde_json::from_str(&listing).unwrap();
        listing[list].as_array().unwrap().iter().any(is_it)
    });
    let table = scene.cluster.kubectl(&command);
    assert!(table.contains(&format!("/{}", pod.name)), "{table}");
    until(
        &format!("the flow log has {} at {service}", pod.name),
        || {
            let log = scene.cluster.log(&owner, "proxy");
            let mut lines = log.lines().flat_map(serde_json::from_str::<Value>);
            lines.any(|line| line["event"] == event && is_it(&line))
        },
    );
}

fn admit(scene: &Scene, allow_from: Value) -> SocketAddr {
    let mut spec = scene.operator.echo_spec(GROUP);
    spec["allowFrom"] = allow_from;
    scene.operator.apply("EgressService", ORDERS, spec);
    scene.operator.await_ready("EgressService", ORDERS);
    scene.operator.front(ORDERS, TARGET_PORT)
}

fn a_service_in_use_becomes_wrapped_and_loses_nothing(scene: &Scene) {
    scene.patch("proxygroups", json!({"allowPolicies": false}));
    let front = admit(scene, json!(["10.88.0.0/15"]));
    let clients = [0, 1].map(|node| scene.cluster.client(node));
    let crowd = Crowd {
        per_second: 10,
        ..Crowd::to([front])
    };
    let crowds = clients.map(|client| crowd.clone().start(client));

    scene.patch("proxygroups", json!({"allowPolicies": true}));

    for client in clients {
        await_named(scene, "flows", ORDERS, client);
    }
    for crowd in crowds {
        crowd.await_short(10);
        crowd.stop().assert_none_lost();
    }
}

#[test]
#[ignore = "a long run"]
fn full_flows_and_refusals_name_their_pods_and_allow_from_takes_a_pod_selector() {
    let cluster = Cluster::laid_out(layout());
    let server = cluster.target.echo(TARGET_PORT);
    let scene = Scene::new(&cluster);
    a_service_in_use_becomes_wrapped_and_loses_nothing(&scene);
    scene.set_policy(partner_networks());
    let [billing_1, billing_2, web_1, web_2] = scene.start([
        sleeper("billing-1", "billing", 0),
        sleeper("billing-2", "billing", 1),
        sleeper("web-1", "web", 0),
        sleeper("web-2", "web", 1),
    ]);
    let front = admit(
        &scene,
        json!([{"podSelector": {"matchLabels": {"app": "billing"}}}]),
    );

    for pod in [&billing_1, &billing_2] {
        scene.await_captured(pod);
        let _by_policy = pod.connect((Partner::host("api.partner")[0], TARGET_PORT).into());
        await_named(&scene, "flows", "shop/policy/partner", pod);
        let by_service = pod.connect(front);
        by_service.echo(1, 1 << 20).unwrap();
        assert_eq!(server.peers().last().unwrap().ip(), scene.addresses[0]);
        await_named(&scene, "flows", ORDERS, pod);
    }
    // The clients are in another namespace, and older than the agents.
    for pod in [&web_1, &web_2, cluster.client(0), cluster.client(1)] {
        assert!(!pod.reaches(front), "{}", pod.name);
        await_named(&scene, "refused", ORDERS, pod);
    }
    scene.label(&web_1, "billing");
    until("a label admits a Pod", || web_1.reaches(front));

    admit(&scene, json!([{"namespace": "default"}]));
    let config = || cluster.get(&format!("configmaps/group-{GROUP}")).unwrap()["data"].to_string();
    let before = config();
    cluster.write(
        "POST",
        "/api/v1/namespaces/default/pods",
        &sleeper("new", "any", 0),
    );
    let newcomer = cluster.pod("default/new");
    for pod in [&newcomer, cluster.client(0), cluster.client(1)] {
        pod.connect(front).echo(1, 1000).unwrap();
        assert!(
            !before.contains(&format!("{}/32", pod.address())),
            "{before}"
        );
    }
    until("the former namespace is refused", || {
        !billing_1.reaches(front)
    });
    assert_eq!(config(), before);
}
