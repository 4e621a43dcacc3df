//! `helm uninstall` takes the Services, the config and the roles from under Pods that still drain.

use std::time::{Duration, Instant};

use outfall_tests::{
    Conversation, TARGET_PORT,
    cluster::{Cluster, RELEASE},
    throughout,
};
use serde_json::json;

fn uninstall_when_idle(hook: &str) {
    let cluster = Cluster::shared();
    let mut values = cluster.values();
    values["preStop"] = json!(hook);
    cluster.install(&values);
    let proxies = cluster.proxies();
    assert_eq!(proxies.len(), 2);

    let start = Instant::now();
    cluster.helm(&format!("uninstall {RELEASE}"));
    proxies.iter().for_each(|pod| cluster.await_gone(pod));
    let took = start.elapsed();

    eprintln!("with the {hook} hook, the last Pod was gone after {took:.1?}");
    for pod in &proxies {
        assert_eq!(cluster.await_exit(pod, "proxy").outcome(), "idle");
    }
    assert!(took < Duration::from_secs(45), "{took:?}");
}

#[test]
#[ignore = "a long run"]
fn full_an_idle_release_is_gone_within_45_s() {
    uninstall_when_idle("exec");
}

#[test]
#[ignore = "a long run"]
fn full_an_idle_release_with_the_http_hook_is_gone_within_45_s() {
    uninstall_when_idle("httpGet");
}

#[test]
#[ignore = "a long run"]
fn full_an_open_connection_outlives_the_release() {
    let cluster = Cluster::shared();
    let _server = cluster.target.echo(TARGET_PORT);
    let mut values = cluster.values();
    values["drain"] = json!({"giveUpAfter": "3s", "quietPeriod": "1s"});
    cluster.install(&values);
    let proxies = cluster.proxies();
    let held = cluster.client(0).connect(cluster.front());

    cluster.helm(&format!("uninstall {RELEASE}"));

    throughout(Duration::from_secs(15), "the connection works", || {
        held.echo(1, 100).is_ok()
    });
    held.finish().unwrap();
    for pod in &proxies {
        assert_eq!(cluster.await_exit(pod, "proxy").outcome(), "idle");
    }
}
