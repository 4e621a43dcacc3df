//! The chart's release, and what became of its Pods.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::{Cluster, Exit, Pod, chart, tools, until, until_some};
use crate::{HTTP_PORT, TARGET_PORT, eventually};

/// The name of the Helm release.
pub const RELEASE: &str = "outfall";
/// The one Service in [`Cluster::values`].
pub const SERVICE: &str = "echo";
pub const PROXY_SELECTOR: &str = "app.kubernetes.io/component=proxy";
pub const WITNESS_SELECTOR: &str = "app.kubernetes.io/component=witness";

impl Cluster {
    /// Values with one Service, which leads to the target's `TARGET_PORT` by TCP and UDP.
    /// The proxies are a DaemonSet, so that each node has one. All else is the chart's default.
    pub fn values(&self) -> Value {
        let ports = ["TCP", "UDP"].map(
            |protocol| json!({"protocol": protocol, "port": TARGET_PORT, "targetPort": TARGET_PORT}),
        );
        let service = json!({"name": SERVICE, "target": self.target.address(), "ports": ports});
        json!({"kind": "DaemonSet", "services": [service]})
    }

    /// Where clients reach the Service of [`Cluster::values`].
    pub fn front(&self) -> SocketAddr {
        self.service(SERVICE, TARGET_PORT)
    }

    /// Installs the packaged chart, and waits until both nodes route each of its Services.
    #[track_caller]
    pub fn install(&self, values: &Value) {
        self.helm_with_values("install", values);
        self.await_rollout();
        for service in values["services"].as_array().into_iter().flatten() {
            self.await_routed(service["name"].as_str().expect("a Service's name"));
        }
    }

    /// Replaces the release's values. It waits for nothing.
    #[track_caller]
    pub fn upgrade(&self, values: &Value) {
        self.helm_with_values("upgrade", values);
    }

    #[track_caller]
    fn helm_with_values(&self, verb: &str, values: &Value) {
        let mut helm = self.command("helm");
        helm.args([verb, RELEASE, "--values=-"]).arg(chart());
        tools::succeed(helm, &values.to_string());
    }

    /// Waits as `kubectl rollout status` does, for proxies and witnesses. For a DaemonSet that is
    /// until the old proxies are gone, so end the connections that hold them first.
    #[track_caller]
    pub fn await_rollout(&self) {
        self.kubectl(&format!(
            "rollout status daemonsets,deployments --selector=app.kubernetes.io/instance={RELEASE} --timeout=240s"
        ));
    }

    /// Waits until a Service's health port answers the clients on both nodes.
    #[track_caller]
    pub fn await_routed(&self, service: &str) {
        let object = self.get(&format!("services/{service}")).unwrap_or_default();
        let ports = object["spec"]["ports"].as_array().into_iter().flatten();
        let port = ports
            .filter(|port| port["name"] == "health")
            .find_map(|port| port["port"].as_u64()?.try_into().ok());
        let health = self.service(service, port.unwrap_or(HTTP_PORT));
        for client in &self.site.clients {
            eventually(&format!("{} routes {service}", client.node), || {
                client.reaches(health)
            });
        }
    }

    /// The running proxies that are not being deleted, in the order of nodes.
    pub fn proxies(&self) -> Vec<Pod> {
        let mut pods = self.pods(PROXY_SELECTOR);
        pods.retain(|pod| !pod.is_terminating());
        pods
    }

    /// Gives a proxy's image another name on both nodes, and returns it.
    #[track_caller]
    pub fn second_tag(&self, proxy: &Pod) -> String {
        let image = proxy.object["spec"]["containers"][0]["image"].as_str();
        let image = image.expect("the proxy's image");
        let tag = format!("{image}-{}", self.namespace());
        for node in &self.site.nodes {
            let line = format!("ctr --namespace=k8s.io images tag --force {image} {tag}");
            tools::succeed(node.command(&line), "");
        }
        tag
    }

    /// Every end of a container in the namespace so far, also of Pods that are gone.
    pub fn exits(&self) -> Vec<Exit> {
        self.site.record.exits(self.namespace())
    }

    /// Waits for the first end of a Pod's container. The chart's is named `proxy`.
    #[track_caller]
    pub fn await_exit(&self, pod: &Pod, container: &str) -> Exit {
        until_some(&format!("{container} of {} exits", pod.name), || {
            let mut exits = self.exits().into_iter();
            exits.find(|exit| exit.pod == pod.name && exit.container == container)
        })
    }

    /// Waits until the API no longer has a Pod.
    #[track_caller]
    pub fn await_gone(&self, pod: &Pod) {
        until(&format!("{} is gone", pod.name), || {
            self.get(&format!("pods/{}", pod.name)).is_none()
        });
    }

    /// All that a Pod's container has logged, over its restarts, also once the Pod is gone.
    pub fn log(&self, pod: &Pod, container: &str) -> String {
        self.site.record.log(self.namespace(), &pod.name, container)
    }
}
