//! Groups of type `ingress`, as a client outside the Pod network meets them.

mod ports;
mod rolls;

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use outfall_tests::{
    Conversation, HTTP_PORT, Netns, Server, TARGET_PORT,
    cluster::{BOX_IMAGE, Cluster, Mode, Operator, until, until_some},
    proxy::Metrics,
    traffic::echo_datagram,
};
use serde_json::{Value, json};

const KIND: &str = "IngressService";
const WEB: &str = "egress/web";
/// The address that the scenarios give a balancer.
const BALANCER: &str = "203.0.113.80";

/// The Service `web`, before a Pod that echoes. The group `door` exposes it.
fn expose<'a>(cluster: &'a Cluster, mut group: Value) -> (Operator<'a>, Server) {
    let operator = Operator::install(cluster);
    (group["type"], group["proxyClass"]) = ("ingress".into(), "door".into());
    group["allowedNamespaces"] = json!(["egress"]);
    operator.apply("ProxyClass", "door", json!({}));
    operator.apply("ProxyGroup", "door", group);
    cluster.kubectl(&format!("run web --image={BOX_IMAGE}"));
    make_service(cluster);
    let server = cluster.pod("web").echo(TARGET_PORT);
    operator.await_ready("ProxyGroup", "door");
    operator.apply(KIND, WEB, both_ports());
    (operator, server)
}

fn both_ports() -> Value {
    let ports = ["TCP", "UDP"].map(|protocol| json!({"protocol": protocol, "port": 80}));
    json!({"proxyGroup": "door", "service": "web", "ports": ports})
}

fn make_service(cluster: &Cluster) {
    let port = |protocol: &str| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": 80, "targetPort": TARGET_PORT});
    let spec = json!({"selector": {"run": "web"}, "ports": [port("TCP"), port("UDP")]});
    let service =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec});
    cluster.apply(&service.to_string());
}

/// Does what a cloud would: gives the Service an address, and sends that to the first node.
fn provide_balancer(cluster: &Cluster) {
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": BALANCER}]}}});
    cluster.kubectl(&format!(
        "patch service group-door-external --subresource=status --patch={status}"
    ));
    cluster.switch().ip(&format!(
        "route add {BALANCER} via {}",
        cluster.node(0).address()
    ));
}

/// The address of each port, once it is ready.
fn external_addresses(operator: &Operator, name: &str) -> Vec<SocketAddr> {
    operator.await_ready(KIND, name);
    let resource = operator.get(KIND, name).unwrap();
    let entrances = resource["status"]["entrances"].as_array().unwrap().iter();
    entrances
        .map(|port| port["address"].as_str().unwrap().parse().unwrap())
        .collect()
}

fn carries(client: &Netns, to: SocketAddr) -> bool {
    let socket = client.run(|| std::net::TcpStream::connect_timeout(&to, Duration::from_secs(1)));
    socket.and_then(|stream| stream.echo(1, 1000)).is_ok()
}

#[test]
fn a_service_is_reached_from_outside_at_the_groups_node_port() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let (operator, _server) = expose(
        &cluster,
        json!({"replicas": 1, "service": {"type": "NodePort"}}),
    );
    let (client, addresses) = (&cluster.target, external_addresses(&operator, WEB));
    client.connect(addresses[0]).echo(1, 100_000).unwrap();
    echo_datagram(&client.udp(addresses[1]), 1, 100).unwrap();
    let proxy = &operator.proxies("door")[0];
    let metrics = Metrics(proxy.http("GET", proxy.at(HTTP_PORT), "/metrics").body);
    assert_eq!(
        metrics.count("outfall_connections_total", &[("service", "egress:web")]),
        2
    );

    operator.apply(KIND, "egress/rival", both_ports());
    operator.await_reason(KIND, "egress/rival", "PortTaken");

    // With no operator, another Service gets the ClusterIP. It has the same Pod, so it would answer.
    operator.stop();
    let spec = cluster.get("services/web").unwrap()["spec"].take();
    let mut next = json!({"apiVersion": "v1", "kind": "Service", "spec": spec});
    next["metadata"] = json!({"name": "unpublished"});
    cluster.kubectl("delete service web");
    cluster.apply(&next.to_string());
    let reused = SocketAddr::new(spec["clusterIP"].as_str().unwrap().parse().unwrap(), 80);
    until("the address is routed again", || carries(proxy, reused));
    until("the proxy refuses it", || !carries(client, addresses[0]));
    make_service(&cluster);
    operator.start();
    until("the new Service is published", || {
        carries(client, addresses[0])
    });

    cluster.kubectl("delete ingressservices --all");
    until("the port is closed", || !carries(client, addresses[0]));
}

#[test]
#[ignore = "a long run"]
fn full_what_is_deleted_comes_back_at_the_same_node_ports() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let (operator, _server) = expose(&cluster, json!({"service": {"type": "NodePort"}}));
    let addresses = external_addresses(&operator, WEB);
    cluster.kubectl("delete service web");
    operator.await_reason(KIND, WEB, "ServiceNotFound");
    make_service(&cluster);
    assert_eq!(external_addresses(&operator, WEB), addresses);
    assert!(carries(&cluster.target, addresses[0]));

    let service = || cluster.get("services/group-door-external");
    let old = service().unwrap();
    cluster.kubectl("delete service group-door-external");
    let new = until_some("it is back", service);
    assert_eq!(new["spec"]["ports"], old["spec"]["ports"]);
    until("it carries traffic", || {
        carries(&cluster.target, addresses[0])
    });
    assert_eq!(external_addresses(&operator, WEB), addresses);

    operator.assert_at_rest(Duration::from_secs(10));
}

#[test]
#[ignore = "a long run"]
fn full_allow_from_goes_by_the_clients_own_address() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let local = json!({"perNode": true, "service": {"externalTrafficPolicy": "Local", "protocols": ["TCP", "UDP"]}});
    let (operator, _server) = expose(&cluster, local);
    operator.await_reason(KIND, WEB, "AwaitingAddress");
    provide_balancer(&cluster);
    let ports = json!([{"port": 443, "targetPort": 80}]);
    operator.apply(KIND, WEB, json!({"proxyGroup": "door", "service": "web", "ports": ports, "allowFrom": ["192.0.2.0/24"]}));
    let door = external_addresses(&operator, WEB)[0];
    assert_eq!(door.to_string(), format!("{BALANCER}:443"));
    assert!(carries(
        &cluster.outside(Ipv4Addr::new(192, 0, 2, 10)),
        door
    ));
    let refusal = cluster.target.try_connect(door).unwrap_err();
    assert_eq!(refusal.kind(), std::io::ErrorKind::ConnectionRefused);
}
