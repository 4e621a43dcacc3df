//! The operator's release, and its resources.

use std::{net::SocketAddr, thread, time::Duration};

use serde_json::{Value, json};

use super::{Cluster, Exit, Node, Pod, until, until_some};
use crate::{HTTP_PORT, TARGET_PORT, http::Call, proxy::Metrics, throughout};

pub const OPERATOR_SELECTOR: &str = "app.kubernetes.io/component=operator";
const OPERATOR_PORT: u16 = 9004;
const API_VERSION: &str = "outfall.dev/v1alpha1";

/// An installed operator. CRDs belong to the whole cluster, so it needs [`Cluster::exclusive`].
pub struct Operator<'a> {
    cluster: &'a Cluster,
}

/// The indexes of two nodes.
pub struct Roles {
    pub owner: usize,
    pub standby: usize,
}

impl<'a> Operator<'a> {
    /// Values for the operator and the witnesses, and no proxies of the release's own.
    pub fn values() -> Value {
        json!({"operator": {"enabled": true}, "proxies": {"enabled": false}})
    }

    #[track_caller]
    pub fn install(cluster: &'a Cluster) -> Self {
        Self::install_with(cluster, &Self::values())
    }

    #[track_caller]
    pub fn install_with(cluster: &'a Cluster, values: &Value) -> Self {
        cluster.install(values);
        Self::of(cluster)
    }

    /// One that is already installed.
    #[track_caller]
    pub fn of(cluster: &'a Cluster) -> Self {
        cluster.kubectl("wait --for=condition=Established crds --all --timeout=60s");
        Self { cluster }
    }

    /// Applies a ProxyGroup, a ProxyClass or, with a namespace, an EgressService.
    #[track_caller]
    pub fn apply(&self, kind: &str, name: &str, spec: Value) {
        self.cluster.apply(&resource(kind, name, spec).to_string());
    }

    /// The spec of an EgressService that leads to the target's `TARGET_PORT` by TCP and UDP.
    /// In the namespace `default` it admits the cluster's clients.
    pub fn echo_spec(&self, group: &str) -> Value {
        let ports =
            ["TCP", "UDP"].map(|protocol| json!({"protocol": protocol, "port": TARGET_PORT}));
        json!({"proxyGroup": group, "target": self.cluster.target.address(), "ports": ports})
    }

    /// Reads a resource. It is cheap enough to poll.
    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> Option<Value> {
        let plural = format!("{}s", kind.to_lowercase());
        let plural = plural.replace("classs", "classes").replace("cys", "cies");
        self.cluster.api(&match name.split_once('/') {
            Some((space, name)) => {
                format!("/apis/{API_VERSION}/namespaces/{space}/{plural}/{name}")
            }
            None => format!("/apis/{API_VERSION}/{plural}/{name}"),
        })
    }

    /// A resource's condition, if it is about the current generation.
    #[track_caller]
    pub fn condition(&self, kind: &str, name: &str, condition: &str) -> Option<Value> {
        let object = self.get(kind, name)?;
        let mut conditions = object["status"]["conditions"].as_array()?.iter();
        let found = conditions.find(|entry| entry["type"] == condition)?;
        (found["observedGeneration"] == object["metadata"]["generation"]).then(|| found.clone())
    }

    #[track_caller]
    pub fn await_ready(&self, kind: &str, name: &str) {
        until(&format!("{kind} {name} is ready"), || {
            let ready = self.condition(kind, name, "Ready");
            ready.is_some_and(|ready| ready["status"] == "True")
        });
    }

    /// Waits until `Ready` has this reason, and returns its message.
    #[track_caller]
    pub fn await_reason(&self, kind: &str, name: &str, reason: &str) -> String {
        until_some(&format!("{kind} {name} says {reason}"), || {
            let ready = self.condition(kind, name, "Ready")?;
            (ready["reason"] == reason).then(|| ready["message"].as_str().unwrap_or("").to_owned())
        })
    }

    /// A port at the ClusterIP behind the Service `NAMESPACE/NAME`, once both exist.
    #[track_caller]
    pub fn front(&self, name: &str, port: u16) -> SocketAddr {
        let (namespace, name) = name.split_once('/').expect("NAMESPACE/NAME");
        let path = format!("/api/v1/namespaces/{namespace}/services/{name}");
        until_some(&format!("{name} leads to a ClusterIP"), || {
            let alias = self.cluster.api(&path)?;
            let (backing, _) = alias["spec"]["externalName"].as_str()?.split_once('.')?;
            let backing = self.cluster.get(&format!("services/{backing}"))?;
            let address = backing["spec"]["clusterIP"].as_str()?.parse().ok()?;
            Some(SocketAddr::new(address, port))
        })
    }

