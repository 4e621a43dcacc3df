//! The Pod's deletion: the hook, the cap on the deadline, and the Event.

use std::time::Duration;

use outfall_tests::{
    TARGET_PORT, cluster::PROXY_SELECTOR, eventually, eventually_some, throughout,
};

use super::*;

fn is_draining(proxy: &Pod) -> bool {
    status(proxy)["drain"]["draining"] == true
}

fn remaining(proxy: &Pod) -> Option<f64> {
    status(proxy)["drain"]["progress"]["remainingSeconds"].as_f64()
}

#[test]
fn a_short_grace_period_ends_the_drain_in_time_for_resets_a_report_and_an_event() {
    let cluster = Cluster::shared();
    let listener = cluster.target.listen(TARGET_PORT);
    let proxy = install_one(&cluster, |values| values["preStop"] = json!("httpGet"));
    let client = cluster.client(0).connect(cluster.front());
    let (target, _) = listener.accept();

    delete(&cluster, &proxy, 8);

    assert_reset(&client);
    assert_reset(&target);
    assert_eq!(cluster.await_exit(&proxy, "proxy").outcome(), "deadline");
    assert_one_event(&cluster, &proxy, "Warning DrainDeadline");
    let log = cluster.log(&proxy, "proxy");
    assert!(log.contains("trigger=Hook"), "{log}");
    assert!(
        log.lines().last().unwrap().contains("drain report"),
        "{log}"
    );
}

#[test]
#[ignore = "a full run"]
fn full_a_second_deletion_brings_the_deadline_forward() {
    let cluster = Cluster::shared();
    let _server = cluster.target.echo(TARGET_PORT);
    let proxy = install_one(&cluster, |_| {});
    let client = cluster.client(0).connect(cluster.front());

    delete(&cluster, &proxy, 80);
    let first = eventually_some("the drain begins", || remaining(&proxy));
    assert!(first > 40.0, "{first}");
    eventually("a successor answers", || {
        let waits = status(&proxy)["drain"]["progress"]["waiting"].to_string();
        !waits.contains("routed") && !waits.contains("unknown")
    });
    assert_eq!(code(&proxy, "/servingz"), 200, "its deletion withdraws it");
    let progress = &status(&proxy)["drain"]["progress"];
    let parts = ["elapsedSeconds", "remainingSeconds"].map(|key| progress[key].as_f64().unwrap());
    assert!(parts[0] + parts[1] <= 77.5, "{progress}");
    delete(&cluster, &proxy, 20);

    assert_reset(&client);
    let exit = cluster.await_exit(&proxy, "proxy");
    assert_eq!(exit.outcome(), "deadline");
    assert!(exit.report()["durationSeconds"].as_f64().unwrap() < 40.0);
    assert_one_event(&cluster, &proxy, "Warning DrainDeadline");
}

#[test]
#[ignore = "a full run"]
fn full_a_hook_that_outruns_the_watch_drains_and_a_dry_run_does_not() {
    let cluster = Cluster::shared();
    let _server = cluster.target.echo(TARGET_PORT);
    install_one(&cluster, |_| {});
    // kubelet's hook only sleeps, so that the scenario can play the real one.
    let hook = json!({"exec": null, "sleep": {"seconds": 80}});
    let container = json!({"name": "proxy", "lifecycle": {"preStop": hook}});
    let patch = json!({"spec": {"template": {"spec": {"containers": [container]}}}});
    cluster.kubectl(&format!("patch deployment {RELEASE} --patch={patch}"));
    cluster.await_rollout();
    eventually_eq("one proxy is left", 1, || {
        cluster.pods(PROXY_SELECTOR).len()
    });
    let proxy = cluster.proxies().remove(0);
    let held = cluster.client(0).connect(cluster.front());
    let ask = |path| cluster.client(0).call("GET", proxy.at(HTTP_PORT), path);
    let stays_serving = |what| throughout(Duration::from_secs(3), what, || !is_draining(&proxy));

    let workload = ask("/preshutdown").unwrap();
    stays_serving("a workload's call only observes");
    drop(workload);
    stall_watches(&proxy);
    delete(&cluster, &proxy, 90);
    let _dry_run = ask("/preshutdown?observe").unwrap();
    stays_serving("a dry run only observes");
    assert!(!cluster.log(&proxy, "proxy").contains("the Pod is deleted"));

    let hook = ask("/preshutdown").unwrap();
    eventually("the hook begins a drain", || is_draining(&proxy));
    assert_eq!(call(&proxy, "DELETE", "/drain").status, 200);
    assert_eq!(hook.response().json()["outcome"], "cancelled");
    let _dry_run = ask("/preshutdown?observe").unwrap();
    stays_serving("a dry run of a Pod that is known to be deleted only observes");

    drop(held);
    let report = ask("/preshutdown").unwrap().response().json();
    assert_eq!(
        (&report["outcome"], &report["dryRun"]),
        (&json!("safe"), &json!(false))
    );
}

/// Silences the connections that a proxy has to the API server, and lets new ones through.
fn stall_watches(proxy: &Pod) {
    let sockets = proxy.exec("ss -Htn state established dport = :443");
    let ports: Vec<_> = (sockets.lines())
        .filter_map(|line| line.split_whitespace().nth(2)?.rsplit(':').next())
        .collect();
    // A connection to somewhere else may get one of these ports too.
    let rule = format!("tcp sport 443 tcp dport {{ {} }} drop", ports.join(", "));
    proxy.nft(&format!(
        "table inet stall {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"
    ));
}

#[test]
#[ignore = "a full run"]
fn full_a_drain_with_no_deletion_withdraws_the_pod_only_for_a_successor() {
    let cluster = Cluster::shared();
    let _server = cluster.target.echo(TARGET_PORT);
    let proxy = install_one(&cluster, |_| {});
    let _held = cluster.client(0).connect(cluster.front());

    call(&proxy, "POST", "/drain");
    let serves = || code(&proxy, "/servingz") == 200;
    throughout(Duration::from_secs(3), "the last replica serves", serves);
    cluster.kubectl(&format!("scale deployment {RELEASE} --replicas=2"));
    eventually("it makes way", || code(&proxy, "/servingz/handover") == 503);
    call(&proxy, "DELETE", "/drain");

    assert!(serves());
    eventually("there is an Event", || !events(&cluster, &proxy).is_empty());
    assert_one_event(&cluster, &proxy, "Normal DrainCancelled");
}
