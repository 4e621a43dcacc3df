//! Installing, uninstalling and removing everything, run from the text of the manual.

use std::{fs, net::Ipv4Addr};

use outfall_tests::{
    Conversation,
    api::Authority,
    cluster::{Cluster, Mode, Operator, until},
    proxy::binary,
};

use crate::chart::{link_dist, load_from_both_nodes, losses, shell_blocks};

const MANUAL: &str = include_str!("../../../../docs/guides/installing.md");
const API_GROUPS: &str = include_str!("../../../../docs/guides/api-server.md");

/// Runs a section's shell blocks, and returns their output.
#[track_caller]
fn follow(cluster: &Cluster, page: &str, heading: &str) -> String {
    let script = shell_blocks(page, heading).concat();
    let mut shell = cluster.shell(&format!(
        "set -e\noutfall() {{ \"$BIN\" \"$@\"; }}\n{script}"
    ));
    shell.env("BIN", binary());
    cluster.run(shell).success()
}

#[test]
#[ignore = "a long run"]
fn full_traffic_outlives_the_release_and_the_manual_removes_everything() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    // The manual makes this namespace itself.
    cluster.kubectl("delete namespace egress");
    let target = cluster.outside(Ipv4Addr::new(192, 0, 2, 10));
    let _server = target.echo(5432);
    link_dist(&cluster);
    follow(&cluster, MANUAL, "Quick start");
    let operator = Operator::of(&cluster);
    operator.await_ready("ProxyGroup", "shared");
    let front = operator.front("default/orders-db", 5432);
    let loads = load_from_both_nodes(&cluster, front);

    cluster.helm("uninstall outfall");
    until("only the proxies are left", || {
        cluster.list("pods").len() == 2
    });
    // Its successor needs the account, and its drain does without witnesses.
    let old = operator.proxies("shared").remove(0);
    cluster.kubectl(&format!("delete pod {} --wait=false", old.name));
    assert_eq!(cluster.await_exit(&old, "proxy").outcome(), "safe");
    until("it has a successor", || {
        let ready = operator
            .proxies("shared")
            .into_iter()
            .filter(|pod| pod.is_ready());
        ready.count() == 2
    });
    assert_eq!(operator.front("default/orders-db", 5432), front);

    // A new release takes up what the last one left.
    let before = operator.proxies("shared");
    follow(&cluster, MANUAL, "Quick start");
    operator.leader();
    cluster.kubectl("scale proxygroup/shared --replicas=3");
    until("it scales", || operator.proxies("shared").len() == 3);
    for (old, new) in before.iter().zip(operator.proxies("shared")) {
        assert_eq!(old.object["metadata"]["uid"], new.object["metadata"]["uid"]);
    }
    cluster.client(0).connect(front).echo(1, 100_000).unwrap();
    assert_eq!(losses(loads), 0);

    let callers = Authority::new("callers");
    fs::write(cluster.directory().join("ca.crt"), callers.pem()).unwrap();
    callers
        .user("alice", &[])
        .store(cluster.directory(), "alice");
    let said = follow(&cluster, API_GROUPS, "Quick start");
    assert!(
        said.lines()
            .any(|line| line.split_whitespace().eq(["Username", "alice"])),
        "{said}"
    );

    follow(&cluster, MANUAL, "Remove everything");
    let kinds = "namespaces,crds,clusterroles,clusterrolebindings,services,priorityclasses,\
                 validatingadmissionpolicies,validatingadmissionpolicybindings";
    let left = cluster.kubectl(&format!("get {kinds} --all-namespaces --output=name"));
    for trace in ["outfall", "orders-db", "namespace/egress"] {
        assert!(!left.contains(trace), "{trace} in {left}");
    }
}