    /// A group's running Pods that are not being deleted, in the order of their names.
    pub fn proxies(&self, group: &str) -> Vec<Pod> {
        let mut pods = self.cluster.pods(&format!("outfall.dev/group={group}"));
        pods.retain(|pod| !pod.is_terminating());
        pods.sort_by(|a, b| a.name.cmp(&b.name));
        pods
    }

    /// Where a group's floating addresses are. It asks the proxies, so it needs no API server. Only
    /// one of them may claim to be the owner.
    #[track_caller]
    pub fn await_in_sync(&self) -> Roles {
        let nodes = &self.cluster.site.nodes;
        let index = |member: &Value| {
            nodes
                .iter()
                .position(|node| *member == json!(node.address()))
        };
        let ask = |node: &Node| {
            let call = node
                .netns()
                .call("GET", ([127, 0, 0, 1], HTTP_PORT).into(), "/status");
            Some(call.and_then(Call::try_response).ok()?.json()["floating"].take())
        };
        until_some("one owner has a standby in sync", || {
            let said = nodes.iter().filter_map(ask);
            let owners = Vec::from_iter(said.filter(|said| said["role"] == "owner"));
            let [said] = &owners[..] else { return None };
            let (owner, standby) = (index(&said["owner"])?, index(&said["standby"])?);
            (said["inSync"] == true && said["announced"] == true)
                .then_some(Roles { owner, standby })
        })
    }

    /// The Pod that holds the lease. Its container is named `operator`.
    #[track_caller]
    pub fn leader(&self) -> Pod {
        let namespace = self.cluster.namespace();
        let path =
            format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/outfall-operator");
        until_some("an operator leads", || {
            let lease = self.cluster.api(&path)?;
            let (holder, _) = lease["spec"]["holderIdentity"].as_str()?.split_once('_')?;
            let mut pods = self.cluster.pods(OPERATOR_SELECTOR).into_iter();
            pods.find(|pod| pod.name == holder)
        })
    }

    /// Of one of the operator's Pods.
    #[track_caller]
    pub fn metrics(&self, pod: &Pod) -> Metrics {
        Metrics(pod.http("GET", pod.at(OPERATOR_PORT), "/metrics").body)
    }

    /// How many writes one of the operator's Pods has made.
    #[track_caller]
    pub fn writes(&self, pod: &Pod) -> u64 {
        self.metrics(pod)
            .count("outfall_operator_writes_total", &[])
    }

    /// One operator leads for this long, and writes nothing.
    #[track_caller]
    pub fn assert_at_rest(&self, period: Duration) {
        let leader = self.leader();
        let settled = self.writes(&leader);
        throughout(period, "nothing is written", || {
            thread::sleep(Duration::from_secs(1));
            self.writes(&leader) == settled
        });
        assert_eq!(self.leader().name, leader.name);
    }

    /// Waits until a group has two ready Pods with the label `colour: green`, and gives the exits
    /// of all proxies so far.
    #[track_caller]
    pub fn await_green(&self, group: &str) -> Vec<Exit> {
        let selector = format!("outfall.dev/group={group},colour=green");
        until("both Pods are new", || {
            self.cluster
                .pods(&selector)
                .iter()
                .filter(|pod| pod.is_ready())
                .count()
                == 2
        });
        let exits = self.cluster.exits().into_iter();
        exits.filter(|exit| exit.container == "proxy").collect()
    }

    /// Returns once none of its Pods is left.
    #[track_caller]
    pub fn stop(&self) {
        self.scale(0);
        let path = format!("pods?labelSelector={OPERATOR_SELECTOR}");
        until("the operator is gone", || {
            self.cluster.list(&path).is_empty()
        });
    }

    #[track_caller]
    pub fn start(&self) {
        self.scale(2);
        self.leader();
    }

    #[track_caller]
    fn scale(&self, replicas: u8) {
        let line = format!("scale deployment/outfall-operator --replicas={replicas}");
        self.cluster.kubectl(&line);
    }
}

/// A manifest. The name of an EgressService is `NAMESPACE/NAME`.
pub fn resource(kind: &str, name: &str, spec: Value) -> Value {
    let metadata = match name.split_once('/') {
        Some((namespace, name)) => json!({"namespace": namespace, "name": name}),
        None => json!({"name": name}),
    };
    json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec})
}
