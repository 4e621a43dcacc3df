//! EgressServices.

mod access;
mod changes;
mod mending;
mod scale;
mod tenants;

use std::{io::ErrorKind, net::SocketAddr, time::Instant};

use outfall_tests::{
    Conversation, HTTP_PORT, Load, TARGET_PORT,
    cluster::{Cluster, Mode, Operator, Pod, resource, until},
    traffic::{RunningLoad, echo_datagram},
};
use serde_json::{Value, json};

const KIND: &str = "EgressService";
const GROUP: &str = "shared";
const ECHO: &str = "default/echo";

/// Makes a group, and waits for its proxies.
fn add_group(operator: &Operator, name: &str, replicas: usize) -> Vec<Pod> {
    operator.apply("ProxyGroup", name, json!({"replicas": replicas}));
    until("the group's proxies are ready", || {
        operator
            .proxies(name)
            .iter()
            .filter(|pod| pod.is_ready())
            .count()
            == replicas
    });
    operator.proxies(name)
}

/// The echo Service's spec, with `changes` over it.
fn spec(operator: &Operator, changes: Value) -> Value {
    let mut spec = operator.echo_spec(GROUP);
    spec.as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    spec
}

fn declare(operator: &Operator, name: &str, changes: Value) {
    operator.apply(KIND, name, spec(operator, changes));
}

/// Declares it and waits until it is ready. Returns where it is reached.
fn serve(operator: &Operator, name: &str, changes: Value) -> SocketAddr {
    declare(operator, name, changes);
    operator.await_ready(KIND, name);
    operator.front(name, TARGET_PORT)
}

/// From both nodes, each at its first try.
#[track_caller]
fn assert_carries(cluster: &Cluster, front: SocketAddr) {
    for client in [0, 1].map(|node| cluster.client(node)) {
        for seed in 0..8 {
            client.connect(front).echo(seed, 100).unwrap();
        }
    }
}

#[track_caller]
fn assert_nothing_lost(load: RunningLoad) {
    let stats = load.stop();
    println!("{stats:?}");
    assert!(
        stats.opened > 0 && stats.completed == stats.opened,
        "{stats:?}"
    );
}

fn is_refused(client: &Pod, to: SocketAddr) -> bool {
    client
        .try_connect(to)
        .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

fn listen_ports(operator: &Operator, name: &str) -> Vec<u16> {
    let resource = operator.get(KIND, name).unwrap();
    let ports = resource["status"]["ports"].as_array().unwrap().iter();
    ports
        .map(|port| port["listenPort"].as_u64().unwrap().try_into().unwrap())
        .collect()
}

fn status(proxy: &Pod) -> Value {
    proxy.http("GET", proxy.at(HTTP_PORT), "/status").json()
}

/// The Services that a proxy has in its maps.
fn programmed(proxy: &Pod) -> Vec<String> {
    let status = status(proxy);
    let services = status["services"].as_array().unwrap().iter();
    services
        .map(|service| service["name"].as_str().unwrap().to_owned())
        .collect()
}

fn cluster_services(cluster: &Cluster) -> Vec<Value> {
    cluster.list("services?labelSelector=app.kubernetes.io/component=egress-service")
}

fn team_service(cluster: &Cluster, name: &str) -> Option<Value> {
    let (namespace, name) = name.split_once('/').unwrap();
    cluster.api(&format!("/api/v1/namespaces/{namespace}/services/{name}"))
}

/// The record of the listen ports.
fn port_record(cluster: &Cluster) -> String {
    let map = cluster.get("configmaps/outfall-ports").unwrap_or_default();
    map["data"]["ports"].as_str().unwrap_or_default().to_owned()
}

#[test]
fn a_team_declares_a_service_and_reaches_it_by_name_once_it_is_ready() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let _server = cluster.target.echo(TARGET_PORT);
    let operator = Operator::install(&cluster);
    add_group(&operator, GROUP, 2);
    cluster.kubectl("--namespace=default create service clusterip theirs --tcp=80");
    let theirs = team_service(&cluster, "default/theirs").unwrap();
    declare(&operator, "default/theirs", json!({}));

    declare(&operator, ECHO, json!({}));
    let applied = Instant::now();
    cluster.kubectl(
        "--namespace=default wait egressservice/echo --for=condition=Ready --timeout=240s",
    );
    println!("Ready {:?} after kubectl apply", applied.elapsed());
    let front = operator.front(ECHO, TARGET_PORT);
    assert_carries(&cluster, front);
    echo_datagram(&cluster.client(0).udp(front), 1, 100).unwrap();
    let by_name =
        format!("--namespace=default exec -i client-n2 -- nc echo.default.svc {TARGET_PORT}");
    assert_eq!(cluster.feed("kubectl", &by_name, "hello").trim(), "hello");
    assert_eq!(operator.get(KIND, ECHO).unwrap()["status"]["proxies"], 2);

    operator.await_reason(KIND, "default/theirs", "NameTaken");
    cluster.kubectl("--namespace=default delete egressservices --all");
    until("its Services are gone", || {
        cluster_services(&cluster).is_empty() && team_service(&cluster, ECHO).is_none()
    });
    assert_eq!(team_service(&cluster, "default/theirs"), Some(theirs));
}
