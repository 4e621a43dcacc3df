//! The group, its Services and its clients, and ways to tell where the addresses are.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use outfall_tests::{
    Conversation, HTTP_PORT, Load, Server, TARGET_PORT,
    cluster::{BOX_IMAGE, Cluster, Exit, Operator, Pod, Roles, until, until_some},
    traffic::RunningLoad,
};
use serde_json::{Value, json};

use crate::operator::postgres;

pub const NODES: usize = 3;
/// The name of the group, and of its class.
pub const GROUP: &str = "main";
pub const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 88, 0, 50));
/// A second address, which the namespace `default` may name as its source.
pub const GRANTED: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 88, 0, 51));
const SERVICES: [&str; 2] = ["default/echo", "default/database"];
const LOOPBACK: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), HTTP_PORT);
/// The target's port that only [`Scene::await_source`] dials.
const PROBE_PORT: u16 = TARGET_PORT + 1;
const ECHO_PORTS: [u16; 2] = [TARGET_PORT, PROBE_PORT];

pub struct Scene<'a> {
    pub cluster: &'a Cluster,
    pub operator: Operator<'a>,
    /// A DaemonSet's Pods, so that they outlast a drain. In the order of nodes.
    pub clients: Vec<Pod>,
    pub echo: SocketAddr,
    pub database: SocketAddr,
    probed: Server,
}

