//! What a group refuses, which of two policies wins, and what a Pod inherits with an address.

use std::{io::ErrorKind, time::Duration};

use outfall_tests::{
    PATIENCE, TARGET_PORT,
    cluster::{Cluster, Partner, Pod, lan_addresses, until, until_some},
    eventually_eq, throughout,
};
use serde_json::{Value, json};

use super::scene::*;

/// Gives the refusal's message.
#[track_caller]
fn refuse(scene: &Scene, spec: Value, reason: &str) -> String {
    scene.operator.apply("EgressPolicy", "shop/greedy", spec);
    let message = scene
        .operator
        .await_reason("EgressPolicy", "shop/greedy", reason);
    let policy = scene.operator.get("EgressPolicy", "shop/greedy").unwrap();
    assert_eq!(policy["status"]["number"], Value::Null);
    message
}

fn a_policy_outside_its_groups_limits_is_refused(scene: &Scene, pod: &Pod) {
    let [open, _] = Partner::host("open.partner");
    let outside = policy(json!([{"cidr": Partner::UPPER_HALVES[0]}]));
    let message = refuse(scene, outside, "TargetNotAllowed");
    assert!(message.contains("allowedTargets"), "{message}");
    until("its Pods are refused, and do not go direct", || {
        let attempt = scene.try_source(pod, open, Duration::from_secs(1));
        attempt.is_err_and(|error| error.kind() != ErrorKind::TimedOut)
    });

    let mut borrowed = policy(json!([{"cidr": "203.0.113.20/32"}]));
    borrowed["sourceAddress"] = json!(lan_addresses(51)[0]);
    let message = refuse(scene, borrowed, "NotGranted");
    assert!(message.contains("grants"), "{message}");

    scene
        .cluster
        .kubectl("--namespace=shop delete egresspolicy greedy");
    scene.await_sources(pod, "open.partner", &scene.cluster.node(0).addresses());
}

fn a_cluster_policy_wins_and_the_loser_says_so(scene: &Scene, pod: &Pod) {
    let is_overlapped = |kind, name| {
        let condition = scene.operator.condition(kind, name, "Overlapped");
        condition.is_some_and(|condition| condition["status"] == "True")
    };
    until("no other policy is left", || {
        !is_overlapped("EgressPolicy", POLICY)
    });
    let [second, _] = lan_addresses(51);
    let mut spec = policy(json!([{"cidr": "203.0.113.16/28"}]));
    spec["namespaceSelector"] = json!({"matchLabels": {"kubernetes.io/metadata.name": "shop"}});
    spec["sourceAddress"] = json!(second);
    scene.operator.apply("ClusterEgressPolicy", "audited", spec);
    scene.operator.await_ready("ClusterEgressPolicy", "audited");

    scene.await_sources(pod, "exact.partner", &[second]);
    assert_eq!(scene.sources(pod, "api.partner"), scene.addresses);
    until("the loser says so", || {
        is_overlapped("EgressPolicy", POLICY)
    });
    assert!(!is_overlapped("ClusterEgressPolicy", "audited"));
    eventually_eq("it counts its Pods", json!(1), || {
        scene.operator.get("EgressPolicy", POLICY).unwrap()["status"]["pods"].take()
    });

    scene.cluster.kubectl("delete clusteregresspolicy audited");
    scene.await_sources(pod, "exact.partner", &scene.addresses);
    until("it says so no more", || {
        !is_overlapped("EgressPolicy", POLICY)
    });
}

fn a_pod_with_a_reused_address_inherits_nothing(scene: &Scene, node: usize) {
    const PORT: u16 = TARGET_PORT + 2;
    let cluster = scene.cluster;
    let [api, _] = Partner::host("api.partner");
    let [old] = scene.start([sleeper("old", "billing", node)]);
    let address = old.address();
    let far = scene.partner.bind_udp((api, PORT).into());
    let near = old.bind_udp(old.at(PORT));
    near.send_to(b"hello", (api, PORT)).unwrap();
    let (_, flow) = far.recv_from(&mut [0; 9]).unwrap();
    far.send_to(b"for the old Pod", flow).unwrap();
    near.recv(&mut [0; 99]).expect("a reply while it lives");
    drop((near, old));
    cluster.kubectl("--namespace=shop delete pod old");

    cluster.node(node).give_next(address);
    let [heir] = scene.start([sleeper("heir", "web", node)]);
    assert_eq!(heir.address(), address);
    let arrivals = heir.count_packets(&["meta l4proto udp".into()]);
    throughout(Duration::from_secs(2), "no reply reaches the heir", || {
        far.send_to(b"for the old Pod", flow).unwrap();
        arrivals.packets() == 0
    });
    let source = scene.try_source(&heir, Partner::host("db.partner")[0], PATIENCE);
    assert_eq!(source.unwrap(), cluster.node(node).address());
    cluster.kubectl("--namespace=shop delete pod heir");
}

#[test]
#[ignore = "a long run"]
fn full_a_policy_holds_only_within_its_groups_limits_and_only_for_its_own_pods() {
    let cluster = Cluster::laid_out(layout());
    let scene = Scene::new(&cluster);
    let addresses = [50, 51].map(|host| lan_addresses(host)[0]);
    let limits = json!({"addresses": addresses, "allowedTargets": ["203.0.113.0/25"]});
    scene.patch("proxygroups", limits);
    scene.operator.await_ready("ProxyGroup", GROUP);
    scene.set_policy(json!([{"cidr": "203.0.113.0/25"}]));
    let [pod] = scene.start([sleeper("billing", "billing", 0)]);
    scene.await_captured(&pod);

    a_policy_outside_its_groups_limits_is_refused(&scene, &pod);
    a_cluster_policy_wins_and_the_loser_says_so(&scene, &pod);
    for node in 0..2 {
        a_pod_with_a_reused_address_inherits_nothing(&scene, node);
    }

    scene.patch("proxygroups", json!({"allowPolicies": false}));
    let message = scene
        .operator
        .await_reason("EgressPolicy", POLICY, "PoliciesNotAllowed");
    assert!(message.contains("allowPolicies"), "{message}");
    until_some("the Pod is refused", || {
        let [api, _] = Partner::host("api.partner");
        scene.try_source(&pod, api, Duration::from_secs(1)).err()
    });
    scene.assert_no_leak("api.partner");
}
