//! The config, as it comes through the API and through the mounted file.

use std::{
    fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use nix::{sys::signal::kill, unistd::Pid};
use outfall_tests::{Signal, cluster::until, eventually, throughout};

use super::*;

#[test]
#[ignore = "a full run"]
fn full_edits_come_through_the_api_and_a_bad_or_deleted_config_map_changes_nothing() {
    let cluster = Cluster::shared();
    let proxy = install_one(&cluster, |_| {});

    set_service(&cluster, "second");
    let edited = Instant::now();
    await_service(&proxy, "second");
    println!("in force {:?} after kubectl returned", edited.elapsed());

    set_config(&cluster, "version: v1\nservics: []\n");
    eventually("the error names the ConfigMap, not the file", || {
        let error = status(&proxy)["config"]["error"].to_string();
        error.contains("ConfigMap outfall") && error.contains("servics")
    });
    let metrics = call(&proxy, "GET", "/metrics").body;
    assert!(metrics.contains("\noutfall_config_stale 1"), "{metrics}");

    cluster.kubectl(&format!("delete configmap {RELEASE}"));
    eventually("the deletion is logged", || {
        cluster
            .log(&proxy, "proxy")
            .contains("keeping the last config")
    });
    assert_eq!(services(&proxy), ["second"]);

    set_service(&cluster, "third");
    await_service(&proxy, "third");
    assert_eq!(status(&proxy)["config"]["error"], Value::Null);
    let memory = fs::read_to_string(format!("/proc/{}/status", proxy.process("outfall"))).unwrap();
    (memory
        .lines()
        .filter(|line| line.contains("RSS") || line.starts_with("Rss")))
    .for_each(|line| println!("{line}"));
}

#[test]
#[ignore = "a full run"]
fn full_a_stale_file_does_not_undo_an_edit_and_a_newer_one_stands_in_for_the_api() {
    let cluster = Cluster::shared();
    let proxy = install_one(&cluster, |_| {});
    let id = proxy.process("outfall");
    let file = PathBuf::from(format!("/proc/{id}/root/etc/outfall/config.yaml"));

    // While it is stopped the file gets one edit and the API two. It notices the file last.
    kill(Pid::from_raw(id), Signal::SIGSTOP).unwrap();
    set_service(&cluster, "second");
    refresh_files(&cluster, &proxy);
    eventually("kubelet writes the file", || {
        fs::read_to_string(&file).is_ok_and(|text| text.contains("second"))
    });
    set_service(&cluster, "third");
    kill(Pid::from_raw(id), Signal::SIGCONT).unwrap();

    await_service(&proxy, "third");
    throughout(Duration::from_secs(4), "the newer edit stays", || {
        services(&proxy) == ["third"]
    });

    proxy.nft("table inet cut { chain output { type filter hook output priority 0; tcp dport 443 drop; }; chain input { type filter hook input priority 0; tcp sport 443 drop; }; }");
    set_service(&cluster, "fourth");
    refresh_files(&cluster, &proxy);
    await_service(&proxy, "fourth");
}

#[test]
#[ignore = "a full run"]
fn full_a_restarted_container_begins_with_the_config_map_and_not_with_a_stale_file() {
    let cluster = Cluster::shared();
    install_one(&cluster, |_| {});
    // A copy stands in for a file that kubelet has yet to refresh.
    let mut copy = cluster.get(&format!("configmaps/{RELEASE}")).unwrap();
    copy["metadata"] = json!({"name": "stale"});
    cluster.apply(&copy.to_string());
    let volume = json!({"name": "outfall-config", "configMap": {"name": "stale"}});
    let patch = json!({"spec": {"template": {"spec": {"volumes": [volume]}}}});
    cluster.kubectl(&format!("patch deployment {RELEASE} --patch={patch}"));
    cluster.await_rollout();
    let proxy = cluster.proxies().remove(0);
    set_service(&cluster, "second");
    await_service(&proxy, "second");
    let has_applied = |edits: u32| {
        let line = format!("outfall_config_reloads_total{{result=\"ok\"}} {edits}\n");
        call(&proxy, "GET", "/metrics").body.contains(&line)
    };
    eventually("the edit is counted", || has_applied(1));

    // With no hook and no new image, SIGTERM finds out by itself that the Pod stays.
    cluster.signal(&proxy, "proxy", Signal::SIGTERM);
    assert_eq!(cluster.await_exit(&proxy, "proxy").outcome(), "handover");
    until("it is back", || proxy.reaches(proxy.at(HTTP_PORT)));

    throughout(Duration::from_secs(2), "it began with the edit", || {
        services(&proxy) == ["second"] && has_applied(0)
    });
}
