//! Drains that hear from every node, and nodes that make that hard.

mod changes;
mod healthy;
mod stuck;

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use outfall_tests::{
    HTTP_PORT, Server, TARGET_PORT,
    cluster::{Cluster, Mode, Pod, WITNESS_SELECTOR},
    eventually, eventually_eq,
    http::Call,
    throughout,
};
use serde_json::{Value, json};

/// Two unused proxies on n1, so that n2 has only its rules and its witness.
struct Scene {
    _server: Server,
    cluster: Cluster,
}

/// A proxy that has been deleted.
struct Leaving<'a> {
    pod: Pod,
    cluster: &'a Cluster,
}

impl Scene {
    /// `settings` are laid over the chart's defaults.
    fn new(cluster: Cluster, settings: Value) -> Self {
        let _server = cluster.target.echo(TARGET_PORT);
        let mut values = settings;
        values["services"] = cluster.values()["services"].take();
        values["kind"] = json!("Deployment");
        values["nodeSelector"] = json!({"kubernetes.io/hostname": "n1"});
        cluster.install(&values);
        Self { _server, cluster }
    }

    fn exclusive(drain: Value) -> Self {
        Self::new(Cluster::exclusive(Mode::Nftables), json!({"drain": drain}))
    }

    fn witness_on_n2(&self) -> Pod {
        self.cluster.pods(WITNESS_SELECTOR).remove(1)
    }

    /// Waits until there are two proxies again, and returns the older.
    fn settled_proxy(&self) -> Pod {
        self.cluster.await_rollout();
        let mut proxies = Vec::new();
        eventually("two proxies are ready", || {
            proxies = self.cluster.proxies();
            proxies.len() == 2 && proxies.iter().all(Pod::is_ready)
        });
        proxies.sort_by_key(|pod| pod.object["metadata"]["creationTimestamp"].to_string());
        proxies.remove(0)
    }

    fn delete(&self, pod: Pod) -> Leaving<'_> {
        let cluster = &self.cluster;
        cluster.kubectl(&format!("delete pod {} --wait=false", pod.name));
        Leaving { pod, cluster }
    }

    /// Freezes n2's rules while they lead to a proxy, and deletes that proxy.
    fn delete_behind_n2s_back(&self) -> Leaving<'_> {
        let (pod, client) = (self.settled_proxy(), self.cluster.client(1));
        let health = self
            .cluster
            .service(outfall_tests::cluster::SERVICE, HTTP_PORT);
        eventually("n2 routes to the proxy", || {
            let answer = client
                .call("GET", health, "/healthz")
                .and_then(Call::try_response);
            answer.is_ok_and(|answer| answer.header("pod-ipv4") == Some(&pod.address().to_string()))
        });
        self.cluster.node(1).stop_kube_proxy();
        self.delete(pod)
    }
}

impl Leaving<'_> {
    /// `None` once the proxy has exited.
    fn get(&self, path: &str) -> Option<String> {
        let call = self
            .pod
            .call("GET", (Ipv4Addr::LOCALHOST, HTTP_PORT).into(), path);
        Some(call.and_then(Call::try_response).ok()?.body)
    }

    /// The drain's part of the status; null once the proxy has exited.
    fn drain(&self) -> Value {
        let text = self.get("/drain");
        text.map_or(Value::Null, |text| serde_json::from_str(&text).unwrap())
    }

    fn nodes(&self, group: &str) -> Value {
        self.drain()["progress"]["nodes"][group]["names"].clone()
    }

    #[track_caller]
    fn await_only_n2(&self) {
        eventually_eq("only n2 is awaited", json!(["n2"]), || {
            self.nodes("awaited")
        });
    }

    #[track_caller]
    fn is_held_by_n2_for(&self, seconds: u64) {
        throughout(Duration::from_secs(seconds), "n2 holds the drain", || {
            let awaited = self.nodes("awaited");
            awaited
                .as_array()
                .is_some_and(|names| names.contains(&json!("n2")))
        });
    }

    /// Waits for the end of the drain, and returns how long after `start` it came.
    fn ends_after(&self, start: Instant) -> Duration {
        eventually("the drain ends", || {
            let drain = self.drain();
            drain.is_null() || drain["report"].is_object()
        });
        start.elapsed()
    }

    /// Waits for the exit, and returns the report.
    #[track_caller]
    fn ends(&self, outcome: &str) -> Value {
        let exit = self.cluster.await_exit(&self.pod, "proxy");
        println!("{}", exit.message);
        assert_eq!(exit.outcome(), outcome);
        exit.report()
    }

    #[track_caller]
    fn ends_safe_with(&self, confirmed: &[&str]) -> Value {
        let report = self.ends("safe");
        assert_eq!(report["nodes"]["confirmed"]["names"], json!(confirmed));
        report
    }
}
