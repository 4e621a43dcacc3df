//! Proxies are taken away under load, in each way that Kubernetes has.

use std::{thread, time::Duration};

use outfall_tests::{
    Server, TARGET_PORT,
    cluster::{Carried, Cluster, Mode, Pod, RunningWorkload, Workload, until},
};
use serde_json::{Value, json};

const FULL: Workload = Workload {
    nodes: &[0, 1],
    per_second: 300,
    transfers: Some(Duration::from_secs(45)),
};
/// What a full workload must have reached, on average.
const LEAST_PER_SECOND: u64 = 200;

/// A release under load.
struct Fixture {
    workload: RunningWorkload,
    /// The proxies that ran when the load began.
    old: Vec<Pod>,
    quiet_period: Duration,
    _server: Server,
    cluster: Cluster,
}

impl Fixture {
    /// `settings` are laid over the chart's defaults, but for the kind, which is a DaemonSet.
    fn new(cluster: Cluster, settings: Value, workload: Workload) -> Self {
        let _server = cluster.target.echo(TARGET_PORT);
        let mut values = settings;
        values["services"] = cluster.values()["services"].take();
        if values["kind"].is_null() {
            values["kind"] = json!("DaemonSet");
        }
        cluster.install(&values);
        let quiet_period = values["drain"]["quietPeriod"].as_str().unwrap_or("10s");
        let seconds = quiet_period.trim_end_matches('s').parse().unwrap();
        Self {
            old: cluster.proxies(),
            workload: workload.start(&cluster),
            quiet_period: Duration::from_secs(seconds),
            _server,
            cluster,
        }
    }

    /// Rolls the witnesses too, as a new image would. Returns when the last old proxy has
    /// a successor and is being deleted.
    fn roll(&self) {
        self.cluster.kubectl("rollout restart daemonset");
        self.leaving(self.old.len());
    }

    /// Waits until `count` of the old proxies are being deleted or gone, and returns them.
    fn leaving(&self, count: usize) -> Vec<Pod> {
        let mut leaving = Vec::new();
        until(&format!("{count} proxies are leaving"), || {
            let staying = self.cluster.proxies();
            leaving = self.old.clone();
            leaving.retain(|old| staying.iter().all(|pod| pod.name != old.name));
            leaving.len() == count
        });
        leaving
    }

    /// Sees `count` proxies out. Each must end `safe`, and no connection may be lost.
    fn ends_safely(self, count: usize) -> Carried {
        let leaving = self.leaving(count);
        // Past the quiet period, only its transfers keep a proxy from exiting.
        thread::sleep(self.quiet_period + Duration::from_secs(2));
        self.workload.release_transfers();
        for pod in &leaving {
            let exit = self.cluster.await_exit(pod, "proxy");
            println!("{} on {}: {}", pod.name, pod.node, exit.message);
            assert_eq!(exit.outcome(), "safe");
            self.cluster.await_gone(pod);
        }
        let events = self
            .cluster
            .list("events?fieldSelector=reason=FailedPreStopHook");
        assert!(events.is_empty(), "{events:?}");
        // A node that still routed to them would lose connections only now.
        thread::sleep(Duration::from_secs(2));
        let carried = self.workload.finish();
        println!("{carried:?}");
        carried.assert_nothing_lost();
        carried
    }

    fn ends_safely_at_full_rate(self, count: usize) {
        let carried = self.ends_safely(count);
        assert!(carried.per_second >= LEAST_PER_SECOND, "{carried:?}");
    }

    fn assert_grace_period(&self, seconds: u64) {
        assert_eq!(self.old.len(), 2);
        for pod in &self.old {
            assert_eq!(pod.object["spec"]["terminationGracePeriodSeconds"], seconds);
        }
    }
}

#[test]
fn a_short_roll_loses_no_connection() {
    let settings = json!({"drain": {"quietPeriod": "3s", "deadline": "2m"}});
    let workload = Workload {
        transfers: Some(Duration::from_secs(5)),
        ..FULL
    };
    let fixture = Fixture::new(Cluster::shared(), settings, workload);
    fixture.assert_grace_period(120 + 15);
    fixture.roll();
    fixture.ends_safely(2);
}

fn roll_with_the_defaults(mode: Mode, listing: &str) {
    let fixture = Fixture::new(Cluster::exclusive(mode), json!({}), FULL);
    let rules = fixture
        .cluster
        .run(fixture.cluster.node(0).command(listing));
    let front = fixture.cluster.front().ip().to_string();
    assert!(rules.success().contains(&front), "the mode is not {mode:?}");
    fixture.assert_grace_period(300 + 15);
    fixture.roll();
    fixture.ends_safely_at_full_rate(2);
}

#[test]
#[ignore = "a long run"]
fn full_a_roll_loses_no_connection_in_iptables_mode() {
    roll_with_the_defaults(
        Mode::Iptables,
        "iptables --table nat --list-rules KUBE-SERVICES",
    );
}

#[test]
#[ignore = "a long run"]
fn full_a_roll_loses_no_connection_in_nftables_mode() {
    roll_with_the_defaults(Mode::Nftables, "nft list table ip kube-proxy");
}

