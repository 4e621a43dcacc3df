use serde_json::{Value, json};

use super::read;
use crate::drain::{
    decision::cluster_view::WitnessPod,
    evidence::endpoints::node_list::{Placement, Witness, build},
};

fn node(os: &str, ready: &str) -> Value {
    json!({
        "metadata": {"labels": {"kubernetes.io/os": os}},
        "status": {"conditions": [{"type": "Ready", "status": ready}]},
    })
}

fn pod(ip: &str, phase: &str, ready: &str) -> Value {
    json!({
        "spec": {
            "nodeName": "a",
            "containers": [{"ports": [{"name": "witness", "containerPort": 7}]}],
        },
        "status": {
            "phase": phase,
            "podIPs": [{"ip": "fd00::1"}, {"ip": ip}],
            "conditions": [{"type": "Ready", "status": ready}],
        },
    })
}

/// The witness of node `a`, for a proxy on node `own` that has only IPv4.
fn witness(node: Value, pods: &[Value], own: &str) -> Option<WitnessPod> {
    let placement = Placement::of(&read(json!({"spec": {
        "template": {"spec": {"nodeSelector": {"kubernetes.io/os": "linux"}}},
    }})));
    let witness = |pod: &Value| Witness::of(&read(pod.clone()), &[[10, 0, 0, 9].into()]);
    let witnesses = (pods.iter().enumerate()).map(|(n, pod)| (n.to_string(), witness(pod)));
    let node_infos = [("a".into(), placement.node_info(&read(node)))].into();
    let node_list = build(&node_infos, &witnesses.collect(), own);
    node_list.nodes.get("a").copied()
}

#[test]
fn a_node_has_a_witness_lacks_one_or_cannot_run_one() {
    let with = |os, pods: &[Value]| witness(node(os, "True"), pods, "b").unwrap();
    let at = WitnessPod::At("10.0.0.1:7".parse().unwrap());
    let ready = pod("10.0.0.1", "Running", "True");
    let unready = pod("10.0.0.2", "Running", "False");
    assert_eq!(with("linux", &[unready.clone(), ready.clone()]), at);
    assert_eq!(with("linux", &[ready, unready]), at);
    assert_eq!(with("linux", &[pod("10.0.0.1", "Pending", "False")]), at);
    let evicted = pod("10.0.0.1", "Failed", "False");
    assert_eq!(with("linux", &[evicted]), WitnessPod::Missing);
    assert_eq!(with("linux", &[]), WitnessPod::Missing);
    assert_eq!(with("windows", &[]), WitnessPod::Exempt);
}

#[test]
fn a_node_that_is_not_ready_counts_until_it_is_known_to_be_shut_down() {
    let counts = |ready, taint, own| {
        let mut node = node("linux", ready);
        node["spec"] = json!({"taints": [{"key": taint}]});
        witness(node, &[], own).is_some()
    };
    assert!(counts("Unknown", "node.kubernetes.io/unreachable", "b"));
    assert!(counts("False", "node.kubernetes.io/not-ready", "b"));
    for taint in [
        "node.kubernetes.io/out-of-service",
        "node.cloudprovider.kubernetes.io/shutdown",
    ] {
        assert!(!counts("Unknown", taint, "b"));
        assert!(counts("True", taint, "b") && counts("Unknown", taint, "a"));
    }
}
