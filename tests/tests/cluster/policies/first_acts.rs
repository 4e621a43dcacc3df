//! Pods that connect as their first act, and what the plugin that protects them adds to a start.

use std::{
    fs,
    ops::Range,
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
    time::Duration,
};

use outfall_tests::{
    TARGET_PORT,
    cluster::{CNI_BIN_DIR, Cluster, Partner, until, until_some},
};
use serde_json::{Value, json};

use super::{changes, scene::*};

/// Where the agent puts its plugin, so that the runtime runs it only through [`STOPWATCH`].
const PLUGIN_DIR: &str = "/var/lib/cni/agent";
const STOPWATCH: &str = r#"#!/bin/bash
start=${EPOCHREALTIME/./}
/var/lib/cni/agent/outfall
status=$?
echo "$CNI_COMMAND $((${EPOCHREALTIME/./} - start))" >>/var/log/plugin-micros
exit $status
"#;

/// A Pod that makes one attempt at `api.partner`, and ends with its outcome. The kinds take turns.
pub fn pod(number: usize, node: usize) -> Value {
    let [address, _] = Partner::host("api.partner");
    let tcp = format!("echo hello | nc -w 30 {address} {TARGET_PORT} | grep -q hello");
    let udp = format!(
        "echo hello | socat -t30 - UDP:{address}:{TARGET_PORT},readbytes=6 | grep -q hello"
    );
    let https = "curl -sS4 -m 30 https://api.partner.example".to_owned();
    let kinds = [
        (&tcp, false),
        (&udp, false),
        (&tcp, true),
        (&udp, true),
        (&https, false),
    ];
    let (act, is_in_hook) = kinds[number % kinds.len()];
    let mut pod = with_tools(sleeper(&format!("first-{number}"), "billing", node));
    pod["spec"]["restartPolicy"] = json!("Never");
    let container = &mut pod["spec"]["containers"][0];
    container["terminationMessagePolicy"] = json!("FallbackToLogsOnError");
    container["command"] = if is_in_hook {
        let hook = format!("{act}; echo $? >/tmp/status");
        container["lifecycle"] = json!({"postStart": {"exec": {"command": ["sh", "-c", hook]}}});
        json!([
            "sh",
            "-c",
            "until [ -s /tmp/status ]; do sleep 0.5; done; sleep 1; exit $(cat /tmp/status)"
        ])
    } else {
        json!(["sh", "-c", act])
    };
    pod
}

/// Waits for the end of such a Pod, and deletes it. An error is its container's state.
#[track_caller]
pub fn outcome(scene: &Scene, number: usize) -> Result<(), String> {
    let path = format!("{PODS}/first-{number}");
    let status = until_some(&format!("{path} ends"), || {
        let status = scene.cluster.api(&path)?["status"].take();
        matches!(status["phase"].as_str()?, "Succeeded" | "Failed").then_some(status)
    });
    scene.cluster.write("DELETE", &path, &json!({}));
    let state = &status["containerStatuses"][0]["state"];
    let has_succeeded = status["phase"] == "Succeeded";
    has_succeeded
        .then_some(())
        .ok_or(format!("{path}: {state}"))
}

/// Starts them all at once, on the first two nodes.
#[track_caller]
pub fn succeed(scene: &Scene, numbers: Range<usize>) {
    for number in numbers.clone() {
        scene.cluster.write("POST", PODS, &pod(number, number % 2));
    }
    let failures = Vec::from_iter(numbers.filter_map(|number| outcome(scene, number).err()));
    assert_eq!(failures, [""; 0]);
}

/// What each node's runtime takes for the plugin.
fn plugins(cluster: &Cluster) -> [PathBuf; 2] {
    [0, 1].map(|node| cluster.node(node).file(CNI_BIN_DIR).join("outfall"))
}

/// Prints the time of each `ADD` since the last call.
fn report_delay(cluster: &Cluster, of: &str) {
    let mut micros = Vec::new();
    for log in [0, 1].map(|node| cluster.node(node).file("/var/log/plugin-micros")) {
        let lines = fs::read_to_string(&log).unwrap();
        let times = lines.lines().filter_map(|line| line.strip_prefix("ADD "));
        micros.extend(times.map(|time| time.parse::<u64>().unwrap()));
        fs::remove_file(log).unwrap();
    }
    changes::report(
        &format!("the plugin's delay of {of}"),
        micros.into_iter().map(Duration::from_micros).collect(),
    );
}

#[test]
#[ignore = "a long run"]
fn full_none_of_200_pods_leaks_or_fails_at_its_first_act_and_without_the_plugin_some_leak() {
    let cluster = Cluster::laid_out(layout());
    for plugin in plugins(&cluster) {
        fs::write(&plugin, STOPWATCH).unwrap();
        fs::set_permissions(plugin, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let mut values = values();
    values["agent"]["cni"]["binDir"] = json!(PLUGIN_DIR);
    let scene = Scene::with_values(&cluster, &values);
    scene.set_policy(partner_networks());
    let sleepers = scene.start([0, 1].map(|node| sleeper(&format!("on-{node}"), "billing", node)));
    sleepers.iter().for_each(|pod| scene.await_captured(pod));

    (0..20).for_each(|number| succeed(&scene, number..number + 1));
    report_delay(&cluster, "Pods that start one by one");
    (1..10).for_each(|batch| succeed(&scene, 20 * batch..20 * (batch + 1)));
    report_delay(&cluster, "Pods that start 20 at once");
    scene.assert_no_leak("api.partner");

    // With no ports to map, this plugin does nothing.
    for plugin in plugins(&cluster) {
        fs::remove_file(&plugin).unwrap();
        symlink("portmap", plugin).unwrap();
    }
    for number in 200..210 {
        cluster.write("POST", PODS, &pod(number, 0));
    }
    until("the partner sees a leak", || {
        let sources = scene.partner.sources_at("api.partner");
        sources.contains(&cluster.node(0).address())
    });
}
