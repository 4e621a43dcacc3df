//! `hostNetwork: true`.

use serde_json::{Value, json};

use crate::{
    helm::{entry, render},
    refusals::refused,
};

fn on_the_host(mut values: Value) -> Value {
    values["hostNetwork"] = json!(true);
    let services = values.get_mut("services").and_then(Value::as_array_mut);
    for service in services.into_iter().flatten() {
        service["allowFrom"] = json!(["10.0.0.0/8"]);
    }
    values
}

#[test]
fn the_proxies_alone_move_to_the_host_and_keep_cluster_dns_and_their_hook() {
    let rendered = render(on_the_host(json!({"preStop": "httpGet"})));
    let (pod, proxy) = (&rendered.pod()["spec"], rendered.proxy());
    assert_eq!(pod["hostNetwork"], true);
    assert_eq!(pod["dnsPolicy"], "ClusterFirstWithHostNet");
    let flag = json!({"name": "OUTFALL_HOST_NETWORK", "value": "true"});
    assert!(proxy["env"].as_array().unwrap().contains(&flag));
    assert_eq!(
        proxy["lifecycle"]["preStop"]["httpGet"]["host"],
        "127.0.0.1"
    );
    let witness = &rendered.named("DaemonSet", "outfall-witness")["spec"]["template"]["spec"];
    assert_eq!(witness.get("hostNetwork"), None);
}

#[test]
fn a_service_must_say_whom_it_admits() {
    let values = json!({"hostNetwork": true, "services": [entry("db", 1)]});
    refused(values, &["\"db\"", "set allowFrom"]);
}

#[test]
fn a_derived_listen_port_steps_aside_for_the_nodes_own() {
    let values = json!({"services": [entry("db5618", 5432)]});
    let port = |values| render(values).config()["services"][0]["ports"][0]["listenPort"].clone();
    assert_eq!(port(values.clone()), 10250);
    assert_ne!(port(on_the_host(values)), 10250);
}

#[test]
fn a_roll_never_surges() {
    for (given, expected) in [(json!(0), json!(1)), (json!("10%"), json!("10%"))] {
        let values = json!({"rollingUpdate": {"maxUnavailable": given}});
        let rendered = render(on_the_host(values));
        let update = &rendered.named("DaemonSet", "outfall")["spec"]["updateStrategy"];
        let expected = json!({"maxSurge": 0, "maxUnavailable": expected});
        assert_eq!(update["rollingUpdate"], expected);
    }
}

#[test]
fn only_such_a_release_has_an_uninstall_hook_and_no_service_selects_it() {
    assert_eq!(render(json!({})).all("Job").count(), 0);
    let rendered = render(on_the_host(json!({"services": [entry("db", 1)]})));
    let job = rendered.only("Job");
    assert_eq!(job["metadata"]["annotations"]["helm.sh/hook"], "pre-delete");
    let key = "app.kubernetes.io/component";
    let selected = &rendered.service("db")["spec"]["selector"][key];
    assert_ne!(
        &job["spec"]["template"]["metadata"]["labels"][key],
        selected
    );
}

#[test]
fn what_cannot_work_on_the_host_is_refused_there_and_only_there() {
    let listening = |port| {
        let mut service = entry("db", 5432);
        service["ports"][0]["listenPort"] = json!(port);
        json!({"services": [service]})
    };
    let local = json!({"kind": "DaemonSet", "services": [entry("db", 1)], "service": {"internalTrafficPolicy": "Local"}});
    for (values, word) in [
        (json!({"kind": "Deployment"}), "kind: DaemonSet"),
        (json!({"rollingUpdate": {"maxSurge": 1}}), "cannot surge"),
        (json!({"preStop": "none"}), "for good"),
        (json!({"rbac": {"nodes": false}}), "rbac.nodes"),
        (json!({"httpPort": 10256}), "httpPort"),
        (listening(10250), "kubelet"),
        (json!({"checksPort": 6443}), "checksPort"),
        (listening(65535), "no routing rule"),
        (
            json!({"services": Vec::from_iter((0..140).map(|n| entry(&format!("s{n}"), 1)))}),
            "allows 128",
        ),
        (listening(22), "SSH"),
        (listening(30000), "a node port"),
        (local, "no hostNetwork"),
    ] {
        render(values.clone());
        refused(on_the_host(values), &[word]);
    }
}

#[test]
fn a_source_address_reaches_the_config_and_must_be_an_address() {
    let with = |address| {
        let mut service = entry("db", 5432);
        service["sourceAddress"] = address;
        on_the_host(json!({"services": [service]}))
    };
    for address in [json!("192.0.2.5"), json!(["192.0.2.5", "2001:db8::5"])] {
        let config = render(with(address)).config();
        let understood = config["services"][0]["sourceAddress"].to_string();
        assert!(understood.contains("192.0.2.5"), "{config}");
    }
    refused(with(json!("eth0")), &["sourceAddress"]);
    refused(with(json!(["eth0"])), &["sourceAddress"]);
}
