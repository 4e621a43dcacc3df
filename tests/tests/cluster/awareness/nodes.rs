//! Cordons, taints and deletions of the proxy's node.

use std::time::Duration;

use outfall_tests::{Conversation, TARGET_PORT, cluster::Mode, eventually, throughout};

use super::*;

#[test]
#[ignore = "a full run"]
fn full_a_doomed_node_sheds_new_connections_while_a_healthy_one_can_take_them() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let _server = cluster.target.echo(TARGET_PORT);
    cluster.install(&cluster.values());
    let proxies = cluster.proxies();
    let opened = || status(&proxies[0])["services"][0]["opened"]["tcp"].clone();
    let connect = || cluster.client(0).connect(cluster.front());
    // The codes of /livez, /healthz and /servingz on n1.
    let after = |line: &str, expected: [u16; 3]| {
        cluster.kubectl(line);
        let codes = || ["/livez", "/healthz", "/servingz"].map(|path| code(&proxies[0], path));
        eventually_eq(line, expected, codes);
        throughout(Duration::from_secs(2), line, || codes() == expected);
    };
    let (serving, shedding) = ([200, 200, 200], [200, 200, 503]);
    let held: Vec<_> = (0..30).map(|_| connect()).collect();
    assert_ne!(opened(), 0);

    after("cordon n1", shedding);
    eventually("new connections go to n2", || {
        let before = opened();
        (0..30).for_each(|_| connect().finish().unwrap());
        opened() == before
    });
    held.iter().for_each(|stream| stream.echo(1, 100).unwrap());
    drop(held);
    after("cordon n2", serving);
    assert_eq!(code(&proxies[1], "/servingz"), 200);
    after("uncordon n2", shedding);
    after("uncordon n1", serving);

    after("taint node n1 karpenter.sh/disrupted:NoSchedule", shedding);
    after("taint node n1 karpenter.sh/disrupted-", serving);
    after(
        "taint node n1 ToBeDeletedByClusterAutoscaler=1:NoSchedule",
        [200, 503, 503],
    );
    after("taint node n1 ToBeDeletedByClusterAutoscaler-", serving);

    let finalizer = json!({"metadata": {"finalizers": ["example.com/hold"]}});
    after(&format!("patch node n1 --patch={finalizer}"), serving);
    after("delete node n1 --wait=false", [200, 503, 503]);
    // This evicts the other proxy from a node that stays healthy.
    after("taint node n2 reserved:NoExecute", [200, 503, 200]);
}
