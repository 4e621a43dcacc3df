//! A gateway with no rights, no API server or no DNS.

use std::time::Duration;

use outfall_tests::{Load, TARGET_PORT, throughout};

use super::*;

/// Replaces the one proxy under load. Returns its log.
fn replace_losing_nothing(cluster: &Cluster, proxy: &Pod) -> String {
    let _server = cluster.target.echo(TARGET_PORT);
    let load = Load {
        per_second: Some(50),
        long: 2,
        ..Load::to(cluster.front())
    };
    let load = load.start_in(cluster.client(0));
    cluster.kubectl("rollout restart deployment");
    let exit = cluster.await_exit(proxy, "proxy");
    let stats = load.stop();
    println!("{stats:?} {}", exit.message);
    assert_eq!(exit.outcome(), "safe");
    assert!(stats.lost == 0 && stats.completed > 0, "{stats:?}");
    cluster.log(proxy, "proxy")
}

#[track_caller]
fn assert_warnings(log: &str, expected: &[&str]) {
    let is_trouble = |line: &&str| line.contains(" WARN ") || line.contains(" ERROR ");
    let warnings: Vec<_> = log.lines().filter(is_trouble).collect();
    println!("{}", warnings.join("\n"));
    assert_eq!(warnings.len(), expected.len(), "{log}");
    for text in expected {
        assert!(warnings.iter().any(|line| line.contains(text)), "{text}");
    }
}

#[test]
#[ignore = "a full run"]
fn full_with_no_rights_each_part_says_so_once_and_the_rest_works() {
    let cluster = Cluster::shared();
    let proxy = install_one(&cluster, |values| values["rbac"] = json!({"create": false}));

    let log = replace_losing_nothing(&cluster, &proxy);
    let parts = [
        "watch Pod",
        "watch Node",
        "watch ConfigMap",
        "watch daemonsets",
        "list the DaemonSets",
        "create an Event",
    ];
    assert_warnings(&log, &parts);
    let is_refusal = |line: &&str| line.contains(" WARN ") && line.contains("answers 403");
    assert_eq!(log.lines().filter(is_refusal).count(), parts.len());

    let successor = cluster.proxies().remove(0);
    set_service(&cluster, "second");
    refresh_files(&cluster, &successor);
    await_service(&successor, "second");
}

#[test]
#[ignore = "a full run"]
fn full_a_proxy_starts_without_the_api_server_and_drains_without_dns_too() {
    let cluster = Cluster::shared();
    // It takes connections and never speaks.
    let _mute = cluster.target.listen(443);
    let host = json!({"name": "KUBERNETES_SERVICE_HOST", "value": cluster.target.address()});
    let proxy = install_one(&cluster, |values| values["extraEnv"] = json!([host]));

    proxy.nft("table inet cut { chain output { type filter hook output priority 0; th dport 53 counter drop; }; }");
    // After 30 s a drain finds the health URL's address old, and looks it up again.
    throughout(Duration::from_secs(32), "it is ready", || {
        code(&proxy, "/readyz") == 200
    });

    let log = replace_losing_nothing(&cluster, &proxy);
    assert_warnings(
        &log,
        &[
            "watch Pod",
            "watch Node",
            "watch ConfigMap",
            "list the DaemonSets",
            "keeping the last good addresses",
            "without the drain's Event",
        ],
    );
    let rules = proxy.exec("nft list table inet cut");
    assert!(
        !rules.contains("packets 0 "),
        "no lookup was tried: {rules}"
    );
}
