//! Values that must fail the render, with a message that names the cause.

use serde_json::{Value, json};

use crate::helm::{entry, render, template};

#[track_caller]
pub fn refused(values: Value, words: &[&str]) {
    let output = template(&values);
    assert!(!output.status.success(), "rendered, despite {words:?}");
    for word in words {
        assert!(output.stderr.contains(word), "{word}: {}", output.stderr);
    }
}

/// Values with one entry, in which `key` is `value`.
fn entry_with(key: &str, value: Value) -> Value {
    let mut service = entry("db", 5432);
    service[key] = value;
    json!({"services": [service]})
}

#[test]
fn a_given_listen_port_cannot_be_another_entrys() {
    let mut values = json!({"services": [entry("db", 5432), entry("mail", 25)]});
    values["services"][1]["ports"][0]["listenPort"] = json!(13772);
    for _ in 0..2 {
        refused(
            values.clone(),
            &["\"db\"", "\"mail\"", "TCP/13772", "`listenPort`"],
        );
        values["services"].as_array_mut().unwrap().reverse();
    }
    (values["services"].as_array_mut().unwrap()).push(entry("db3949", 5432));
    refused(values, &["\"mail\"", "TCP/13772", "`listenPort`"]);
}

#[test]
fn a_listen_port_cannot_be_the_http_port() {
    let words = ["httpPort", "`listenPort`"];
    refused(
        entry_with("ports", json!([{"port": 1, "listenPort": 9002}])),
        &words,
    );
    let udp = |port| entry_with("ports", json!([{"listenPort": port, "protocol": "UDP"}]));
    refused(udp(9002), &words);
    refused(udp(9006), &["checksPort"]);
    refused(
        json!({"services": [entry("db", 5432)], "httpPort": 13772}),
        &words,
    );
}

#[test]
fn nothing_may_be_listed_twice() {
    let twice = json!({"services": [entry("db", 1), entry("db", 2)]});
    refused(twice, &["\"db\" is listed twice"]);
    let ports = |ports| entry_with("ports", ports);
    refused(ports(json!([{"port": 1}, {"port": 1}])), &["TCP/1 twice"]);
    refused(
        ports(json!([{"port": 1, "name": "health"}])),
        &["named \"health\""],
    );
}

#[test]
fn settings_that_would_blind_the_drain_are_refused() {
    for (key, value) in [
        ("sessionAffinity", json!("ClientIP")),
        ("publishNotReadyAddresses", json!(true)),
    ] {
        let options = json!({key: value});
        let for_all = json!({"services": [entry("db", 1)], "service": options});
        refused(for_all, &[key, "blind"]);
        refused(entry_with("service", options), &[key, "blind"]);
    }
    refused(
        entry_with("service", json!({"clusterIP": "None"})),
        &["headless"],
    );
    refused(
        entry_with("healthCheck", json!("http://other/")),
        &["healthCheck", "blind"],
    );
    refused(json!({"dnsPolicy": "None"}), &["clusterDomain"]);
}

#[test]
fn local_traffic_needs_a_surging_daemon_set() {
    let mut local = entry_with("service", json!({"internalTrafficPolicy": "Local"}));
    local["kind"] = json!("DaemonSet");
    let rendered = render(local.clone());
    assert_eq!(
        rendered.service("db")["spec"]["internalTrafficPolicy"],
        "Local"
    );
    for (key, value) in [
        ("kind", json!("Deployment")),
        ("rollingUpdate", json!({"maxSurge": 0, "maxUnavailable": 1})),
    ] {
        let mut values = local.clone();
        values[key] = value;
        refused(values, &["successor on the same node"]);
    }
}

#[test]
fn a_budget_or_a_roll_that_could_never_proceed_is_refused() {
    for budget in [json!({"maxUnavailable": 1}), json!({"minAvailable": "50%"})] {
        refused(
            json!({"kind": "DaemonSet", "podDisruptionBudget": budget}),
            &["DaemonSet", "whole number"],
        );
    }
    let both = json!({"minAvailable": 1, "maxUnavailable": 1});
    refused(json!({"podDisruptionBudget": both}), &["only one"]);
    refused(json!({"rollingUpdate": {"maxSurge": 0}}), &["both be 0"]);
    refused(
        json!({"kind": "DaemonSet", "rollingUpdate": {"maxUnavailable": 1}}),
        &["only one"],
    );
}

#[test]
fn a_config_too_large_for_a_config_map_is_refused() {
    let networks: Vec<_> = (0..23_000)
        .map(|n| format!("fd00:1111:2222:3333:4444:5555:6666:{n:04x}/128"))
        .collect();
    refused(
        entry_with("allowFrom", json!(networks)),
        &["1 MiB", "several releases"],
    );
}

#[test]
fn a_mistake_in_an_entry_is_named() {
    for (key, value) in [
        ("name", json!("Orders_DB")),
        ("target", json!("db.example.com:5432")),
        ("target", json!("127.0.0.1")),
        ("ports", json!([])),
        ("ports", json!([{"port": 65536}])),
        ("ports", json!([{"port": 1, "protocol": "SCTP"}])),
        ("allowFrom", json!(null)),
        ("allowFrom", json!(["everyone"])),
        ("allowfrom", json!([])),
        ("via", json!("")),
        ("closeIdleAfter", json!("0s")),
        ("maxConnections", json!(0)),
    ] {
        refused(entry_with(key, value), &[key]);
    }
    refused(entry_with("ports", json!([{}])), &["set `port`"]);
}

#[test]
fn a_mistake_in_a_setting_is_named() {
    refused(json!({"replica": 3}), &["replica"]);
    refused(json!({"kind": "StatefulSet"}), &["kind"]);
    refused(json!({"limits": {"flows": 15}}), &["flows"]);
    refused(json!({"drain": {"quiet": "1s"}}), &["quiet"]);
    for deadline in [json!(300), json!("300"), json!("0s"), json!("31d")] {
        refused(json!({"drain": {"deadline": deadline}}), &["deadline"]);
    }
}
