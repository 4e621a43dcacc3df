//! Groups and classes: Pods come, change and go, and connections do not notice.

mod classes;
mod nodes;
mod rolls;

use std::time::{Duration, Instant};

use outfall_tests::{
    Server, TARGET_PORT,
    cluster::{Carried, Cluster, Mode, Operator, Pod, RunningWorkload, Workload, until},
};
use serde_json::{Value, json};

/// The name of the group, and of its class.
const MAIN: &str = "main";
const ECHO: &str = "default/echo";

/// A group with one Service.
struct Scene<'a> {
    cluster: &'a Cluster,
    operator: Operator<'a>,
    _server: Server,
}

impl<'a> Scene<'a> {
    /// Takes the group's spec.
    fn new(cluster: &'a Cluster, spec: Value) -> Self {
        let operator = Operator::install(cluster);
        operator.apply("ProxyClass", MAIN, json!({}));
        operator.apply("ProxyGroup", MAIN, with_class(spec));
        let mut echo = operator.echo_spec(MAIN);
        echo["allowFrom"] = json!(["10.88.0.0/15"]);
        operator.apply("EgressService", ECHO, echo);
        operator.await_ready("ProxyGroup", MAIN);
        operator.await_ready("EgressService", ECHO);
        Self {
            _server: cluster.target.echo(TARGET_PORT),
            cluster,
            operator,
        }
    }

    fn proxies(&self) -> Vec<Pod> {
        self.operator.proxies(MAIN)
    }

    fn status(&self) -> Value {
        self.operator.get("ProxyGroup", MAIN).unwrap()["status"].take()
    }

    /// Short connections from both nodes, and one through each proxy that is held until released.
    fn load(&self) -> RunningWorkload {
        let workload = Workload {
            nodes: &[0, 1],
            per_second: 100,
            transfers: Some(Duration::ZERO),
        };
        let front = self.operator.front(ECHO, TARGET_PORT);
        workload.start_at(self.cluster, front, ECHO, &self.proxies())
    }

    /// Waits until the group is ready, with just `count` Pods, of which `wanted` holds.
    fn settle(&self, what: &str, count: usize, wanted: impl Fn(&Value) -> bool) {
        let (start, operator) = (Instant::now(), &self.operator);
        until(what, || {
            let pods = self
                .cluster
                .list("pods?labelSelector=outfall.dev/group=main");
            let ready = operator.condition("ProxyGroup", MAIN, "Ready");
            pods.len() == count
                && pods.iter().all(&wanted)
                && ready.is_some_and(|ready| ready["status"] == "True")
        });
        println!("{what} after {:.1?}", start.elapsed());
    }

    /// Changes the class so that it takes new Pods, and lets the held connections go once the
    /// first old Pod has waited for its own.
    fn change_class(&self, load: &RunningWorkload) {
        let (operator, count) = (&self.operator, self.proxies().len());
        operator.apply("ProxyClass", MAIN, json!({"labels": {"colour": "green"}}));
        self.release_once_a_drain_is_held(load);
        self.settle("the Pods are green", count, is_green);
    }

    fn release_once_a_drain_is_held(&self, load: &RunningWorkload) {
        let draining = || {
            let pods = self.cluster.pods("outfall.dev/group=main");
            pods.iter().any(Pod::is_terminating)
        };
        until("a proxy drains", draining);
        outfall_tests::throughout(Duration::from_secs(5), "the drain is held", draining);
        load.release_transfers();
    }

    /// How each proxy's container has ended so far.
    fn outcomes(&self) -> Vec<String> {
        let exits = self.cluster.exits().into_iter();
        let proxies = exits.filter(|exit| exit.container == "proxy");
        proxies.map(|exit| exit.outcome()).collect()
    }
}

fn with_class(mut spec: Value) -> Value {
    spec["proxyClass"] = MAIN.into();
    spec
}

fn is_green(pod: &Value) -> bool {
    pod["metadata"]["labels"]["colour"] == "green"
}

fn image_of(pod: &Value) -> &Value {
    &pod["spec"]["containers"][0]["image"]
}

/// The ids of the proxies' containers, which a restart changes.
fn containers(pods: &[Pod]) -> Vec<Value> {
    let id = |pod: &Pod| pod.object["status"]["containerStatuses"][0]["containerID"].clone();
    pods.iter().map(id).collect()
}

fn finish(load: RunningWorkload) -> Carried {
    let carried = load.finish();
    println!("{carried:?}");
    carried
}
