//! Nodes that are cordoned and drained.

use std::{net::TcpStream, time::Duration};

use outfall_tests::{
    Conversation, HTTP_PORT, Process, TARGET_PORT,
    cluster::{Cluster, Mode, Pod, RELEASE, chart, until},
    proxy::Metrics,
    throughout,
};
use serde_json::{Value, json};

use super::{load_from_both_nodes, losses};

fn default_values(cluster: &Cluster) -> Value {
    json!({"services": cluster.values()["services"]})
}

fn count(proxy: &Pod, metric: &str) -> u64 {
    Metrics(proxy.http("GET", proxy.at(HTTP_PORT), "/metrics").body).count(metric, &[])
}

fn connect_many(cluster: &Cluster) -> Vec<TcpStream> {
    let connect = |_| cluster.client(1).connect(cluster.front());
    (0..30).map(connect).collect()
}

/// Opens connections until each proxy carries some.
fn hold(cluster: &Cluster) -> Vec<TcpStream> {
    let (proxies, mut held) = (cluster.proxies(), Vec::new());
    until("each proxy has a connection", || {
        held.push(cluster.client(1).connect(cluster.front()));
        (proxies.iter()).all(|proxy| count(proxy, "outfall_connections_total") > 0)
    });
    held
}

#[track_caller]
fn assert_unbroken(held: &[TcpStream], meanwhile: impl Fn() -> bool) {
    throughout(Duration::from_secs(8), "the connections work", || {
        held.iter().all(|stream| stream.echo(1, 100).is_ok()) && meanwhile()
    });
}

#[test]
#[ignore = "a long run"]
fn full_by_default_a_nodes_drain_waits_for_its_proxy() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let _server = cluster.target.echo(TARGET_PORT);
    cluster.install(&default_values(&cluster));
    let proxy = cluster.proxies().remove(0);
    let held = hold(&cluster);

    let mut kubectl = cluster.command("kubectl");
    kubectl.args(["drain", &proxy.node, "--ignore-daemonsets"]);
    kubectl.arg("--pod-selector=app.kubernetes.io/name=outfall");
    let drain = Process::spawn(kubectl);

    assert_unbroken(&held, || drain.is_running());
    held.into_iter().for_each(|stream| stream.finish().unwrap());
    assert_eq!(cluster.await_exit(&proxy, "proxy").outcome(), "safe");
    drain.wait().success();
}

#[test]
#[ignore = "a long run"]
fn full_the_change_from_a_daemon_set_to_the_default_cuts_no_connection() {
    let cluster = Cluster::shared();
    let _server = cluster.target.echo(TARGET_PORT);
    cluster.install(&cluster.values());
    let (old, held) = (cluster.proxies(), hold(&cluster));
    let loads = load_from_both_nodes(&cluster, cluster.front());

    cluster.upgrade(&default_values(&cluster));

    cluster.kubectl("rollout status deployment/outfall");
    assert_unbroken(&held, || cluster.exits().is_empty());
    held.into_iter().for_each(|stream| stream.finish().unwrap());
    assert_eq!(losses(loads), 0);
    for pod in &old {
        assert_eq!(cluster.await_exit(pod, "proxy").outcome(), "safe");
    }
}

/// Upgrades with no change, and then with a roll. Either fails unless every Pod turns ready.
fn upgrade_beside_a_cordon(cluster: &Cluster, mut values: Value) {
    cluster.install(&values);
    let proxy = cluster.proxies().remove(0);
    cluster.kubectl(&format!("cordon {}", proxy.node));
    until("the proxy knows of the cordon", || {
        proxy.http("GET", proxy.at(HTTP_PORT), "/servingz").status == 503
    });
    throughout(Duration::from_secs(6), "both stay ready", || {
        cluster.proxies().iter().all(Pod::is_ready)
    });
    let line = format!(
        "upgrade {RELEASE} {} --values=- --wait --timeout=90s",
        chart().display()
    );
    cluster.feed("helm", &line, &values.to_string());
    values["podLabels"] = json!({"colour": "green"});
    cluster.feed("helm", &line, &values.to_string());
    assert_eq!(cluster.pods("colour=green").len(), 2);
}

#[test]
#[ignore = "a long run"]
fn full_a_cordon_holds_up_no_upgrade_of_a_deployment() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    upgrade_beside_a_cordon(&cluster, default_values(&cluster));
}

fn a_daemon_set_rolls_and_sheds(host_network: bool) {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let _server = cluster.target.echo(TARGET_PORT);
    let mut values = cluster.values();
    values["hostNetwork"] = json!(host_network);
    values["services"][0]["allowFrom"] = json!(["10.88.0.0/15"]);
    upgrade_beside_a_cordon(&cluster, values);

    let proxy = cluster.pods("colour=green").remove(0);
    let gets_connections = || {
        let before = count(&proxy, "outfall_connections_total");
        (connect_many(&cluster).into_iter()).for_each(|stream| stream.finish().unwrap());
        count(&proxy, "outfall_connections_total") > before
    };
    until("the cordoned node sheds", || !gets_connections());
    cluster.kubectl(&format!("uncordon {}", proxy.node));
    until("it serves again", gets_connections);
}

#[test]
#[ignore = "a long run"]
fn full_a_cordon_holds_up_no_upgrade_of_a_daemon_set_whose_node_still_sheds() {
    a_daemon_set_rolls_and_sheds(false);
}

#[test]
#[ignore = "a long run"]
fn full_a_cordon_holds_up_no_upgrade_on_the_hosts_network() {
    a_daemon_set_rolls_and_sheds(true);
}
