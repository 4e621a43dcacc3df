//! Upgrades that add and remove Services, under load on another.

use outfall_tests::{
    Conversation, TARGET_PORT,
    cluster::{Cluster, Pod, SERVICE, until},
};
use serde_json::{Value, json};

use super::{load_from_both_nodes, losses};

/// The Service that carries the load, and `others`.
fn values(cluster: &Cluster, others: &[&str]) -> Value {
    let mut values = cluster.values();
    values["drain"] = json!({"deadline": "90s"});
    let services = values["services"].as_array_mut().unwrap();
    for name in others {
        let mut entry = services[0].clone();
        entry["name"] = json!(name);
        services.push(entry);
    }
    values
}

fn await_forwarding(cluster: &Cluster, service: &str) {
    let front = cluster.service(service, TARGET_PORT);
    for client in [0, 1].map(|node| cluster.client(node)) {
        until("the new Service forwards", || client.reaches(front));
    }
}

/// Waits until each proxy has just these Services in force.
fn await_config(proxies: &[Pod], names: &[&str]) {
    for proxy in proxies {
        until(&format!("{} has {names:?}", proxy.name), || {
            let address = proxy.at(outfall_tests::HTTP_PORT);
            let metrics = proxy.http("GET", address, "/metrics").body;
            let up =
                |name| metrics.contains(&format!("outfall_service_up{{service=\"{name}\"}} 1"));
            names.iter().all(up) && metrics.matches("outfall_service_up{").count() == names.len()
        });
    }
}

#[test]
#[ignore = "a long run"]
fn full_adding_and_removing_services_restarts_no_pod_and_breaks_no_connection() {
    let cluster = Cluster::shared();
    let _server = cluster.target.echo(TARGET_PORT);
    cluster.install(&values(&cluster, &["old"]));
    let proxies = cluster.proxies();
    let loads = load_from_both_nodes(&cluster, cluster.front());
    let held = [SERVICE, "old"].map(|name| {
        let front = cluster.service(name, TARGET_PORT);
        cluster.client(0).connect(front)
    });

    cluster.upgrade(&values(&cluster, &["new", "old"]));
    await_config(&proxies, &[SERVICE, "new", "old"]);
    await_forwarding(&cluster, "new");
    cluster.upgrade(&values(&cluster, &["new"]));
    await_config(&proxies, &[SERVICE, "new"]);

    assert_eq!(cluster.get("services/old"), None);
    for stream in held {
        stream.echo(1, 100_000).unwrap();
    }
    assert_eq!(losses(loads), 0);
    let names = |pods: Vec<Pod>| pods.into_iter().map(|pod| pod.name).collect::<Vec<_>>();
    assert_eq!(names(cluster.proxies()), names(proxies));
    assert!(cluster.exits().is_empty(), "{:?}", cluster.exits());
}

/// Adds a Service and then removes another, each time with a roll. Returns the losses.
fn upgrade_and_roll(cluster: &Cluster, hook: &str) -> u64 {
    let _server = cluster.target.echo(TARGET_PORT);
    let rolling = |others: &[&str]| {
        let mut values = values(cluster, others);
        values["preStop"] = json!(hook);
        values["podAnnotations"] = json!({"services": others.join(",")});
        values
    };
    cluster.install(&rolling(&["old"]));
    let loads = load_from_both_nodes(cluster, cluster.front());
    for others in [&["new", "old"][..], &["new"]] {
        let old = cluster.proxies();
        cluster.upgrade(&rolling(others));
        cluster.await_rollout();
        await_forwarding(cluster, "new");
        for pod in &old {
            cluster.await_exit(pod, "proxy");
        }
    }
    losses(loads)
}

#[test]
#[ignore = "a long run"]
fn full_upgrades_that_also_roll_the_pods_lose_nothing_and_reach_no_deadline() {
    let cluster = Cluster::shared();
    assert_eq!(upgrade_and_roll(&cluster, "exec"), 0);
    let exits = cluster.exits();
    assert_eq!(exits.len(), 4);
    for exit in exits {
        eprintln!("{}", exit.message);
        assert_ne!(exit.outcome(), "deadline");
    }
}

#[test]
#[ignore = "a control"]
fn full_the_same_upgrades_lose_connections_without_the_drain() {
    assert!(upgrade_and_roll(&Cluster::shared(), "none") > 0);
}
