//! The quick start, run from the text of the manual.

use std::net::{Ipv4Addr, SocketAddr};

use outfall_tests::{
    Conversation,
    cluster::{Cluster, Mode},
    eventually,
};

use super::{link_dist, load_from_both_nodes, losses, shell_blocks};

const MANUAL: &str = include_str!("../../../../docs/guides/chart-only.md");
const TARGET: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);
const API: &str = "/api/v1/namespaces/egress";

/// Runs one of the two blocks, and returns its output.
fn run_block(cluster: &Cluster, index: usize) -> String {
    let blocks = shell_blocks(MANUAL, "Quick start");
    assert_eq!(blocks.len(), 2, "each block needs a scenario");
    cluster.sh(&format!("set -e\n{}", blocks[index])).success()
}

/// Runs the first block, and returns the address of its Service once both nodes route it.
fn install(cluster: &Cluster) -> SocketAddr {
    link_dist(cluster);

    assert!(run_block(cluster, 0).contains("orders-db.egress.svc:5432"));

    let service = cluster.api(&format!("{API}/services/orders-db")).unwrap();
    let address = service["spec"]["clusterIP"].as_str().unwrap();
    let front = SocketAddr::new(address.parse().unwrap(), 5432);
    for client in [0, 1].map(|node| cluster.client(node)) {
        eventually("the node routes the Service", || client.reaches(front));
    }
    front
}

#[test]
fn the_quick_start_gives_a_working_service() {
    let cluster = Cluster::shared();
    let target = cluster.outside(TARGET);
    let _server = target.echo(5432);

    let front = install(&cluster);

    for node in [0, 1] {
        cluster
            .client(node)
            .connect(front)
            .echo(1, 100_000)
            .unwrap();
    }
    cluster.helm("uninstall outfall --namespace=egress");
    cluster.kubectl("delete namespace egress --wait=false");
}

#[test]
#[ignore = "a long run"]
fn full_the_quick_starts_restart_loses_no_connection() {
    let cluster = Cluster::exclusive(Mode::Iptables);
    // The manual makes this namespace itself.
    cluster.kubectl("delete namespace egress");
    let target = cluster.outside(TARGET);
    let _server = target.echo(5432);
    let loads = load_from_both_nodes(&cluster, install(&cluster));
    let old = cluster.proxies();
    assert_eq!(old.len(), 2);

    run_block(&cluster, 1);

    for pod in &old {
        assert_eq!(cluster.await_exit(pod, "proxy").outcome(), "safe");
    }
    assert_eq!(losses(loads), 0);
}
