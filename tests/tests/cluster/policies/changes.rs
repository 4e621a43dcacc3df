//! How soon a change of a label or of a policy holds.

use std::{
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use outfall_tests::{
    PATIENCE,
    cluster::{Cluster, Partner, Pod, resource},
};
use serde_json::json;

use super::scene::*;

const ROUNDS: usize = 10;

pub fn report(what: &str, mut times: Vec<Duration>) {
    times.sort();
    let (count, median, longest) = (times.len(), times[times.len() / 2], times[times.len() - 1]);
    println!("{what}: median {median:.1?}, longest {longest:.1?}, of {count}");
}

/// From before the request that makes a change, until a connection has come from `source`.
#[track_caller]
fn time(scene: &Scene, pod: &Pod, name: &str, source: IpAddr, change: &dyn Fn()) -> Duration {
    let [to, _] = Partner::host(name);
    let holds = || {
        let seen = scene.try_source(pod, to, Duration::from_millis(50));
        seen.is_ok_and(|seen| seen == source)
    };
    assert!(!holds(), "{name} sees {source} before the change");
    let start = Instant::now();
    change();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "{name} never sees {source}");
        thread::sleep(Duration::from_millis(10));
    }
    start.elapsed()
}

#[test]
#[ignore = "a long run"]
fn full_a_change_of_a_label_or_a_policy_holds_for_the_next_connections() {
    let cluster = Cluster::laid_out(layout());
    let scene = Scene::new(&cluster);
    let [pod] = scene.start([sleeper("billing", "billing", 0)]);
    let (group, node) = (scene.addresses[0], cluster.node(0).address());
    let to = |name| json!([{"cidr": format!("{}/32", Partner::host(name)[0])}]);
    let path = format!("{POLICIES}/partner");

    let manifest = resource("EgressPolicy", POLICY, policy(to("api.partner")));
    let edit = json!({"spec": {"to": to("db.partner")}});
    let steps: [(&str, &str, IpAddr, &dyn Fn()); 5] = [
        ("a new policy", "api.partner", group, &|| {
            cluster.write("POST", POLICIES, &manifest)
        }),
        ("a label that goes", "api.partner", node, &|| {
            scene.label(&pod, "web")
        }),
        ("a label that comes", "api.partner", group, &|| {
            scene.label(&pod, "billing")
        }),
        ("an edit", "db.partner", group, &|| {
            cluster.write("PATCH", &path, &edit)
        }),
        ("a deletion", "db.partner", node, &|| {
            cluster.write("DELETE", &path, &json!({}))
        }),
    ];
    let round = |_| steps.map(|(_, name, source, change)| time(&scene, &pod, name, source, change));
    let rounds = Vec::from_iter((0..ROUNDS).map(round));
    for (index, (what, ..)) in steps.iter().enumerate() {
        report(what, rounds.iter().map(|round| round[index]).collect());
    }
}
