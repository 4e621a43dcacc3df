use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::read;
use crate::{
    cluster::survey::roster::{Placement, Witness, draw_up},
    model::survey::Post,
};

const EPOCH: &str = "1970-01-01T00:00:00Z";

fn node(os: &str, ready: &str) -> Value {
    json!({
        "metadata": {"labels": {"kubernetes.io/os": os}},
        "status": {"conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": EPOCH}]},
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

/// The post of node `a`, for a proxy on node `own` that has only IPv4.
fn post(node: Value, pods: &[Value], own: &str, seconds: u64) -> Option<Post> {
    let placement = Placement::of(&read(json!({"spec": {
        "template": {"spec": {"nodeSelector": {"kubernetes.io/os": "linux"}}},
    }})));
    let witness = |pod: &Value| Witness::of(&read(pod.clone()), &[[10, 0, 0, 9].into()]);
    let witnesses = (pods.iter().enumerate()).map(|(n, pod)| (n.to_string(), witness(pod)));
    let members = [("a".into(), placement.member(&read(node)))].into();
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    let roster = draw_up(&members, &witnesses.collect(), own, now);
    roster.nodes.get("a").copied()
}

#[test]
fn a_node_has_a_witness_lacks_one_or_cannot_run_one() {
    let with = |os, pods: &[Value]| post(node(os, "True"), pods, "b", 1000).unwrap();
    let at = Post::At("10.0.0.1:7".parse().unwrap());
    let ready = pod("10.0.0.1", "Running", "True");
    let unready = pod("10.0.0.2", "Running", "False");
    assert_eq!(with("linux", &[unready.clone(), ready.clone()]), at);
    assert_eq!(with("linux", &[ready, unready]), at);
    assert_eq!(with("linux", &[pod("10.0.0.1", "Pending", "False")]), at);
    let evicted = pod("10.0.0.1", "Failed", "False");
    assert_eq!(with("linux", &[evicted]), Post::Vacant);
    assert_eq!(with("linux", &[]), Post::Vacant);
    assert_eq!(with("windows", &[]), Post::Exempt);
}

#[test]
fn a_node_stops_counting_after_a_minute_of_not_being_ready_unless_this_pod_is_on_it() {
    let unreported = json!({"metadata": {"creationTimestamp": EPOCH}});
    for node in [node("linux", "Unknown"), node("linux", "False"), unreported] {
        let counts = |own, seconds| post(node.clone(), &[], own, seconds).is_some();
        assert!(counts("b", 59) && !counts("b", 60) && counts("a", 60));
    }
}
