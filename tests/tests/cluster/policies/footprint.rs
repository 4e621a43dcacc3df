//! The memory of an agent on a full node.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use outfall_tests::{
    cluster::{Cluster, resource, until},
    proxy::Footprint,
};
use serde_json::{Value, json};

use super::scene::*;

const POD_COUNT: usize = 250;
const POLICY_COUNT: usize = 1_000;

/// Each Pod has a selection of its own: four policies with a network, a name and a wildcard each.
fn numbered_policy(number: usize) -> Value {
    let to = json!([
        {"cidr": format!("100.64.{}.{}/30", number / 64, number % 64 * 4)},
        {"host": format!("api-{number}.partner.example"), "ports": [{"port": 443}]},
        {"host": format!("*.zone-{number}.partner.example")},
    ]);
    let mut spec = policy(to);
    spec["podSelector"] = json!({"matchLabels": {"number": (number % POD_COUNT).to_string()}});
    resource("EgressPolicy", &format!("shop/policy-{number}"), spec)
}

fn all_policies_become_ready_and_the_operator_rests(scene: &Scene) {
    let Scene {
        cluster, operator, ..
    } = scene;
    for number in 1..POLICY_COUNT {
        cluster.write("POST", POLICIES, &numbered_policy(number));
    }
    let start = Instant::now();
    for number in 1..POLICY_COUNT {
        operator.await_ready("EgressPolicy", &format!("shop/policy-{number}"));
    }
    let (took, leader) = (start.elapsed(), operator.leader());
    until("the writes end", || {
        let before = operator.writes(&leader);
        thread::sleep(Duration::from_secs(3));
        operator.writes(&leader) == before
    });
    operator.assert_at_rest(Duration::from_secs(10));
    let heap = Footprint::of(leader.process("outfall").cast_unsigned()).heap / 1e6;
    let writes = operator.writes(&leader);
    println!(
        "all policies were ready after {took:.1?}, by {writes} writes and {heap:.1} MB of heap"
    );
}

#[test]
#[ignore = "a long run"]
fn full_serial_an_agent_with_250_pods_and_1000_policies_takes_at_most_100_mb() {
    let cluster = Cluster::laid_out(layout());
    let mut values = values();
    values["operator"]["nodeSelector"] = json!({"kubernetes.io/hostname": "n2"});
    let scene = Scene::with_values(&cluster, &values);
    scene.set_policy(partner_networks());
    all_policies_become_ready_and_the_operator_rests(&scene);

    for batch in Vec::from_iter(0..POD_COUNT).chunks(25) {
        for number in batch {
            let mut pod = sleeper(&format!("pod-{number}"), "billing", 0);
            pod["metadata"]["labels"]["number"] = json!(number.to_string());
            cluster.write("POST", PODS, &pod);
        }
        for number in batch {
            until("a Pod runs", || {
                cluster.api(&format!("{PODS}/pod-{number}")).unwrap()["status"]["phase"]
                    == "Running"
            });
        }
    }
    let captured = scene
        .agent_metrics(0)
        .count("outfall_agent_pods", &[("state", "captured")]);
    assert_eq!(captured, POD_COUNT as u64);
    for number in [0, POD_COUNT - 1] {
        let pod = cluster.pod(&format!("shop/pod-{number}"));
        assert_eq!(scene.sources(&pod, "api.partner"), scene.addresses);
    }

    let is_agent = |id: &i32| {
        let line = fs::read_to_string(format!("/proc/{id}/cmdline")).unwrap_or_default();
        line.split('\0').nth(1) == Some("agent")
    };
    let agent = scene.agents()[0]
        .processes("outfall")
        .into_iter()
        .find(is_agent);
    let Footprint { heap, code, maps } =
        Footprint::of(agent.expect("the agent's process").cast_unsigned());
    let [heap, code, maps] = [heap, code, maps].map(|bytes| bytes / 1e6);
    println!("the agent has {heap:.1} MB of heap, {maps:.1} MB of maps and {code:.1} MB of code");
    // The code is that of the build's profile, and the kernel can drop its pages.
    assert!(maps > 0.0 && heap + maps <= 100.0);
}