impl<'a> Scene<'a> {
    /// The group has no addresses yet.
    pub fn new(cluster: &'a Cluster) -> Self {
        let operator = Operator::install(cluster);
        let grant = json!({"namespaces": ["default"], "sourceAddresses": [GRANTED]});
        let group =
            json!({"perNode": true, "hostNetwork": true, "proxyClass": GROUP, "grants": [grant]});
        operator.apply("ProxyClass", GROUP, json!({"flows": 16_384}));
        operator.apply("ProxyGroup", GROUP, group);
        operator.apply("EgressService", SERVICES[0], spec(cluster, &ECHO_PORTS));
        operator.apply(
            "EgressService",
            SERVICES[1],
            spec(cluster, &[postgres::PORT]),
        );
        let labels = json!({"app": "client"});
        let pod = json!({"containers": [{"name": "box", "image": BOX_IMAGE}]});
        let set = json!({
            "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "client"},
            "spec": {
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        });
        cluster.apply(&set.to_string());
        operator.await_ready("ProxyGroup", GROUP);
        for name in SERVICES {
            operator.await_ready("EgressService", name);
        }
        Self {
            clients: until_some("each node has a client", || {
                Some(cluster.pods("app=client")).filter(|pods| pods.len() == NODES)
            }),
            echo: operator.front(SERVICES[0], TARGET_PORT),
            database: operator.front(SERVICES[1], postgres::PORT),
            probed: cluster.target.echo(PROBE_PORT),
            cluster,
            operator,
        }
    }

    pub fn echo_spec(&self) -> Value {
        spec(self.cluster, &ECHO_PORTS)
    }

    pub fn nodes(&self) -> Vec<IpAddr> {
        (0..NODES)
            .map(|node| self.cluster.node(node).address())
            .collect()
    }

    pub fn status(&self) -> Value {
        self.operator.get("ProxyGroup", GROUP).unwrap()["status"].take()
    }

    pub fn key(&self) -> Value {
        self.cluster.get("secrets/group-main-key").unwrap()
    }

    pub fn proxy(&self, node: usize) -> Pod {
        let (mut pods, node) = (
            self.operator.proxies(GROUP).into_iter(),
            self.cluster.node(node),
        );
        pods.find(|pod| pod.node == node.name()).expect("a proxy")
    }

    /// The ids of the proxies' containers, which a restart changes.
    pub fn containers(&self) -> BTreeSet<String> {
        let id =
            |pod: &Pod| pod.object["status"]["containerStatuses"][0]["containerID"].to_string();
        self.operator.proxies(GROUP).iter().map(id).collect()
    }

    pub fn exits(&self) -> Vec<Exit> {
        let exits = self.cluster.exits().into_iter();
        exits.filter(|exit| exit.container == "proxy").collect()
    }

    /// Those of the group's Services.
    fn slices(&self) -> Vec<Value> {
        let namespace = self.cluster.namespace();
        let path = format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices");
        let mut slices = self.cluster.api(&path).unwrap()["items"]
            .as_array()
            .unwrap()
            .clone();
        slices.retain(|slice| {
            slice["metadata"]["name"]
                .as_str()
                .unwrap()
                .starts_with("egress-")
        });
        slices
    }

    pub fn endpoint_versions(&self) -> Vec<Value> {
        let version = |slice: &Value| slice["metadata"]["resourceVersion"].clone();
        self.slices().iter().map(version).collect()
    }

    /// Waits until the group has just these, and its Services lead to nothing else.
    pub fn set_addresses(&self, addresses: &[IpAddr]) {
        println!("the group gets the addresses {addresses:?}");
        let patch = json!({"spec": {"addresses": addresses}});
        (self.cluster).kubectl(&format!(
            "patch proxygroup/{GROUP} --type=merge --patch={patch}"
        ));
        let ends = if addresses.is_empty() {
            self.nodes()
        } else {
            addresses.to_vec()
        };
        let leads_there = |slice: &Value| {
            let endpoints = slice["endpoints"].as_array().into_iter().flatten();
            let listed = endpoints
                .map(|endpoint| endpoint["addresses"][0].as_str().unwrap().parse().unwrap());
            BTreeSet::<IpAddr>::from_iter(listed) == BTreeSet::from_iter(ends.clone())
        };
        until("each Service has one slice, which leads there", || {
            let slices = self.slices();
            slices.len() == SERVICES.len() && slices.iter().all(leads_there)
        });
        until("the status has them", || {
            self.status()["sourceAddresses"] == json!(ends)
        });
        self.operator.await_ready("ProxyGroup", GROUP);
        for name in SERVICES {
            self.operator.await_ready("EgressService", name);
        }
    }

    /// Waits until the target sees each node's client come by this Service from a `wanted` address.
    pub fn await_source(&self, service: SocketAddr, wanted: impl Fn(IpAddr) -> bool) {
        for client in &self.clients {
            until("the target sees the right source", || {
                let stream = client.connect((service.ip(), PROBE_PORT).into());
                stream.echo(1, 100).and_then(|()| stream.finish()).unwrap();
                wanted(self.probed.peers().last().unwrap().ip())
            });
        }
    }

    pub fn short_connections(&self) -> Vec<RunningLoad> {
        let load = Load {
            per_second: Some(10),
            patience: Duration::from_secs(30),
            ..Load::to(self.echo)
        };
        self.clients
            .iter()
            .map(|client| load.start_in(client))
            .collect()
    }

    pub fn await_in_sync(&self) -> Roles {
        self.operator.await_in_sync()
    }

    /// Waits until all proxies are ready, and the group's status says where the address is.
    pub fn await_ready(&self) -> Roles {
        until_some("the group is whole, and its status is true", || {
            self.operator.await_ready("ProxyGroup", GROUP);
            let (roles, status) = (self.await_in_sync(), self.status());
            let place =
                json!([{"address": ADDRESS, "node": self.cluster.node(roles.owner).name()}]);
            let counts = ["readyReplicas", "updatedReplicas", "configuredReplicas"];
            let is_whole = counts.iter().all(|count| status[count] == NODES);
            (is_whole && status["addresses"] == place).then_some(roles)
        })
    }

    /// As `outfall move --to` does.
    pub fn move_to(&self, node: usize) {
        let owner = self.await_in_sync().owner;
        if owner != node {
            let path = format!("/move?to={}", self.cluster.node(node).address());
            let answer = self
                .cluster
                .node(owner)
                .netns()
                .http("POST", LOOPBACK, &path);
            assert_eq!(answer.status, 200, "{answer:?}");
        }
        assert_eq!(self.await_in_sync().owner, node);
    }
}

/// The nodes masquerade their Pods on the way to the group, so it admits both.
fn spec(cluster: &Cluster, ports: &[u16]) -> Value {
    let ports = Vec::from_iter(ports.iter().map(|port| json!({"port": port})));
    let target = cluster.target.address();
    json!({"proxyGroup": GROUP, "target": target, "ports": ports, "allowFrom": ["10.88.0.0/15"]})
}

#[track_caller]
pub fn assert_nothing_lost(loads: Vec<RunningLoad>) {
    let stats = Vec::from_iter(loads.into_iter().map(RunningLoad::stop));
    println!("{stats:?}");
    assert!(
        stats
            .iter()
            .all(|stats| stats.opened > 0 && stats.completed == stats.opened)
    );
}