#[test]
#[ignore = "a control"]
fn full_the_same_roll_without_a_drain_loses_connections() {
    for mode in [Mode::Iptables, Mode::Nftables] {
        let fixture = Fixture::new(Cluster::exclusive(mode), json!({"preStop": "none"}), FULL);
        fixture.roll();
        for pod in &fixture.old {
            fixture.cluster.await_gone(pod);
        }
        let carried = fixture.workload.finish();
        println!("{mode:?}: {carried:?}");
        assert!(carried.transfers.lost >= 2, "{carried:?}");
    }
}

#[test]
#[ignore = "a long run"]
fn full_a_roll_with_the_http_hook_loses_no_connection() {
    let fixture = Fixture::new(Cluster::shared(), json!({"preStop": "httpGet"}), FULL);
    let hook = &fixture.old[0].object["spec"]["containers"][0]["lifecycle"]["preStop"];
    assert_eq!(hook["httpGet"]["path"], "/preshutdown?hook");
    fixture.roll();
    fixture.ends_safely_at_full_rate(2);
}

#[test]
#[ignore = "a long run"]
fn full_scaling_three_replicas_to_one_loses_no_connection() {
    let settings = json!({"kind": "Deployment", "replicas": 3});
    let fixture = Fixture::new(Cluster::shared(), settings, FULL);
    assert_eq!(fixture.old.len(), 3);
    fixture
        .cluster
        .kubectl("scale deployment --all --replicas=1");
    fixture.ends_safely_at_full_rate(2);
}

#[test]
#[ignore = "a long run"]
fn full_an_eviction_loses_no_connection() {
    let fixture = Fixture::new(Cluster::shared(), json!({}), FULL);
    let (namespace, name) = (fixture.cluster.namespace(), &fixture.old[0].name);
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    let line = format!("create --raw=/api/v1/namespaces/{namespace}/pods/{name}/eviction -f -");
    fixture
        .cluster
        .feed("kubectl", &line, &eviction.to_string());
    fixture.ends_safely_at_full_rate(1);
}

/// Rolls while the second node goes on routing to the old proxies alone.
fn roll_with_a_stopped_kube_proxy(settings: Value, workload: Workload) {
    let fixture = Fixture::new(Cluster::exclusive(Mode::Nftables), settings, workload);
    let node = fixture.cluster.node(1);
    let routes_to_the_old = || {
        let rules = node.netns().exec("nft list table ip kube-proxy");
        (fixture.old.iter()).all(|pod| rules.contains(&format!("{}/", pod.address())))
    };
    until("n2 routes to both proxies", routes_to_the_old);
    node.stop_kube_proxy();
    fixture.roll();
    thread::sleep(Duration::from_secs(20));
    assert!(routes_to_the_old());
    node.resume_kube_proxy();
    fixture.ends_safely_at_full_rate(2);
}

#[test]
#[ignore = "a long run"]
fn full_a_roll_with_one_kube_proxy_stopped_loses_no_connection() {
    roll_with_a_stopped_kube_proxy(json!({}), FULL);
}

/// The first node's proxy finds itself unrouted, and no transfer or witness holds it back.
#[test]
#[ignore = "a long run"]
fn full_arrivals_alone_hold_a_drain_while_a_kube_proxy_is_stopped() {
    roll_with_a_stopped_kube_proxy(
        json!({"witness": {"enabled": false}}),
        Workload {
            transfers: None,
            ..FULL
        },
    );
}

/// Drains the first node and switches it off a minute later, under the second node's load.
/// `kubectl drain` leaves a DaemonSet's Pod running, so no hook is involved.
fn retire_a_node(settings: Value) -> Carried {
    let workload = Workload {
        nodes: &[1],
        ..FULL
    };
    let fixture = Fixture::new(Cluster::exclusive(Mode::Nftables), settings, workload);
    fixture.workload.release_transfers();
    fixture
        .cluster
        .kubectl("drain n1 --ignore-daemonsets --force");
    thread::sleep(Duration::from_secs(60));

    let (client, doomed) = (fixture.cluster.client(1), &fixture.old[0]);
    let health = doomed.at(outfall_tests::HTTP_PORT);
    assert!(client.reaches(health));
    fixture.cluster.node(0).switch_off();
    assert!(!client.reaches(health));
    thread::sleep(Duration::from_secs(15));
    let carried = fixture.workload.finish();
    println!("{carried:?}");
    carried
}

#[test]
#[ignore = "a long run"]
fn full_a_drained_node_is_switched_off_and_the_other_loses_no_connection() {
    let carried = retire_a_node(json!({}));
    carried.assert_nothing_lost();
    assert!(carried.per_second >= LEAST_PER_SECOND, "{carried:?}");
}

#[test]
#[ignore = "a control"]
fn full_a_proxy_that_cannot_see_the_cordon_loses_connections_with_its_node() {
    let carried = retire_a_node(json!({"rbac": {"nodes": false}}));
    assert!(carried.short_lost() > 0, "{carried:?}");
}
