//! What a gateway does with the Kubernetes API, and without it.

mod config_map;
mod deletion;
mod eviction;
mod lingering;
mod nodes;
mod outages;

use std::{
    io::{ErrorKind, Read},
    net::{Ipv4Addr, TcpStream},
};

use outfall_tests::{
    HTTP_PORT,
    cluster::{Cluster, Pod, RELEASE},
    eventually_eq,
    http::Response,
};
use serde_json::{Value, json};

/// Installs one proxy with a short quiet period, so that every flow goes through it.
fn install_one(cluster: &Cluster, adjust: impl FnOnce(&mut Value)) -> Pod {
    let mut values = cluster.values();
    values["kind"] = json!("Deployment");
    values["replicas"] = json!(1);
    values["drain"] = json!({"deadline": "90s", "quietPeriod": "2s"});
    adjust(&mut values);
    cluster.install(&values);
    cluster.proxies().remove(0)
}

/// Calls a proxy from inside its Pod.
fn call(proxy: &Pod, method: &str, path: &str) -> Response {
    proxy.http(method, (Ipv4Addr::LOCALHOST, HTTP_PORT).into(), path)
}

fn code(proxy: &Pod, path: &str) -> u16 {
    call(proxy, "GET", path).status
}

fn status(proxy: &Pod) -> Value {
    call(proxy, "GET", "/status").json()
}

fn delete(cluster: &Cluster, proxy: &Pod, grace_seconds: u32) {
    let name = &proxy.name;
    cluster.kubectl(&format!(
        "delete pod {name} --grace-period={grace_seconds} --wait=false"
    ));
}

/// The Events that a proxy has left on its Pod, as "TYPE REASON: MESSAGE".
fn events(cluster: &Cluster, proxy: &Pod) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let uid = text(&proxy.object["metadata"]["uid"]);
    let path = format!("events?fieldSelector=source=outfall,involvedObject.uid={uid}");
    let line = |event: &Value| {
        let [kind, reason, message] = ["type", "reason", "message"].map(|key| text(&event[key]));
        format!("{kind} {reason}: {message}")
    };
    cluster.list(&path).iter().map(line).collect()
}

#[track_caller]
fn assert_one_event(cluster: &Cluster, proxy: &Pod, start: &str) {
    let events = events(cluster, proxy);
    assert!(
        events.len() == 1 && events[0].starts_with(start),
        "{events:?}"
    );
    println!("{}", events[0]);
}

#[track_caller]
fn assert_reset(mut stream: &TcpStream) {
    let read = stream.read(&mut [0]).map_err(|error| error.kind());
    assert_eq!(read, Err(ErrorKind::ConnectionReset));
}

fn set_config(cluster: &Cluster, text: &str) {
    cluster.apply(
        &json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": RELEASE},
            "data": {"config.yaml": text},
        })
        .to_string(),
    );
}

/// Replaces the config by one whose only Service is `name`.
fn set_service(cluster: &Cluster, name: &str) {
    let ports = json!([{"listenPort": 10_001, "targetPort": 1}]);
    let service = json!({"name": name, "target": cluster.target.address(), "ports": ports});
    set_config(
        cluster,
        &json!({"version": "v1", "services": [service]}).to_string(),
    );
}

fn services(proxy: &Pod) -> Vec<Value> {
    let status = status(proxy);
    let services = status["services"].as_array().unwrap().iter();
    services.map(|service| service["name"].clone()).collect()
}

#[track_caller]
fn await_service(proxy: &Pod, name: &str) {
    eventually_eq("the edit applies", vec![json!(name)], || services(proxy));
}

/// kubelet refreshes a Pod's files whenever the Pod changes.
fn refresh_files(cluster: &Cluster, proxy: &Pod) {
    let (name, mark) = (&proxy.name, fastrand::u64(..));
    cluster.kubectl(&format!("annotate pod {name} --overwrite refresh={mark}"));
}
