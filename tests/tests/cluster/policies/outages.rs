//! Nothing leaks while a part is down, or after a node's restart.

use std::{fs, time::Duration};

use outfall_tests::{
    Conversation, TARGET_PORT,
    cluster::{Cluster, Partner, Pod, until},
    eventually_eq, throughout,
};
use serde_json::{Value, json};

use super::{first_acts, scene::*};

const BRIEFLY: Duration = Duration::from_secs(2);

fn all_proxies_are_down(scene: &Scene, pods: &[Pod]) {
    scene.patch("proxyclasses", json!({"nodeSelector": {"no": "node"}}));
    until("the proxies are gone", || {
        let path = format!("pods?labelSelector=outfall.dev/group={GROUP}");
        scene.cluster.list(&path).is_empty()
    });
    let [newcomer] = scene.start([sleeper("without-proxies", "billing", 0)]);
    for pod in pods.iter().chain([&newcomer]) {
        let [api, _] = Partner::host("api.partner");
        let error = scene.try_source(pod, api, BRIEFLY).unwrap_err();
        println!("with no proxy, {} is told: {error}", pod.name);
        pod.udp((api, TARGET_PORT).into()).send(b"hello").ok();
        assert_eq!(scene.sources(pod, "open.partner").len(), 1);
    }
    scene.patch("proxyclasses", json!({"nodeSelector": null}));
    scene.operator.await_in_sync();
    for pod in pods.iter().chain([&newcomer]) {
        scene.await_sources(pod, "api.partner", &scene.addresses);
    }
}

fn run_agents_on(scene: &Scene, selector: Value, count: usize) {
    let patch = json!({"spec": {"template": {"spec": {"nodeSelector": {"no": selector}}}}});
    (scene.cluster).kubectl(&format!("patch {AGENTS} --type=merge --patch={patch}"));
    until(&format!("there are {count} agents"), || {
        scene.agents().len() == count
    });
}

/// Meanwhile the network plugin writes its config anew, and a node has the taint of a new one.
fn the_agents_are_down(scene: &Scene, pods: &[Pod], own_conflist: &str) {
    let held = pods[0].connect((Partner::host("api.partner")[0], TARGET_PORT).into());
    run_agents_on(scene, json!("node"), 0);
    held.echo(1, 100_000).unwrap();
    for pod in pods {
        assert_eq!(scene.sources(pod, "api.partner"), scene.addresses);
    }
    // A name that the Pod has never looked up may be late, and may not leak.
    let late = scene.sh(&pods[0], "curl -sS -m 3 https://exact.partner.example");
    println!("with no agent, curl says: {}{}", late.stdout, late.stderr);

    let cluster = scene.cluster;
    fs::write(conflist(cluster, 0), own_conflist).unwrap();
    cluster.kubectl("taint node n2 outfall.dev/agent-not-ready:NoSchedule other:PreferNoSchedule");
    cluster.write("POST", PODS, &first_acts::pod(0, 0));
    let free = sleeper("free", "billing", 0);
    cluster.write("POST", "/api/v1/namespaces/default/pods", &free);
    cluster.pod("default/free");
    throughout(BRIEFLY, "a Pod in a namespace with a policy waits", || {
        cluster.api(&format!("{PODS}/first-0")).unwrap()["status"]["phase"] == "Pending"
    });

    run_agents_on(scene, Value::Null, 2);
    assert_eq!(first_acts::outcome(scene, 0), Ok(()));
    cluster.await_rollout();
    let other = json!([{"key": "other", "effect": "PreferNoSchedule"}]);
    eventually_eq("the agent lifts its own taint", other, || {
        cluster.api("/api/v1/nodes/n2").unwrap()["spec"]["taints"].take()
    });
    scene
        .sh(&pods[0], "curl -sS -m 30 https://exact.partner.example")
        .success();
    held.echo(2, 100_000).unwrap();
}

fn the_operator_is_down(scene: &Scene, pods: &[Pod]) {
    scene.operator.stop();
    first_acts::succeed(scene, 10..15);
    let [relabelled] = scene.start([sleeper("relabelled", "web", 1)]);
    scene.label(&relabelled, "billing");
    scene.await_captured(&relabelled);

    // Nobody has judged a new policy, so its destinations are held back.
    let [to, _] = Partner::host("wild.partner");
    let spec = policy(json!([{"cidr": format!("{to}/32")}]));
    scene.operator.apply("EgressPolicy", "shop/unjudged", spec);
    until("the agent has seen the policy", || {
        scene.try_source(&pods[0], to, BRIEFLY).is_err()
    });
    scene.operator.start();
    scene.await_sources(&pods[0], "wild.partner", &scene.addresses);
}

fn the_api_server_is_down(scene: &Scene, pods: &[Pod]) {
    scene.cluster.without_api_server(|| {
        throughout(BRIEFLY, "the Pods are captured", || {
            (pods.iter()).all(|pod| scene.sources(pod, "api.partner") == scene.addresses)
        });
    });
    first_acts::succeed(scene, 20..22);
}

fn a_node_restarts(scene: &Scene) {
    const PORT: u16 = TARGET_PORT + 2;
    let (server, [to, _]) = (scene.partner.echo(PORT), Partner::host("db.partner"));
    let mut insistent = sleeper("insistent", "billing", 1);
    let script = format!("while true; do echo hello | nc -w 1 {to} {PORT}; sleep 0.2; done");
    insistent["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    scene.start([insistent]);
    until("the Pod connects", || !server.peers().is_empty());

    let _node = scene.cluster.restart_node(1);
    let before = server.peers().len();
    until("the Pod connects again", || {
        server.peers().len() > before + 3
    });
}

#[test]
#[ignore = "a long run"]
fn full_nothing_leaks_while_any_part_is_down_or_after_a_nodes_restart() {
    let cluster = Cluster::laid_out(layout());
    let own_conflist = fs::read_to_string(conflist(&cluster, 0)).unwrap();
    let scene = Scene::new(&cluster);
    // `api`, `db` and `spare` by their addresses, and one more by its name.
    scene.set_policy(json!([{"cidr": "203.0.113.0/28"}, {"host": "exact.partner.example"}]));
    let pods = [0, 1].map(|node| with_tools(sleeper(&format!("on-{node}"), "billing", node)));
    let pods = scene.start(pods);
    pods.iter().for_each(|pod| scene.await_captured(pod));

    all_proxies_are_down(&scene, &pods);
    the_agents_are_down(&scene, &pods, &own_conflist);
    the_operator_is_down(&scene, &pods);
    the_api_server_is_down(&scene, &pods);
    a_node_restarts(&scene);

    for name in ["api.partner", "db.partner", "exact.partner"] {
        scene.assert_no_leak(name);
    }
}
